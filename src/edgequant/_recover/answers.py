"""How far a set of parameters is from the float model on the validation runs."""

import math
from collections.abc import Sequence

import torch
from torch import fx

from edgequant._ops import is_float, maker_of
from edgequant._quantize.parameters import Parameters
from edgequant._quantize.plan import Plan

from .evidence import Chunk
from .simulation import Simulator, varying

Answers = list[list[torch.Tensor]]  # For each chunk, a tensor for each output.

_TEMPERATURE = 2.0


def answers(
    module: fx.GraphModule, plan: Plan, parameters: Parameters, chunks: Sequence[Chunk], device: torch.device
) -> Answers:
    """The outputs, with scores in place of a final softmax or the like, whose error one close call would decide."""
    nodes, inputs = varying(module.graph), module.graph.find_nodes(op="placeholder")
    judged = judged_nodes(module.graph)
    simulator = Simulator(plan, parameters.activations, parameters.weights, device)
    found = []
    for chunk in chunks:
        given = {node: tensor.to(device) for node, tensor in zip(inputs, chunk, strict=True)}
        [values] = simulator.run(nodes, [given], [node for node, _ in judged])
        found.append([_odds(values[node], axis) for node, axis in judged])
    return found


def judged_nodes(graph: fx.Graph) -> list[tuple[fx.Node, int | None]]:
    """What stands for the outputs, each with the axis of a softmax that follows it."""
    nodes = set(varying(graph))
    judged = (_scores(node) for node in graph.output_node().all_input_nodes if node in nodes)
    return [(node, axis) for node, axis in judged if is_float(node)]


def _scores(node: fx.Node) -> tuple[fx.Node, int | None]:
    call = maker_of(node)
    if call is None or not call.op.decides:
        return node, None
    return call.inputs[0], call.attrs["axis"] + 1 if call.op.weighs else None


def _odds(scores: torch.Tensor, axis: int | None) -> torch.Tensor:
    """As odds along the axis, if there is one. Else a few sure answers would leave almost no number to judge by."""
    return scores if axis is None else (scores / _TEMPERATURE).log_softmax(axis).clamp(min=-math.log(256))


def error(exact: Answers, got: Answers) -> float:
    """The noise of each output as a share of its signal, summed."""
    total = 0.0
    for wanted, found in zip(zip(*exact, strict=True), zip(*got, strict=True), strict=True):
        noise = sum(float((a - b).double().square().sum()) for a, b in zip(wanted, found, strict=True))
        total += noise / (sum(float(a.double().square().sum()) for a in wanted) or 1.0)
    return total if math.isfinite(total) else math.inf
