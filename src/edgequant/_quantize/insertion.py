"""The Q/DQ graph: a copy of the float graph with its Plan and parameters written in as operators."""

import operator
from typing import Any

import torch
from torch import fx, nn

from edgequant._capture import FLOAT, constant_value
from edgequant._numerics import QParams, integer_range
from edgequant._ops import is_constant
from edgequant._torch import aten, quantized

from .parameters import Parameters
from .plan import Group, Layer, Plan, Step
from .planner import UNGROUPED
from .qdq import arguments_of

WIDER = "edgequant_wider"  # A key of `node.meta`: why a weight has more bits than were asked for.


def insert_qdq(module: fx.GraphModule, plan: Plan, parameters: Parameters) -> fx.GraphModule:
    """Operators keep their names. The structure is the one that torchao's convert_pt2e gives."""
    writer = _Writer(plan, parameters)
    for node in module.graph.nodes:
        if node.op != "get_attr":
            writer.copy(node)
    return fx.GraphModule(writer.root, writer.graph)


class _Writer:
    def __init__(self, plan: Plan, parameters: Parameters) -> None:
        self.plan, self.parameters = plan, parameters
        self.graph, self.root = fx.Graph(), nn.Module()
        self.values: dict[tuple[fx.Node, Group | None], fx.Node] = {}  # A node's value, as it is in a group.

    def copy(self, node: fx.Node) -> None:
        step = self.plan.steps.get(node)
        value = self._dynamic(step) if isinstance(step, Layer) and step.precision.dynamic else self._copy(node, step)
        if group := self.plan.results.get(node):
            self.values[node, group] = value = self._round(value, self.parameters.activations[group])
        self.values[node, None] = value

    def _copy(self, node: fx.Node, step: Step | None) -> fx.Node:
        operands = self._weights(step) if isinstance(step, Layer) else {}
        for operand in node.all_input_nodes:
            if operand not in operands:
                operands[operand] = self._read(operand, self.plan.edges.get((operand, node)))
        value = self.graph.node_copy(node, operands.__getitem__)
        if isinstance(step, Layer):
            self._set_bias(step, value)
        if step and step.precision is None:
            value.meta[FLOAT] = step.reason
        return value

    def _dynamic(self, step: Layer) -> fx.Node:
        """Any spelling of a linear layer becomes `linear`, since groups run along a weight's last axis."""
        weight, x = self.parameters.weights[step.node], self._read(step.call.inputs[0], None)
        values = weight.values.movedim(step.call.roles.channel_axis, 0).contiguous()
        rows = self._dequantized(step.call.weight, values, weight.scales, 0, step.precision.weight_limits)
        arguments: list[fx.Node | None]
        if step.op.table:
            target, arguments = aten.embedding.default, [rows, x]
        else:
            bias = None if weight.bias is None else self._store(step.call.bias or step.node, weight.bias.flatten())
            target, arguments = aten.linear.default, [self._round_tokens(x), rows, bias]
        value = self.graph.create_node("call_function", target, tuple(arguments), name=step.node.name)
        value.meta = step.node.meta | ({WIDER: step.reason} if step.reason.startswith(UNGROUPED) else {})
        return value

    def _round_tokens(self, x: fx.Node) -> fx.Node:
        chosen = self._call(x, quantized.choose_qparams_per_token_asymmetric.default, x, torch.int8)
        scales, zeros = (self._call(x, operator.getitem, chosen, index) for index in range(2))
        for node in (chosen, scales, zeros):
            del node.meta["val"]
        arguments = scales, zeros, *integer_range("int8"), torch.int8
        integers = self._call(x, quantized.quantize_per_token.default, x, *arguments)
        integers.meta["val"] = x.meta["val"].to(torch.int8)
        return self._call(x, quantized.dequantize_per_token.default, integers, *arguments, torch.float32)

    def _read(self, node: fx.Node, group: Group | None) -> fx.Node:
        if (node, group) not in self.values:
            if group is None:
                value = self._store(node, constant_value(node))
            elif is_constant(node):
                q = self.parameters.activations[group]
                integers = self._store(node, torch.from_numpy(q.quantize(constant_value(node).numpy())))
                value = self._call(node, quantized.dequantize_per_tensor.default, integers, *arguments_of(q))
            else:
                value = self._round(self.values[node, None], self.parameters.activations[group])
            self.values[node, group] = value
        return self.values[node, group]

    def _round(self, value: fx.Node, q: QParams) -> fx.Node:
        integers = self._call(value, quantized.quantize_per_tensor.default, value, *arguments_of(q))
        integers.meta["val"] = value.meta["val"].to(getattr(torch, q.dtype))
        return self._call(value, quantized.dequantize_per_tensor.default, integers, *arguments_of(q))

    def _weights(self, step: Layer) -> dict[fx.Node, Any]:
        weight, axis = self.parameters.weights[step.node], step.call.roles.channel_axis
        dequantized = self._dequantized(
            step.call.weight, weight.values, weight.scales, axis, step.precision.weight_limits
        )
        return {step.call.weight: dequantized} | ({step.call.bias: None} if step.call.bias else {})

    def _set_bias(self, step: Layer, copy: fx.Node) -> None:
        weight = self.parameters.weights[step.node]
        if weight.bias is None or step.call.roles.bias is None:
            return
        scales = weight.scales * self.parameters.activations[self.plan.edges[step.call.inputs[0], step.node]].scale
        bias = weight.bias.flatten()
        scales = scales.repeat(len(bias) // len(scales)) if scales.ndim else scales
        values = (bias.double() / scales).round().clamp(*integer_range("int32")).to(torch.int32)
        with self.graph.inserting_before(copy):
            dequantized = self._dequantized(step.call.bias or step.node, values, scales, 0, integer_range("int32"))
        copy.args = (*copy.args, *[None] * (step.call.roles.bias + 1 - len(copy.args)))
        copy.update_arg(step.call.roles.bias, dequantized)

    def _dequantized(
        self, like: fx.Node, values: torch.Tensor, scales: torch.Tensor, axis: int, limits: tuple[int, int]
    ) -> fx.Node:
        stored = self._store(like, values)
        if scales.ndim == 0:
            node = self._call(
                like, quantized.dequantize_per_tensor.default, stored, float(scales), 0, *limits, values.dtype
            )
        elif scales.ndim == 2:
            stores = stored, self._store(like, scales), self._store(like, torch.zeros_like(scales, dtype=torch.int8))
            settings = *limits, values.dtype, values.shape[1] // scales.shape[1], torch.float32
            node = self._call(like, quantized.dequantize_per_channel_group.default, *stores, *settings)
        else:
            zeros = torch.zeros(len(scales), dtype=torch.int64)
            arguments = stored, self._store(like, scales.float()), self._store(like, zeros), axis, *limits, values.dtype
            node = self._call(like, quantized.dequantize_per_channel.default, *arguments)
        node.meta["val"] = torch.empty(values.shape, device="meta")
        return node

    def _store(self, like: fx.Node, value: torch.Tensor) -> fx.Node:
        node = self.graph.create_node("get_attr", "", name=f"{like.name}_stored")
        node.target, node.meta["val"] = node.name, value
        self.root.register_buffer(node.name, value)
        return node

    def _call(self, like: fx.Node, target: Any, *arguments: Any) -> fx.Node:
        # Named apart from the float graph's nodes, which are yet to be copied under their own names.
        node = self.graph.create_node("call_function", target, arguments, name=f"{like.name}_{target.__name__[:2]}")
        node.meta = {key: like.meta[key] for key in ("val", "nn_module_stack", "stack_trace") if key in like.meta}
        return node
