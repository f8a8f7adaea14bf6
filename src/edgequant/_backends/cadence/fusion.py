"""Fusing the clusters of a Q/DQ graph into Cadence's operators, which take and give integers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from edgequant._backends.executorch.clusters import Cluster, cluster_of, computing_floats, parameters_of, store
from edgequant._backends.executorch.program import Finding, module_of
from edgequant._capture import FLOAT, constant_value
from edgequant._capture.edits import insert, substitute
from edgequant._capture.spelling import is_quantization
from edgequant._errors import needs_extra
from edgequant._numerics import QParams, integer_range
from edgequant._ops import Call, Unsupported, Weighted, arguments, is_constant, is_float, read, shape_of
from edgequant._quantize.float_operators import operator_name
from edgequant._quantize.qdq import arguments_of
from edgequant._torch import aten

from . import calls
from .forms import max_pool
from .legalize import STANDS_FOR
from .library import Fault, Library
from .windows import padded

cadence: Any = torch.ops.cadence


def fuse(graph: fx.Graph, library: Library) -> list[Finding]:
    """Rewrite the graph, and return what it runs in float."""
    with needs_extra("executorch", "Target cadence"):
        import executorch.backends.cadence.aot.ops_registrations  # noqa: F401
    in_float = []
    for node in computing_floats(graph):
        call = read(node)
        name = call.op.name if call else operator_name(node)
        try:
            _fuse(node, name, call, library)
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
            whole = QParams.of(q.scale, q.zero_point, q.dtype)  # HiFi's refuses a narrower range.
            _stand_in(node, insert(node, cadence.quantize_per_tensor.default, node.args[0], *arguments_of(whole)))
        elif q := parameters_of(node, quantizes=False):
            substitute(node, insert(node, cadence.dequantize_per_tensor.default, node.args[0], *arguments_of(q)))


def _fuse(node: fx.Node, name: str, call: Call | None, library: Library) -> None:
    if FLOAT in node.meta:
        raise Unsupported(node.meta[FLOAT] if isinstance(node.meta[FLOAT], str) else "the graph leaves it in float")
    if name not in _FUSERS or not (call or node.target is aten.layer_norm.default):
        raise Unsupported("Cadence has no integer kernel for it")
    cluster = cluster_of(node, call.inputs if call else (node.all_input_nodes[0],))
    if cluster is None:
        raise Unsupported("the graph does not quantize all of its operands and its result")
    if any(q.dtype != "int8" for q in (*cluster.inputs, cluster.output)):
        raise Unsupported("only int8 activations are fused")
    _stand_in(cluster.quantize, _FUSERS[name](call, cluster, library))


def _stand_in(quantize: fx.Node, result: fx.Node) -> None:
    result.meta[STANDS_FOR] = quantize.name
    substitute(quantize, result)


def _integers(dequantize: Any) -> fx.Node:
    return dequantize.args[0]


def _weights(call: Weighted, x: QParams) -> tuple[fx.Node, fx.Node, QParams]:
    """The stored integers of the weight and of the bias, and the weight's parameters."""
    q = parameters_of(call.weight, quantizes=False)
    if not (call.weight and q and q.dtype == "int8" and all(is_constant(n) for n in (call.weight, call.bias) if n)):
        raise Unsupported("Cadence's weights are stored int8, with one scale for the whole tensor")
    real = constant_value(call.bias).double().flatten() if call.bias else torch.zeros(shape_of(call.node)[call.axis])
    bias = (real / (x.scale * q.scale)).round()
    if bias.abs().max() > integer_range("int32")[1]:
        raise Unsupported("its bias does not fit 32 bits")
    return _integers(call.weight), store(call.node, bias.int()), q


def _call(node: fx.Node, function: Callable[..., Tensor], *operands: fx.Node, **settings: Any) -> fx.Node:
    """Plain PyTorch, which legalizing traces."""
    return insert(node, lambda *tensors: function(*tensors, **settings), *operands)


def _linear(call: Weighted, cluster: Cluster, _: Library) -> fx.Node:
    (x,), y = cluster.inputs, cluster.output
    weight, bias, w = _weights(call, x)
    settings = x.zero_point, w.zero_point, *calls.multiplier(x.scale * w.scale / y.scale), y.zero_point, None
    return insert(call.node, cadence.quantized_linear.per_tensor, _integers(call.inputs[0]), weight, bias, *settings)


def _convolution(cluster: Cluster, library: Library, w: QParams) -> calls.Convolution:
    (x,), y = cluster.inputs, cluster.output
    if Fault.CONV_WEIGHT_OFFSET in library.faults and w.zero_point:
        raise Unsupported("HiFi's convolution takes no zero point for its weight")
    if Fault.CONV_GAIN in library.faults and x.scale * w.scale >= y.scale * (1 - 1e-6):
        raise Unsupported("HiFi's convolution needs its result's scale to be above its input's times its weight's")
    return calls.Convolution(library, x, w, y)


def _conv(call: Weighted, cluster: Cluster, library: Library) -> fx.Node:
    weight, bias, w = _weights(call, cluster.inputs[0])
    convolution = _convolution(cluster, library, w)
    function = convolution.transposed if call.roles.channel_axis else convolution.plain
    return _call(call.node, function, _integers(call.inputs[0]), weight, bias, **call.attrs)


def _avg_pool(call: Call, cluster: Cluster, library: Library) -> fx.Node:
    """No library registers one, so it is a depthwise convolution of ones."""
    attrs, shape = call.attrs, shape_of(call.inputs[0])
    if any(map(any, attrs.get("padding", ()))):
        raise Unsupported("its windows do not all count the same number of values")
    kernel = attrs.get("kernel") or [shape[axis] for axis in attrs["axes"]]
    convolution = _convolution(cluster, library, QParams.of(1 / math.prod(kernel), 0, "int8"))
    geometry = {"stride": attrs.get("stride", [1] * len(kernel)), "padding": attrs.get("zeros", [(0, 0)] * len(kernel))}
    pooled = _call(call.node, convolution.of_ones, _integers(call.inputs[0]), kernel=kernel, **geometry)
    return insert(call.node, aten.reshape.default, pooled, list(shape_of(call.node)))


def _matmul(call: Call, cluster: Cluster, library: Library) -> fx.Node:
    operands = map(_integers, call.inputs)
    return _call(call.node, calls.matmul, *operands, given=cluster.inputs, y=cluster.output, library=library)


def _add(call: Call, cluster: Cluster, library: Library) -> fx.Node:
    kernel = library.first(cadence.quantized_add.per_tensor, cadence.quantized_add_asym8sxasym8s_asym8s.per_tensor)
    if kernel is None:
        raise Unsupported(f"{library.target} has no integer kernel for it")
    operands = [  # The kernels are not relied on to broadcast.
        argument
        for x, q in zip(call.inputs, cluster.inputs, strict=True)
        for argument in (_expanded(call.node, x), q.scale, q.zero_point)
    ]
    return insert(call.node, kernel, *operands, cluster.output.scale, cluster.output.zero_point)


def _expanded(node: fx.Node, operand: fx.Node) -> fx.Node:
    integers, shape = _integers(operand), shape_of(node)
    return integers if shape_of(operand) == shape else insert(node, aten.expand.default, integers, list(shape))


def _relu(call: Call, cluster: Cluster, _: Library) -> fx.Node:
    (x,), y = cluster.inputs, cluster.output
    settings = x.zero_point, y.zero_point, *calls.multiplier(x.scale / y.scale)
    return insert(call.node, cadence.quantized_relu.per_tensor, _integers(call.inputs[0]), *settings)


def _layer_norm(_: None, cluster: Cluster, __: Library) -> fx.Node:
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


def _max_pool(call: Call, cluster: Cluster, library: Library) -> fx.Node:
    _require_shared(cluster)
    settings = {"attrs": call.attrs, "pool": partial(calls.pool_planes, library), "shape": shape_of(call.node)}
    return _call(call.node, max_pool, _integers(call.inputs[0]), **settings)


def _clamp(call: Call, cluster: Cluster, _: Library) -> fx.Node:
    _require_shared(cluster)
    bounds = cluster.output.quantize(call.attrs["clamp"]).tolist()
    return insert(call.node, aten.hardtanh.default, _integers(call.inputs[0]), *bounds)


def _pad(call: Call, cluster: Cluster, _: Library) -> fx.Node:
    _require_shared(cluster)
    fill = int(cluster.output.quantize(call.attrs["value"]))
    return _call(call.node, padded, _integers(call.inputs[0]), sides=call.attrs["widths"], fill=fill)


def _mover(call: Call, cluster: Cluster, _: Library) -> fx.Node:
    """ATen's own kernel moves the integers."""
    _require_shared(cluster)
    args = fx.map_arg(arguments(call.node), lambda x: _integers(x) if is_float(x) else x)
    moved = insert(call.node, call.node.target, *args[: len(call.node.args)])  # type: ignore[arg-type]
    moved.kwargs = call.node.kwargs
    return moved


_FUSERS: dict[str, Callable[[Any, Cluster, Library], fx.Node]] = {
    "linear": _linear,
    **dict.fromkeys(("conv", "conv_transpose"), _conv),
    **dict.fromkeys(("avg_pool", "global_pool"), _avg_pool),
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
