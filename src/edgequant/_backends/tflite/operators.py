"""Each kind of node as a TFLite operator: its code, version, inputs and options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgequant._ir import Node, Tensor

from .clamps import activation
from .functions import KERNELS
from .windows import padding_scheme

# The first version of each operator that takes (int8, int16). For float, and if not listed, it is 1.
_VERSIONS = {
    **dict.fromkeys(("ADD", "AVERAGE_POOL_2D", "MAX_POOL_2D", "SOFTMAX", "LOGISTIC", "TANH", "MEAN", "PAD"), (2, 3)),
    "MIRROR_PAD": (2, 3),
    **dict.fromkeys(("PADV2", "CONCATENATION", "RELU", "RELU6", "BATCH_MATMUL", "REDUCE_MAX", "REDUCE_MIN"), (2, 3)),
    **dict.fromkeys(("MUL", "MAXIMUM", "MINIMUM", "GATHER", "SLICE", "RESIZE_BILINEAR"), (2, 4)),
    **dict.fromkeys(("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), (2, 2)),
    **dict.fromkeys(("SUM", "ARG_MAX", "STRIDED_SLICE", "EXP", "LOG"), (2, 2)),
    **dict.fromkeys(("ABS", "RSQRT", "GELU", "DEQUANTIZE"), (2, 3)),
    **dict.fromkeys(("SUB", "TRANSPOSE"), (2, 5)),
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "FULLY_CONNECTED": (4, 7),
    "LEAKY_RELU": (1, 2),
    "RESIZE_NEAREST_NEIGHBOR": (2, 4),
    "BROADCAST_TO": (3, 3),
    "QUANTIZE": (2, 2),
}
_RELATIONS = {
    "eq": "EQUAL",
    "ne": "NOT_EQUAL",
    "lt": "LESS",
    "le": "LESS_EQUAL",
    "gt": "GREATER",
    "ge": "GREATER_EQUAL",
}


@dataclass(frozen=True)
class Operator:
    code: str
    inputs: Sequence[Tensor]
    options: Any = None
    version: int = 1  # The least that its options need.


def operator_for(node: Node) -> Operator:
    operator = _WRITERS.get(node.kind, _function)(node)
    dtype = node.inputs[-1 if node.kind == "select" else 0].dtype
    by_type = dict(zip(("int8", "int16"), _VERSIONS.get(operator.code, ()), strict=False)).get(dtype, 1)
    return replace(operator, version=max(operator.version, by_type))


def _options(name: str, **fields: Any) -> Any:
    options = getattr(schema, f"{name}OptionsT")()
    for field, value in fields.items():
        assert hasattr(options, field), field
        setattr(options, field, value)
    return options


def _integers(node: Node, name: str, values: Any) -> Tensor:
    data = np.array(values, "int32")
    return Tensor(f"{node.output.name}/{name}", data.shape, "int32", None, data)


def _fused(node: Node) -> dict[str, int]:
    return {"fusedActivationFunction": getattr(schema.ActivationFunctionType, activation(node) or "NONE")}


def _window(node: Node) -> dict[str, int]:
    height, width = node.attrs["stride"]
    return {
        "padding": getattr(schema.Padding, str(padding_scheme(node))),
        "strideH": height,
        "strideW": width,
    } | _fused(node)


def _conv(node: Node) -> Operator:
    x, weight, bias = node.inputs
    groups, (height, width) = node.attrs["groups"], node.attrs["dilation"]
    fields = _window(node) | {"dilationHFactor": height, "dilationWFactor": width}
    if groups == 1 or groups != x.shape[-1]:
        version = 8 if _sums(node) else 6 if groups > 1 else 1
        return Operator("CONV_2D", node.inputs, _options("Conv2D", **fields, **_sums(node)), version)
    options = _options("DepthwiseConv2D", depthMultiplier=weight.shape[0] // groups, **fields)
    return Operator("DEPTHWISE_CONV_2D", [x, weight.permuted((3, 1, 2, 0)), bias], options, 1 + (height * width > 1))


def _conv_transpose(node: Node) -> Operator:
    x, weight, bias = node.inputs
    inputs = [_integers(node, "shape", node.output.shape), weight, x, bias]
    version = 3 if activation(node) in ("NONE", None) else 4
    return Operator("TRANSPOSE_CONV", inputs, _options("TransposeConv", **_window(node)), version)


def _linear(node: Node) -> Operator:
    keeps_axes = node.output.rank > 2
    options = _options("FullyConnected", keepNumDims=keeps_axes, **_fused(node), **_sums(node))
    return Operator("FULLY_CONNECTED", node.inputs, options, 11 if _sums(node) else 5 if keeps_axes else 1)


def _sums(node: Node) -> dict[str, int]:
    x, _, bias = node.inputs
    return {"quantizedBiasType": schema.TensorType.INT32} if (x.dtype, bias.dtype) == ("int16", "int32") else {}


def _arithmetic(node: Node) -> Operator:
    fields: dict[str, Any] = _fused(node) | ({"potScaleInt16": False} if node.kind in ("add", "sub") else {})
    a, b = node.inputs
    amplifies = node.kind == "mul" and a.qparams and a.q.scale * b.q.scale >= node.output.q.scale
    return Operator(node.kind.upper(), node.inputs, _options(node.kind.title(), **fields), 3 if amplifies else 1)


def _pool(node: Node) -> Operator:
    height, width = node.attrs["kernel"]
    options = _options("Pool2D", filterHeight=height, filterWidth=width, **_window(node))
    return Operator("MAX_POOL_2D" if node.kind == "max_pool" else "AVERAGE_POOL_2D", node.inputs, options)


def _resize(node: Node) -> Operator:
    inputs, corners = [*node.inputs, _integers(node, "size", node.output.shape[1:3])], node.attrs["align_corners"]
    if node.attrs["mode"] == "nearest":
        # For whole factors both samplings pick the same pixels, and this one is never a rounding error from an edge.
        options = _options("ResizeNearestNeighbor", halfPixelCenters=True)
        return Operator("RESIZE_NEAREST_NEIGHBOR", inputs, options, 3)
    options = _options("ResizeBilinear", alignCorners=corners, halfPixelCenters=not corners)
    return Operator("RESIZE_BILINEAR", inputs, options, 1 if corners else 3)


def _reduction(node: Node) -> Operator:
    inputs = [*node.inputs, _integers(node, "axes", node.attrs["axes"])]
    return Operator(node.kind.upper(), inputs, _options("Reducer", keepDims=True))


def _argmax(node: Node) -> Operator:
    inputs = [*node.inputs, _integers(node, "axis", node.attrs["axes"])]
    return Operator("ARG_MAX", inputs, _options("ArgMax", outputType=schema.TensorType.INT32))


def _slice(node: Node) -> Operator:
    ranges = node.attrs["ranges"]
    begin = _integers(node, "begin", [r.start for r in ranges])
    if all(r.step == 1 or len(r) == 1 for r in ranges):
        return Operator("SLICE", [*node.inputs, begin, _integers(node, "size", node.output.shape)], _options("Slice"))
    end, steps = _integers(node, "end", [r[-1] + 1 for r in ranges]), _integers(node, "step", [r.step for r in ranges])
    return Operator("STRIDED_SLICE", [*node.inputs, begin, end, steps], _options("StridedSlice"))


def _pad(node: Node) -> Operator:
    x, value = node.inputs[0], node.attrs["value"]
    inputs = [x, _integers(node, "widths", node.attrs["widths"])]
    if value == 0 or (x.qparams and x.q.quantize(value) == x.q.zero_point):  # As before a max pool, after a ReLU.
        return Operator("PAD", inputs, _options("Pad"))
    data = x.q.quantize([value]) if x.qparams else np.array([value], x.dtype)
    return Operator(
        "PADV2", [*inputs, Tensor(f"{node.output.name}/value", (1,), x.dtype, x.qparams, data)], _options("PadV2")
    )


def _convert(node: Node) -> Operator:
    return Operator("DEQUANTIZE" if node.output.dtype == "float32" else "QUANTIZE", node.inputs)


def _function(node: Node) -> Operator:
    options = None
    if node.kind == "leaky_relu":
        options = _options("LeakyRelu", alpha=node.attrs["settings"][0])
    elif node.kind == "gelu":
        options = _options("Gelu", approximate=node.attrs["settings"][0] == "tanh")
    return Operator(KERNELS[node.kind][0], node.inputs, options)


def _reshape(node: Node) -> Operator:
    if not node.output.shape:  # Vela refuses an empty constant, so a scalar's shape goes in the options.
        return Operator("RESHAPE", node.inputs, _options("Reshape", newShape=[]))
    return Operator("RESHAPE", [*node.inputs, _integers(node, "shape", node.output.shape)])


def _broadcast(node: Node) -> Operator:
    return Operator("BROADCAST_TO", [*node.inputs, _integers(node, "shape", node.output.shape)], None, 2)


def _bare(code: str) -> Callable[[Node], Operator]:
    return lambda node: Operator(code, node.inputs)


_WRITERS: dict[str, Callable[[Node], Operator]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "linear": _linear,
    "matmul": lambda node: Operator("BATCH_MATMUL", node.inputs, _options("BatchMatMul")),
    **dict.fromkeys(("add", "sub", "mul", "div"), _arithmetic),
    **dict.fromkeys(("avg_pool", "max_pool"), _pool),
    **dict.fromkeys(("mean", "sum", "reduce_max", "reduce_min"), _reduction),
    **{kind: _bare(kind.upper()) for kind in ("maximum", "minimum", "prelu", "cast")},
    **{kind: _bare(kind.upper()) for kind in ("logical_and", "logical_or", "logical_not")},
    "quotient": lambda node: Operator("DIV", node.inputs, _options("Div")),
    "argmax": _argmax,
    "resize": _resize,
    "clamp": lambda node: Operator(str(activation(node)), node.inputs),
    "convert": _convert,
    "softmax": lambda node: Operator("SOFTMAX", node.inputs, _options("Softmax", beta=1.0)),
    "reshape": _reshape,
    "broadcast": _broadcast,
    "transpose": lambda node: Operator(
        "TRANSPOSE", [*node.inputs, _integers(node, "order", node.attrs["permutation"])]
    ),
    "concat": lambda node: Operator("CONCATENATION", node.inputs, _options("Concatenation", axis=node.attrs["axis"])),
    "slice": _slice,
    "pad": _pad,
    "mirror_pad": lambda node: Operator(
        "MIRROR_PAD", [*node.inputs, _integers(node, "widths", node.attrs["widths"])], _options("MirrorPad")
    ),
    "reverse": lambda node: Operator(
        "REVERSE_V2", [*node.inputs, _integers(node, "axes", node.attrs["axes"])], None, 3
    ),
    "gather": lambda node: Operator("GATHER", node.inputs, _options("Gather", axis=node.attrs["axis"])),
    "compare": lambda node: Operator(_RELATIONS[node.attrs["relation"]], node.inputs),
    "select": _bare("SELECT_V2"),
}
