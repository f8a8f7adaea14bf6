"""The kinds of node, and what makes a graph valid.

Axes are never negative. Images are NCHW until layout is assigned and NHWC after it, and convolution weights go from
OIHW to OHWI with them. `padding` is ((top, bottom), (left, right)). Real values in attributes are not quantized.
A node's activations are all int8, all int16 or all float32; only `convert` changes the type.
"""

from dataclasses import dataclass
from functools import partial

from .graph import Graph, Node


@dataclass(frozen=True)
class Kind:
    inputs: int | None
    attrs: tuple[str, ...] = ()
    keeps_qparams: bool = False  # Its quantized inputs and its result have the same parameters.
    same_rank: bool = False  # Its inputs have the result's rank, and broadcast along axes of size 1.
    clamps: bool = False  # It may have `clamp=(low, high)`, a fused ReLU or clamp.
    weighted: bool = False  # Its inputs are (x, weight, bias).
    elementwise: bool = False  # Every kernel for it broadcasts its inputs.
    computes_integers: bool = False  # It works on the numbers of plain integers too.
    converts: bool = False  # Its only work is to change the type or the scale.
    rearranges: bool = False  # Its result is its input's values, each once, in other places.
    inner_axes: int = 0  # So many last axes are multiplied as a matrix's are.
    one_axis: bool = False  # Its `axes` hold just one.


_WINDOW = ("kernel", "stride", "padding")
_elementwise = partial(Kind, same_rank=True, elementwise=True)
_weighted = partial(Kind, 3, clamps=True, weighted=True)
_ARITHMETIC = _elementwise(2, clamps=True, computes_integers=True)
_BOUND = _elementwise(2, keeps_qparams=True, computes_integers=True)
_REDUCTION = Kind(1, ("axes",))  # Reduced axes stay, with size 1.
_EXTREME = Kind(1, ("axes",), keeps_qparams=True)

KINDS = {
    # Weighted: (x, weight, bias). Weights are symmetric int8 within their own qmin and qmax, with the output channel
    # first. The bias has the scale of x times that of the weight: int32 for int8 activations, int64 for int16.
    "conv": _weighted(("stride", "dilation", "padding", "groups")),  # Depthwise where groups = channels.
    "conv_transpose": _weighted(("stride", "padding")),  # Padding crops; a negative one extends the result.
    "linear": _weighted(inner_axes=1),  # x[..., K] and weight[O, K] give [..., O].
    "matmul": Kind(2, same_rank=True, inner_axes=2),  # [..., M, K] and [..., K, N]
    # Elementwise.
    "add": _ARITHMETIC,
    "sub": _ARITHMETIC,
    "mul": _ARITHMETIC,
    "maximum": _BOUND,
    "minimum": _BOUND,
    "prelu": Kind(2, same_rank=True),  # (x, constant slope)
    "clamp": Kind(1, ("clamp",), clamps=True),  # May change the scale as well.
    "convert": Kind(1, converts=True),  # The same real values: quantize, dequantize or requantize, uint8 included.
    "softmax": Kind(1, ("axis",)),  # After layout the axis is the last.
    # Windows and reductions. Padding is neither counted in an average nor seen by a maximum.
    "avg_pool": Kind(1, _WINDOW, keeps_qparams=True, clamps=True),
    "max_pool": Kind(1, _WINDOW, keeps_qparams=True, clamps=True),
    # Bilinear with half-pixel centres, or with `align_corners`. Nearest takes the pixel floor(index * in / out).
    "resize": Kind(1, ("mode", "align_corners"), keeps_qparams=True),
    "mean": _REDUCTION,
    "sum": _REDUCTION,
    "reduce_max": _EXTREME,
    "reduce_min": _EXTREME,
    "argmax": Kind(1, ("axes",), one_axis=True),  # The result is plain int32.
    # Data movers, for any type.
    "reshape": Kind(1, keeps_qparams=True, rearranges=True),
    "transpose": Kind(1, ("permutation",), keeps_qparams=True, rearranges=True),
    "concat": Kind(None, ("axis",), keeps_qparams=True),
    "slice": Kind(1, ("ranges",), keeps_qparams=True),  # One `range` an axis, with a positive step.
    "pad": Kind(1, ("widths", "value"), keeps_qparams=True),  # One (before, after) an axis, never negative.
    "mirror_pad": Kind(1, ("widths",), keeps_qparams=True),  # Only in a TFLite file. The edge is not repeated.
    "reverse": Kind(1, ("axes",), keeps_qparams=True, one_axis=True),
    "broadcast": Kind(1, keeps_qparams=True, same_rank=True),
    "gather": Kind(2, ("axis",), keeps_qparams=True),  # (x, int32 indices), as numpy.take
    # Masks and plain integers.
    "compare": _elementwise(2, ("relation",), computes_integers=True),  # eq, ne, lt, le, gt or ge at one scale: bool
    "quotient": _elementwise(2, computes_integers=True),  # Of plain integers, rounded towards zero.
    "logical_and": _elementwise(2),
    "logical_or": _elementwise(2),
    "logical_not": Kind(1),
    "select": _elementwise(3, keeps_qparams=True, computes_integers=True),  # (bool, where true, where false)
    "cast": Kind(1, converts=True),  # The stored numbers in another type, whatever the scales on either side.
}

# Any other kind is an elementwise function, such as "sigmoid" or "gelu". Its `function` is its float definition on
# float64 arrays, from which a writer without a kernel for it builds a table.
FUNCTION = Kind(1, ("function",))


def kind_of(name: str) -> Kind:
    return KINDS.get(name, FUNCTION)


def validate(graph: Graph) -> None:
    """Raise AssertionError if a pass has left the graph malformed."""
    defined = {port.tensor for port in graph.inputs}
    for node in graph.nodes:
        if any(tensor.data is None and tensor not in defined for tensor in node.inputs):
            raise AssertionError(f"{node} reads a tensor that nothing wrote")
        if node.output in defined:
            raise AssertionError(f"{node} writes a tensor for the second time")
        if fault := _fault(node):
            raise AssertionError(f"{node} {fault}")
        defined.add(node.output)
    for port in graph.outputs:
        if port.tensor.data is None and port.tensor not in defined:
            raise AssertionError(f"nothing writes the output {port.name}")


def _fault(node: Node) -> str | None:
    kind = kind_of(node.kind)
    if kind.inputs not in (None, len(node.inputs)):
        return f"must have {kind.inputs} inputs"
    if missing := set(kind.attrs) - set(node.attrs):
        return f"lacks {sorted(missing)}"
    if "clamp" in node.attrs and not kind.clamps:
        return "cannot clamp"
    if kind.keeps_qparams and any(x.qparams not in (None, node.output.qparams) for x in node.inputs):
        return "must keep its quantization parameters"
    if kind.same_rank and any(x.rank != node.output.rank for x in node.inputs):
        return "must have inputs of its result's rank"
    if node.kind == "reshape" and node.inputs[0].size != node.output.size:
        return "must keep its size"
    return None
