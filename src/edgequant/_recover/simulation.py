"""Running the nodes of a float graph as they will run once quantized, with parameters that may still be changing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from edgequant._capture import constant_value, run_node
from edgequant._numerics import QParams
from edgequant._ops import Range, arguments, is_constant
from edgequant._quantize.parameters import QuantizedWeight
from edgequant._quantize.plan import Group, Layer, Plan
from edgequant._torch import schema_of

Values = dict[fx.Node, Any]  # Stacked, for one chunk of runs.


@dataclass(frozen=True)
class Bound:
    """A node with tensors in place of its constant operands."""

    target: Any
    args: tuple
    kwargs: Mapping[str, Any]
    all_input_nodes: Sequence[fx.Node]


def varying(graph: fx.Graph) -> list[fx.Node]:
    """The inputs and the nodes that depend on them, in order."""
    found: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if node.op == "placeholder" or (node.op != "output" and any(x in found for x in node.all_input_nodes)):
            found[node] = None
    return list(found)


class Simulator:
    """`activations` and `weights` are read as they are at each call."""

    def __init__(
        self,
        plan: Plan,
        activations: Mapping[Group, QParams],
        weights: Mapping[fx.Node, QuantizedWeight],
        device: torch.device,
    ) -> None:
        self.plan, self.activations, self.weights, self.device = plan, activations, weights, device

    def round(self, values: torch.Tensor, group: Group) -> torch.Tensor:
        q = self.activations[group]
        return values.mul(1 / q.scale).round_().clamp_(q.qmin - q.zero_point, q.qmax - q.zero_point).mul_(q.scale)

    def round_tokens(self, values: torch.Tensor) -> torch.Tensor:
        low, high = values.amin(-1, keepdim=True).clamp(max=0), values.amax(-1, keepdim=True).clamp(min=0)
        scale = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).eps)
        return values.div(scale).round_().mul_(scale)

    def weight_and_bias(self, step: Layer) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight = self.weights[step.node]
        real = weight.real(step.call.roles.channel_axis).to(self.device)
        return real, None if weight.bias is None else weight.bias.to(self.device)

    def bind(self, node: fx.Node) -> Bound:
        def constant(operand: fx.Node) -> Any:
            if not is_constant(operand):
                return operand
            value, group = constant_value(operand).to(self.device), self.plan.edges.get((operand, node))
            return self.round(value, group) if group else value

        step, operands = self.plan.steps.get(node), [x for x in node.all_input_nodes if not is_constant(x)]
        if not isinstance(step, Layer):
            return Bound(node.target, *fx.map_arg((node.args, node.kwargs), constant), operands)
        given, roles = arguments(node), step.call.roles
        given[roles.weight], bias = self.weight_and_bias(step)
        if roles.bias is not None:
            given[roles.bias] = bias
        positional = [argument for argument in schema_of(node.target).arguments if not argument.kwarg_only]
        return Bound(node.target, tuple(given[: len(positional)]), {}, operands)

    def read(self, operand: fx.Node, node: fx.Node, values: Values) -> Any:
        """An operand as the node gets it."""
        group, step = self.plan.edges.get((operand, node)), self.plan.steps.get(node)
        if isinstance(step, Layer) and step.precision.dynamic and not step.op.table:
            return self.round_tokens(values[operand])
        converts = group is not None and group is not self.plan.results.get(operand)
        return self.round(values[operand], group) if group and converts else values[operand]

    def compute(self, node: fx.Node, bound: Bound, values: Values) -> Any:
        """The node's result, before it is rounded."""
        return run_node(
            bound, {x: self.read(x, node, values) for x in node.all_input_nodes if x in values}, self.device
        )

    def finish(self, node: fx.Node, result: Any) -> Any:
        group = self.plan.results.get(node)
        return self.round(result, group) if group and not self.only_moves(node) else result

    def only_moves(self, node: fx.Node) -> bool:
        """Whether its values are those of operands with the same parameters."""
        step, group = self.plan.steps.get(node), self.plan.results.get(node)
        if not (step and step.call and step.call.op.range is Range.SHARED):
            return False
        exact = step.op.monotone or (step.op.pads and not step.call.brings_values)
        return exact and all(self.plan.edges.get((x, node)) is group for x in step.call.inputs)

    def run(self, nodes: Sequence[fx.Node], chunks: Sequence[Values], kept: Sequence[fx.Node]) -> list[Values]:
        """The values of `kept`, after running the nodes from each chunk's values."""
        states = [dict(chunk) for chunk in chunks]
        last_use = {operand: node for node in nodes for operand in node.all_input_nodes}
        for node in nodes:
            bound = None if node.op == "placeholder" else self.bind(node)
            for values in states:
                values[node] = self.finish(node, self.compute(node, bound, values) if bound else values[node])
                for operand in node.all_input_nodes:
                    if last_use[operand] is node and operand not in kept:
                        values.pop(operand, None)
        return [{node: values[node] for node in kept} for values in states]
