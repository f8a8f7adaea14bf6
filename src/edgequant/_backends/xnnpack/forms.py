"""A Q/DQ graph in the form that ExecuTorch's XNNPACK partitioner takes, with the checks that it does not make."""

import math
from typing import Any

import torch
from torch import fx

from edgequant._backends.executorch.clusters import Cluster, cluster_of, computing_floats, moved, rounded, store
from edgequant._backends.executorch.program import Finding, module_of
from edgequant._capture import FLOAT, constant_value
from edgequant._capture.edits import insert, rewrite, sole_user
from edgequant._capture.spelling import is_quantization
from edgequant._ops import Call, Layout, Range, Weighted, arguments, is_constant, read, shape_of
from edgequant._ops.reductions import GLOBAL_POOL
from edgequant._ops.weighted import CONV
from edgequant._ops.windows import per_axis
from edgequant._quantize.float_operators import operator_name
from edgequant._quantize.qdq import parse
from edgequant._torch import aten, same_overload

# The partitioner makes these integer whenever they stand in a cluster.
_INTEGER = {
    *("conv", "conv_transpose", "linear", "add", "sub", "mul", "relu", "relu6", "clamp"),
    *("max_pool", "global_pool", "concat", "reshape", "dropout", "transpose", "slice"),
}
# XNNPACK refuses or miscomputes a ratio of scales outside these powers of two.
_WINDOWED = ("conv", "conv_transpose", "max_pool")
RATIOS = {"weighted": (-32, 8), "add": (-10, 8), "sub": (-10, 8), "mul": (-16, 8), "global_pool": (-8, 8)}
_PADDED = "edgequant_padded"  # On a convolution: the padding that it is to read directly.


def prepare(graph: fx.Graph) -> list[Finding]:
    """Rewrite the graph, and return what it runs in float."""
    rewrite(graph, _add_missing_axes)
    in_float = []
    for node in computing_floats(graph):
        call = read(node)
        if reason := _prepare(node, call):
            in_float.append(Finding(call.op.name if call else operator_name(node), module_of(node), reason))
    return in_float


def _add_missing_axes(node: fx.Node) -> None:
    """Else ExecuTorch adds a batch, or a pool's second axis, inside the cluster, and so breaks it."""
    call = read(node)
    if not (call and call.op.name in _WINDOWED and (cluster := cluster_of(node, call.inputs))):
        return
    x = call.inputs[0]
    if node.target is aten.max_pool1d.default:
        _, kernel, stride, padding, _, ceil = arguments(node)
        window = ([*per_axis(value, 1), idle] for value, idle in ((kernel, 1), (stride or kernel, 1), (padding, 0)))
        _become(node, aten.max_pool2d.default, x, *window, [1, 1], ceil)
        x = _with_axis(node, x, -1, cluster)
    if len(shape_of(x)) < (len(shape_of(call.weight)) if call.weight else 4):
        _with_axis(node, x, 0, cluster)


def _with_axis(node: fx.Node, x: fx.Node, axis: int, cluster: Cluster) -> fx.Node:
    """Give the node's operand one more axis, and take it from the result. Returns the new operand."""
    (quantize,), wider = node.users, moved(node, aten.unsqueeze.default, x, axis)
    node.update_arg(0, wider)
    node.meta["val"] = node.meta["val"].unsqueeze(axis)
    squeezed = insert(quantize, aten.squeeze.dim, rounded(quantize, node, cluster.output), axis)
    squeezed.meta["val"] = node.meta["val"].squeeze(axis)
    quantize.replace_input_with(node, squeezed)
    return wider


def _prepare(node: fx.Node, call: Call | None) -> str | None:
    """Why the node runs in float, if it does."""
    if isinstance(call, Weighted) and _is_dynamic(call):
        return None
    cluster = cluster_of(node, call.inputs) if call else None
    if call and cluster and FLOAT not in node.meta and _absorbs_padding(call, cluster):
        return None
    reason = node.meta.get(FLOAT) or _objection(call, cluster)
    if reason is None:
        assert call and cluster
        _respell(call, cluster)
        return None
    for operand in node.all_input_nodes:
        if is_quantization(operand) and is_constant(operand):
            node.replace_input_with(operand, store(node, constant_value(operand)))
    if call and cluster and call.op.name in _INTEGER:
        # What the quantize would saturate anyway. With this in between, the partitioner sees no cluster.
        bounded = insert(cluster.quantize, aten.clamp.default, node, *cluster.output.real_range)
        cluster.quantize.replace_input_with(node, bounded)
    if isinstance(call, Weighted) and call.is_stored and len(shape_of(call.weight)) == 3:
        _as_image(node)
    return reason if isinstance(reason, str) else "the graph leaves it in float"


def _as_image(node: Any) -> None:
    """ExecuTorch would add the second axis itself, and take a float convolution between Q/DQ for an integer one."""
    x, weight, bias, *geometry = arguments(node)
    is_transposed = node.target is aten.conv_transpose1d.default
    idle = (1, 0, 0, None, 1) if is_transposed else (1, 0, 1, None)
    geometry = [
        value if unit is None or isinstance(value, str) else [unit, *per_axis(value, 1)]
        for value, unit in zip(geometry, idle, strict=True)
    ]
    planar = aten.conv_transpose2d.input if is_transposed else same_overload(node.target, aten.conv2d)
    operands = insert(node, aten.unsqueeze.default, x, -2), store(node, constant_value(weight).unsqueeze(2)), bias
    _become(node, aten.squeeze.dim, insert(node, planar, *operands, *geometry), -2)


def _is_dynamic(call: Weighted) -> bool:
    x, weight = parse(call.inputs[0]), parse(call.weight)
    return bool(x and x.dynamic and weight and weight.granularity in ("channel", "group"))


def _objection(call: Call | None, cluster: Cluster | None) -> str | None:
    if call is None or call.op.name not in _INTEGER:
        return "XNNPACK has no integer kernel for it"
    if cluster is None or (call.weight and not (parse(call.weight) and is_constant(call.weight))):
        return "the graph does not quantize all of its operands and its result"
    if any(q.dtype != "int8" for q in (*cluster.inputs, cluster.output)):
        return "XNNPACK's activations are int8"
    if call.op.range is Range.SHARED and not cluster.keeps_parameters:
        return "XNNPACK needs its result to have its operands' scale"
    ratios = [q.scale / cluster.output.scale for q in cluster.inputs]
    if call.op.multiplies:
        ratios = [math.prod(q.scale for q in cluster.inputs) / cluster.output.scale]
    if isinstance(call, Weighted) and (weight := parse(call.weight)):
        scales, zeros = weight.numbers
        if weight.dtype != torch.int8 or weight.granularity == "group" or zeros.any():
            return "XNNPACK's static weights are symmetric int8, with a scale for the tensor or for each channel"
        if weight.granularity == "channel" and call.roles.channel_axis and call.groups > 1:
            return "XNNPACK has no scale for each channel of a grouped transposed convolution"
        ratios = [ratios[0] * float(end) for end in scales.aminmax()]
    low, high = RATIOS.get("weighted" if call.weight else call.op.name, (-math.inf, math.inf))
    if outside := [ratio for ratio in ratios if not 2.0**low <= ratio < 2.0**high]:
        return f"the ratio of its scales, {outside[0]:.3g}, is outside XNNPACK's 2^{low} to 2^{high}"
    return None


def _absorbs_padding(call: Call, cluster: Cluster) -> bool:
    """The partitioner keeps zero padding in integers only if it reads nothing between that and a convolution."""
    dequantize = sole_user(cluster.quantize)
    conv = read(reader) if dequantize and (reader := sole_user(dequantize)) else None
    if not (call.op.pads and conv and conv.op is CONV and cluster.keeps_parameters):
        return False
    widths = call.attrs["widths"]
    only_adds = all(isinstance(width, int) and width >= 0 for sides in widths for width in sides)
    if call.attrs["value"] or not only_adds or any(map(any, widths[:2])):
        return False
    if FLOAT in conv.node.meta or _objection(conv, cluster_of(conv.node, conv.inputs)):
        return False
    conv.node.meta[_PADDED] = call.node
    return True


def _respell(call: Call, cluster: Cluster) -> None:
    node, x, shape = call.node, call.inputs[0], shape_of(call.node)
    is_static = all(isinstance(size, int) for size in shape)
    if call.bias and parse(call.bias):  # The serializer rounds it again, to the same integers.
        node.replace_input_with(call.bias, store(node, constant_value(call.bias)))
    if _PADDED in node.meta:
        node.replace_input_with(x, node.meta.pop(_PADDED))
    if call.op.clamps:
        low, high = call.attrs["clamp"]
        least, most = cluster.output.real_range
        _become(node, aten.hardtanh.default, x, max(low, min(least, high)), min(high, max(most, low)))
    elif call.op.layout is Layout.RESHAPE and is_static:
        _become(node, aten.reshape.default, x, list(shape))
    elif node.target is aten.select.int and is_static and isinstance(shape_of(x)[node.args[1]], int):  # type: ignore[index]
        axis, index = node.args[1], node.args[2] % shape_of(x)[node.args[1]]  # type: ignore[index, operator]
        _become(node, aten.reshape.default, moved(node, aten.slice.Tensor, x, axis, index, index + 1), list(shape))
    elif call.op is GLOBAL_POOL and is_static and len(shape_of(x)) - len(call.attrs["axes"]) == 2:
        # Only an image's mean that keeps its axes is delegated.
        if len(shape_of(x)) == 3:
            x = moved(node, aten.unsqueeze.default, x, 3)
        if len(shape) == 4:
            _become(node, aten.mean.dim, x, [2, 3], True)
        else:
            mean = insert(node, aten.mean.dim, x, [2, 3], True)
            _become(node, aten.reshape.default, rounded(node, mean, cluster.output), list(shape))


def _become(node: fx.Node, target: Any, *args: Any) -> None:
    node.target, node.args, node.kwargs = target, args, {}
