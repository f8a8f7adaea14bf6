"""A Q/DQ graph as ExecuTorch's backends see it: operators between a dequantize on each input and one quantize."""

import math
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import fx

from edgequant._capture import FLOAT, constant_value
from edgequant._capture.edits import add_constant, copied, insert, replace_with, rewrite, sole_user, substitute
from edgequant._capture.spelling import is_quantization
from edgequant._numerics import QParams
from edgequant._ops import Call, Weighted, is_constant, is_float, read
from edgequant._ops.weighted import LINEAR
from edgequant._quantize.float_operators import gives_floats
from edgequant._quantize.qdq import arguments_of, parse
from edgequant._torch import aten, quantized


@dataclass(frozen=True)
class Cluster:
    """`inputs` are the parameters of the node's float operands, and `output` those of `quantize`, its one reader."""

    node: fx.Node
    inputs: tuple[QParams, ...]
    output: QParams
    quantize: fx.Node

    @property
    def keeps_parameters(self) -> bool:
        return all((q.scale, q.zero_point) == (self.output.scale, self.output.zero_point) for q in self.inputs)


def editable(source: fx.GraphModule) -> fx.GraphModule:
    """A copy in the one form that the writers read."""
    module, _ = copied(source)
    rewrite(module.graph, _respell)
    return module


def _respell(node: fx.Node) -> None:
    qdq, call = parse(node), read(node)
    if qdq and qdq.quantizes and is_constant(node):
        substitute(node, store(node, constant_value(node)))
    elif isinstance(call, Weighted) and call.op is LINEAR and call.roles.channel_axis:
        _spell_as_linear(call)
    elif call and call.op.clamps:
        _settle(call)
    elif call and call.op.pads:
        _crop_first(call)
    elif node.target is aten.exp2.default:  # ExecuTorch has no kernel for it.
        replace_with(node, lambda x: (x * math.log(2)).exp(), node.args[0])
    elif node.target in (aten.remainder.Scalar, aten.remainder.Tensor) and not is_float(node):
        # ExecuTorch's kernel gives integers the dividend's sign, as C does.
        replace_with(node, lambda x, y: x - torch.div(x, y, rounding_mode="floor") * y, *node.args)


def computing_floats(graph: fx.Graph) -> list[fx.Node]:
    """The operators that are either the middle of a cluster or run in float."""
    calls = (node for node in graph.nodes if node.op == "call_function" and not is_quantization(node))
    return [node for node in calls if gives_floats(node) and not is_constant(node) and node.target is not getitem]


def parameters_of(node: Any, *, quantizes: bool) -> QParams | None:
    """Those of a quantize or dequantize node that has one fixed scale."""
    qdq = parse(node)
    return qdq.parameters if qdq and qdq.quantizes == quantizes else None


def cluster_of(node: fx.Node, operands: tuple[fx.Node, ...]) -> Cluster | None:
    inputs = [parameters_of(operand, quantizes=False) for operand in operands if is_float(operand)]
    reader = sole_user(node)
    output = parameters_of(reader, quantizes=True)
    if not (inputs and all(inputs) and reader and output):
        return None
    return Cluster(node, tuple(filter(None, inputs)), output, reader)


def store(before: fx.Node, value: torch.Tensor) -> fx.Node:
    return add_constant(before, value.contiguous(), "kept")


def rounded(before: fx.Node, value: fx.Node, q: QParams, like: fx.Node | None = None) -> fx.Node:
    integers = insert(before, quantized.quantize_per_tensor.default, value, *arguments_of(q))
    return insert(before, quantized.dequantize_per_tensor.default, integers, *arguments_of(q), like=like or value)


def moved(before: fx.Node, target: Any, x: fx.Node, *args: Any) -> fx.Node:
    """The result of a new data mover, which is a cluster if `x` is dequantized."""
    node = insert(before, target, x, *args)
    node.meta["val"] = target(x.meta["val"], *args)
    return rounded(before, node, q) if (q := parameters_of(x, quantizes=False)) else node


def _crop_first(pad: Call) -> None:
    """Neither ExecuTorch's kernel nor XNNPACK's takes a negative width."""
    node, x = pad.node, pad.inputs[0]
    widths: Any = node.args[1]
    kept = [max(width, 0) if isinstance(width, int) else width for width in widths]
    for index, width in enumerate(widths):
        if width != kept[index]:
            x = moved(node, aten.slice.Tensor, x, -1 - index // 2, *((0, width) if index % 2 else (-width, None)))
    node.args = (x, kept, *node.args[2:])


def _spell_as_linear(call: Weighted) -> None:
    """`addmm` and `matmul` hold their weight the other way round."""
    node, qdq = call.node, parse(call.weight)
    if not (qdq and qdq.granularity in ("tensor", "channel") and not qdq.blocks):
        return
    settings = list(call.weight.args[1:])
    if qdq.granularity == "channel":
        settings[2] = 1 - settings[2] % 2  # type: ignore[operator]
    weight = insert(node, call.weight.target, store(node, constant_value(qdq.input).T), *settings)  # type: ignore[arg-type]
    weight.meta["val"] = torch.empty(call.weight.meta["val"].shape[::-1], device="meta")
    bias = call.bias and store(node, constant_value(call.bias).flatten())
    node.target, node.args, node.kwargs = aten.linear.default, (call.inputs[0], weight, bias), {}


def _settle(clamp: Call) -> None:
    """A fused activation is either the saturation of the quantize after it, or a cluster of its own."""
    node, (x,) = clamp.node, clamp.inputs[:1]
    q = parameters_of(sole_user(node), quantizes=True)
    if q is None or parse(x) or FLOAT in node.meta or sole_user(x) is not node or len(node.all_input_nodes) > 1:
        return
    if q.quantize(clamp.attrs["clamp"]).tolist() == [q.qmin, q.qmax]:
        substitute(node, x)
    else:
        node.replace_input_with(x, rounded(node, x, q))
