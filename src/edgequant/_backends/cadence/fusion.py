"""Fusing the clusters of a Q/DQ graph into Cadence's operators, which take and give integers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx

from edgequant._backends.executorch.clusters import Cluster, cluster_of, computing_floats, parameters_of, store
from edgequant._backends.executorch.program import Finding, module_of
from edgequant._capture import FLOAT, constant_value
from edgequant._capture.edits import insert, substitute
from edgequant._capture.spelling import is_quantization
from edgequant._errors import needs_extra
from edgequant._numerics import QParams, integer_range
from edgequant._numerics.fixed_point import fixed_point
from edgequant._ops import Call, Unsupported, arguments, is_constant, is_float, read, shape_of
from edgequant._ops.windows import per_axis
from edgequant._quantize.float_operators import operator_name
from edgequant._quantize.qdq import arguments_of
from edgequant._torch import aten

cadence: Any = torch.ops.cadence

STANDS_FOR = "edgequant_stands_for"  # In a node's `meta`: the name of the simulation's node that has its values.


def fuse(graph: fx.Graph) -> list[Finding]:
    """Rewrite the graph, and return what it runs in float."""
    with needs_extra("executorch", "Target cadence"):
        import executorch.backends.cadence.aot.ops_registrations  # noqa: F401
    in_float = []
    for node in computing_floats(graph):
        call = read(node)
        name = call.op.name if call else operator_name(node)
        try:
            _fuse(node, name, call)
        except Unsupported as reason:
            in_float.append(Finding(name, module_of(node), str(reason)))
    return in_float


def convert_with_own_kernels(graph: fx.Graph) -> None:
    """What is left of quantize and dequantize nodes, once the interface has taken its own."""
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        if is_quantization(node) and is_constant(node):
            substitute(node, store(node, constant_value(node)))
        elif q := parameters_of(node, quantizes=True):
            _stand_in(node, insert(node, cadence.quantize_per_tensor.default, node.args[0], *arguments_of(q)))
        elif q := parameters_of(node, quantizes=False):
            substitute(node, insert(node, cadence.dequantize_per_tensor.default, node.args[0], *arguments_of(q)))


def _fuse(node: fx.Node, name: str, call: Call | None) -> None:
    if FLOAT in node.meta:
        raise Unsupported(node.meta[FLOAT] if isinstance(node.meta[FLOAT], str) else "the graph leaves it in float")
    if name not in _FUSERS or not (call or name == "layer_norm"):
        raise Unsupported("Cadence has no integer kernel for it")
    cluster = cluster_of(node, call.inputs if call else (node.all_input_nodes[0],))
    if cluster is None:
        raise Unsupported("the graph does not quantize all of its operands and its result")
    if any(q.dtype != "int8" for q in (*cluster.inputs, cluster.output)):
        raise Unsupported("only int8 activations are fused")
    _stand_in(cluster.quantize, _FUSERS[name](call, cluster))


def _stand_in(quantize: fx.Node, result: fx.Node) -> None:
    result.meta[STANDS_FOR] = quantize.name
    substitute(quantize, result)


def _integers(dequantize: Any) -> fx.Node:
    return dequantize.args[0]


def _multiplier(ratio: float) -> tuple[int, int]:
    """Positive. The kernels negate it, and then divide by 1 << 31, which overflows to a negative number."""
    return fixed_point(float(np.float32(ratio)))


def _weights(call: Call, x: QParams) -> tuple[fx.Node, fx.Node, QParams]:
    """The stored integers of the weight and of the bias, and the weight's parameters."""
    q = parameters_of(call.weight, quantizes=False)
    if not (call.weight and q and q.dtype == "int8" and all(is_constant(n) for n in (call.weight, call.bias) if n)):
        raise Unsupported("Cadence's weights are stored int8, with one scale for the whole tensor")
    real = constant_value(call.bias).double().flatten() if call.bias else torch.zeros(shape_of(call.weight)[0])
    bias = (real / (x.scale * q.scale)).round()
    if bias.abs().max() > integer_range("int32")[1]:
        raise Unsupported("its bias does not fit 32 bits")
    return _integers(call.weight), store(call.node, bias.int()), q


def _linear(call: Call, cluster: Cluster) -> fx.Node:
    (x,), y = cluster.inputs, cluster.output
    weight, bias, w = _weights(call, x)
    settings = x.zero_point, w.zero_point, *_multiplier(x.scale * w.scale / y.scale), y.zero_point, None
    return insert(call.node, cadence.quantized_linear.per_tensor, _integers(call.inputs[0]), weight, bias, *settings)


def _conv(call: Call, cluster: Cluster) -> fx.Node:
    (x,), y, node = cluster.inputs, cluster.output, call.node
    weight, bias, w = _weights(call, x)
    attrs, shape = call.attrs, list(shape_of(call.inputs[0]))
    image, axes = _integers(call.inputs[0]), len(attrs["stride"])
    if is_unbatched := len(shape) == axes + 1:
        image, shape = insert(node, aten.unsqueeze.default, image, 0), [1, *shape]
    padding = [min(sides) for sides in attrs["padding"]]
    uneven = [(before - both, after - both) for (before, after), both in zip(attrs["padding"], padding, strict=True)]
    image = _bordered(node, image, shape, [(0, 0), (0, 0), *uneven], x.zero_point)
    geometry = list(attrs["stride"]), padding, list(attrs["dilation"]), attrs["groups"]
    scales = x.scale * w.scale, y.scale, y.zero_point, *_multiplier(x.scale * w.scale / y.scale)
    kernel = cadence.quantized_conv1d_ncl if axes == 1 else cadence.quantized_conv2d_nchw
    result = insert(node, kernel.per_tensor, image, weight, bias, *geometry, x.zero_point, w.zero_point, *scales)
    return insert(node, aten.reshape.default, result, list(shape_of(node))) if is_unbatched else result


def _expanded(node: fx.Node, operand: fx.Node, shape: tuple[int, ...]) -> fx.Node:
    """The kernels are not relied on to broadcast."""
    integers = _integers(operand)
    return integers if shape_of(operand) == shape else insert(node, aten.expand.default, integers, list(shape))


def _matmul(call: Call, cluster: Cluster) -> fx.Node:
    (a, b), y, shape = cluster.inputs, cluster.output, shape_of(call.node)
    left, right = (_expanded(call.node, x, shape[:-2] + shape_of(x)[-2:]) for x in call.inputs)
    bias = store(call.node, torch.zeros(shape[-1], dtype=torch.int32))
    settings = *_multiplier(a.scale * b.scale / y.scale), y.zero_point, False
    return insert(call.node, cadence.quantized_matmul.default, left, a.zero_point, right, b.zero_point, bias, *settings)


def _add(call: Call, cluster: Cluster) -> fx.Node:
    operands = [
        argument
        for x, q in zip(call.inputs, cluster.inputs, strict=True)
        for argument in (_expanded(call.node, x, shape_of(call.node)), q.scale, q.zero_point)
    ]
    y = cluster.output
    return insert(call.node, cadence.quantized_add.per_tensor, *operands, y.scale, y.zero_point)


def _relu(call: Call, cluster: Cluster) -> fx.Node:
    (x,), y = cluster.inputs, cluster.output
    settings = x.zero_point, y.zero_point, *_multiplier(x.scale / y.scale)
    return insert(call.node, cadence.quantized_relu.per_tensor, _integers(call.inputs[0]), *settings)


def _layer_norm(_: None, cluster: Cluster) -> fx.Node:
    """The kernel works along the last axis alone, and its own weight and bias are float."""
    (q,), y, node = cluster.inputs, cluster.output, cluster.node
    x, shape, weight, bias, eps = arguments(node)[:5]
    if not all(is_constant(parameter) for parameter in (weight, bias) if parameter):
        raise Unsupported("its weight or bias depends on the input")
    width, rows = int(np.prod(shape)), _integers(x)
    weight = store(node, constant_value(weight).flatten() if weight else torch.ones(width))
    bias = store(node, constant_value(bias).flatten() if bias else torch.zeros(width))
    if len(shape) > 1:
        rows = insert(node, aten.reshape.default, rows, [-1, width])
    settings = q.scale, q.zero_point, [width], weight, bias, eps, y.scale, y.zero_point
    result = insert(node, cadence.quantized_layer_norm.per_tensor, rows, *settings)
    return insert(node, aten.reshape.default, result, list(shape_of(node))) if len(shape) > 1 else result


def _require_shared(cluster: Cluster) -> None:
    if not cluster.keeps_parameters:
        raise Unsupported("its result does not have its operands' scale")


def _max_pool(call: Call, cluster: Cluster) -> fx.Node:
    _require_shared(cluster)
    node, (x, kernel, stride, padding, _, ceil) = call.node, arguments(call.node)
    axes, image = len(call.attrs["kernel"]), _integers(x)
    kernel, stride, padding = (list(per_axis(value, axes)) for value in (kernel, stride or kernel, padding))
    if axes == 1:
        kernel, stride, padding = [1, *kernel], [1, *stride], [0, *padding]
    if is_reshaped := axes == 1 or len(shape_of(x)) != 4:
        image = insert(node, aten.reshape.default, image, [1, -1, *(1, *shape_of(x)[-axes:])[-2:]])
    result = insert(node, cadence.quantized_max_pool2d_nchw.default, image, kernel, stride, padding, [1, 1], ceil)
    return insert(node, aten.reshape.default, result, list(shape_of(node))) if is_reshaped else result


def _clamp(call: Call, cluster: Cluster) -> fx.Node:
    _require_shared(cluster)
    bounds = cluster.output.quantize(call.attrs["clamp"]).tolist()
    return insert(call.node, aten.hardtanh.default, _integers(call.inputs[0]), *bounds)


def _pad(call: Call, cluster: Cluster) -> fx.Node:
    _require_shared(cluster)
    x, shape, widths = _integers(call.inputs[0]), list(shape_of(call.inputs[0])), call.attrs["widths"]
    return _bordered(call.node, x, shape, widths, int(cluster.output.quantize(call.attrs["value"])))


def _bordered(node: fx.Node, x: fx.Node, shape: list[int], widths: Any, fill: int) -> fx.Node:
    """Cadence's kernel libraries have no padding, so stored borders are joined on."""
    for axis, sides in enumerate(widths):
        shapes = ([*shape[:axis], width, *shape[axis + 1 :]] for width in sides)
        before, after = (store(node, torch.full(s, fill, dtype=torch.int8)) if s[axis] else None for s in shapes)
        if before or after:
            x = insert(node, aten.cat.default, list(filter(None, (before, x, after))), axis)
            shape[axis] += sum(sides)
    return x


def _mover(call: Call, cluster: Cluster) -> fx.Node:
    """ATen's own kernel moves the integers."""
    _require_shared(cluster)
    args = fx.map_arg(arguments(call.node), lambda x: _integers(x) if is_float(x) else x)
    moved = insert(call.node, call.node.target, *args[: len(call.node.args)])  # type: ignore[arg-type]
    moved.kwargs = call.node.kwargs
    return moved


_FUSERS: dict[str, Callable[[Any, Cluster], fx.Node]] = {
    "linear": _linear,
    "conv": _conv,
    "matmul": _matmul,
    "add": _add,
    "relu": _relu,
    "layer_norm": _layer_norm,
    "max_pool": _max_pool,
    "relu6": _clamp,
    "clamp": _clamp,
    "pad": _pad,
    **dict.fromkeys(("concat", "reshape", "transpose", "slice", "broadcast"), _mover),
}
