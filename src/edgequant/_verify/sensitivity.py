"""How much of the output error each operator causes, from one backward pass.

A small error d in a tensor moves the outputs by J d. For a random direction v, the gradient g = J'v gives
E[(g . d)^2] = |J d|^2, and one backward pass gives g for every tensor at once.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from edgequant._build.manifest import StatePair, shown_outputs
from edgequant._capture import run_node, run_stacked
from edgequant._errors import Error
from edgequant._numerics import QParams
from edgequant._ops import Weighted, is_float, read, shape_of, size_of
from edgequant._progress import step
from edgequant._quantize.calibration import chunk_size

from .work import work_of

Values = dict[fx.Node, Any]
# Enough runs for a steady estimate, as far as so many multiplications go. One value costs as much as several.
_WORK, _WORK_A_VALUE, _MOST_RUNS = 1e10, 48, 128
_LEAST_OWN = 0.02
_FEWEST_RUNS = 3


@dataclass(frozen=True)
class Sensitivity:
    """By node name, the noise that rounding its constants or its result adds, over the power of the outputs."""

    weights: Mapping[str, float]
    activations: Mapping[str, float]

    @property
    def total(self) -> float:
        return sum(self.weights.values()) + sum(self.activations.values())


def estimate(
    module: fx.GraphModule,
    simulation: fx.GraphModule,
    runs: Sequence[Sequence[Any]],
    seed: int,
    state: Collection[StatePair] = (),
    steps: int = 1,
) -> Sensitivity:
    """`simulation` is the Q/DQ form of `module`, with the same names. Each run holds one array or tensor an input.

    With `state`, the runs come in windows of so many `steps` in a row, and an error counts until its window ends.
    """
    traced = sum(map(size_of, module.graph.find_nodes(op="placeholder")))
    larger = max(max(sum(math.prod(x.shape) for x in run) for run in runs) / max(traced, 1), 1)  # With dynamic shapes.
    count = min(math.ceil(affordable_runs(module.graph) / larger), 4 * len(runs))
    size = chunk_size(module.graph) if larger == len({tuple(x.shape for x in run) for run in runs}) == 1 else 1
    count, size = (len(runs), steps) if state else (count, size)
    generator = torch.Generator().manual_seed(seed)
    weights: dict[str, float] = defaultdict(float)
    activations: dict[str, float] = defaultdict(float)
    with step("Ranking the layers", count) as advance, torch.inference_mode(False):
        for start in range(0, count, size):
            chunk = [runs[index % len(runs)] for index in range(start, min(start + size, count))]
            inputs = [torch.stack([torch.as_tensor(x) for x in column]) for column in zip(*chunk, strict=True)]
            exact, gradients = _gradients(module, inputs, generator, state)
            rounded = _values(simulation, inputs)
            for node, gradient in gradients.items():
                share = len(chunk) / count
                weights[node.name] += share * _from_constants(node, gradient, exact, rounded, bool(state))
                activations[node.name] += share * _from_result(node, gradient, exact, rounded)
            del exact, gradients, rounded
            advance(len(chunk))
    return Sensitivity(dict(weights), dict(activations))


def rounding_errors(
    module: fx.GraphModule, roundings: Sequence[tuple[fx.Node, QParams]], runs: Sequence[Sequence[Any]], seed: int
) -> list[float]:
    """The noise that each would add alone to the float model's outputs, over their power."""
    count, generator = max(affordable_runs(module.graph) // 4, _FEWEST_RUNS), torch.Generator().manual_seed(seed)
    errors = [0.0] * len(roundings)
    with step("Looking for outliers", len(runs := runs[:count])) as advance, torch.inference_mode(False):
        for run in runs:
            exact, gradients = _gradients(module, [torch.as_tensor(x)[None] for x in run], generator, ())
            for index, (node, q) in enumerate(roundings):
                if node in gradients:
                    steps = exact[node].detach() / q.scale
                    errors[index] += _finite((gradients[node] * (steps.round() - steps)).square().sum()) * q.scale**2
            del exact, gradients
            advance(1)
    return [error / len(runs) for error in errors]


def channel_weights(
    module: fx.GraphModule, layers: Sequence[Weighted], runs: Sequence[Sequence[Any]], seed: int
) -> dict[fx.Node, tuple[torch.Tensor, float]]:
    """For each output channel of each layer: what noise of power 1 in it adds to the outputs', over their power.

    And how many times more an error adds that is as smooth, from place to place, as the layer's own result.
    """
    count, generator = max(affordable_runs(module.graph), 3 * _FEWEST_RUNS), torch.Generator().manual_seed(seed)
    size, runs = chunk_size(module.graph), runs[:count]
    sums = {call.node: torch.zeros(3, shape_of(call.node)[call.axis]) for call in layers}
    with torch.inference_mode(False):
        for start in range(0, len(runs), size):
            inputs = [torch.stack(list(map(torch.as_tensor, x))) for x in zip(*runs[start : start + size], strict=True)]
            sides = _gradients(module, inputs, generator, ())
            for call in (call for call in layers if call.node in sides[1]):
                y, pull = (side[call.node].detach().unsqueeze(1).movedim(call.axis, 0).flatten(2) for side in sides)
                y, power = y - y.mean((1, 2), keepdim=True), pull.square().sum((1, 2))
                found = torch.stack([power, (pull * y).sum(2).square().sum(1), power * y.square().mean((1, 2))])
                sums[call.node] = sums[call.node] + found.nan_to_num(0, 0, 0) * len(inputs[0]) / len(runs)
    return {node: (each[0], max(_finite(each[1].sum() / each[2].sum()), 1.0)) for node, each in sums.items()}


def affordable_runs(graph: fx.Graph) -> int:
    return min(max(int(_WORK / work_of(graph, _WORK_A_VALUE)), 1), _MOST_RUNS)


@torch.enable_grad()
def _gradients(
    module: fx.GraphModule, inputs: list[torch.Tensor], generator: torch.Generator, state: Collection[StatePair]
) -> tuple[Values, Values]:
    """Each node's stacked value, and its gradient along one random direction a run. Every output counts alike."""
    *nodes, output = module.graph.nodes
    values: Values = {}
    feed = (tensor.clone() for tensor in inputs)
    try:
        for node in nodes:
            if node.op == "placeholder" or any(operand in values for operand in node.all_input_nodes):
                values[node] = next(feed) if node.op == "placeholder" else run_node(node, values)
                if is_float(node):
                    values[node].requires_grad_()
        results: Any = output.args[0]
        shown = _scores(results[index] for index in shown_outputs(len(results), state))
        pulls = {
            node: (torch.randint(2, end.shape, generator=generator) * 2 - 1) / (end.detach().norm() + 1e-20)
            for node in shown
            if (end := values.get(node)) is not None
        }
        pulls = _through_time(module, inputs, pulls, state) if state else pulls
        ends, directions = [values[node] for node in pulls], list(pulls.values())
        floats = [node for node in values if is_float(node)]
        found = torch.autograd.grad(ends, [values[n] for n in floats], directions, allow_unused=True) if ends else ()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise Error(f"The layers cannot be ranked, as no gradient passes through the model: {cause}") from error
    return values, {node: gradient for node, gradient in zip(floats, found, strict=False) if gradient is not None}


def _through_time(
    module: fx.GraphModule, inputs: list[torch.Tensor], pulls: Values, state: Collection[StatePair]
) -> Values:
    """The directions for stacked steps in a row, with what each step's next state does to the steps after it."""
    results: Any = module.graph.output_node().args[0]
    pairs = [pair for pair in state if inputs[pair.input].is_floating_point()]
    total = {results[pair.output]: torch.zeros_like(inputs[pair.input]) for pair in pairs}
    total |= {node: pull.clone() for node, pull in pulls.items()}
    for at in range(len(inputs[0]) - 1, 0, -1) if pairs else ():
        given = [tensor[at].clone().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        (interpreter := fx.Interpreter(module, garbage_collect_values=False)).run(*given)
        ends = [node for node in total if interpreter.env[node].requires_grad]
        earlier = torch.autograd.grad(
            [interpreter.env[node] for node in ends],
            [given[pair.input] for pair in pairs],
            [total[node][at] for node in ends],
            materialize_grads=True,
        )
        for pair, gradient in zip(pairs, earlier, strict=True):
            total[results[pair.output]][at - 1] += gradient
    return total


def _scores(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """An integer result, such as an argmax, has no gradient: the floats that it was made from stand for it."""
    found = (score for node in nodes for score in ([node] if is_float(node) else _scores(node.all_input_nodes)))
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class _Rounded:
    """What the simulation computed: each operator's result before any rounding, and its operands after."""

    results: dict[str, torch.Tensor]
    operands: dict[str, list[torch.Tensor]]

    def operands_of(self, node: fx.Node, exact: Values) -> Values:
        varying = [operand for operand in node.all_input_nodes if operand in exact and is_float(operand)]
        given = self.operands.get(node.name, [])
        return dict(zip(varying, given, strict=True)) if len(varying) == len(given) else {}


def _values(simulation: fx.GraphModule, inputs: list[torch.Tensor]) -> _Rounded:
    seen: Values = {}
    run_stacked(simulation, inputs, seen.__setitem__)
    floats = {node: value for node, value in seen.items() if value.is_floating_point()}
    operands = {n.name: [floats[x] for x in n.all_input_nodes if x in floats] for n in simulation.graph.nodes}
    return _Rounded({node.name: value for node, value in floats.items()}, operands)


@torch.no_grad()
def _from_constants(node: fx.Node, gradient: torch.Tensor, exact: Values, rounded: _Rounded, in_a_row: bool) -> float:
    if node.name not in rounded.results or not any(is_float(x) and x not in exact for x in node.all_input_nodes):
        return 0.0
    result = rounded.results[node.name]
    change = (result - run_node(node, exact | rounded.operands_of(node, exact))).nan_to_num_(0, 0, 0)
    # Recovery also moves weights to cancel earlier errors. That part of the change is absent from the layer's error.
    own = _finite((change * (result - exact[node])).sum() / change.square().sum())
    # A channel's error is alike at every position, so it is summed before it is squared. Channels are independent.
    call = read(node)
    axis = 2 if isinstance(call, Weighted) and call.axis != -1 and result.ndim > 3 else result.ndim - 1
    effect = (gradient * change).movedim(axis, -1)
    effect = effect.sum(list(range(1, effect.ndim - 1))) if effect.ndim > 2 else effect
    effect = effect.sum(0) if in_a_row else effect  # And alike at every step of a stream.
    return _finite(effect.square().sum()) * min(max(own, _LEAST_OWN), 1.0)


@torch.no_grad()
def _from_result(node: fx.Node, gradient: torch.Tensor, exact: Values, rounded: _Rounded) -> float:
    """The coarsest form in which any operator reads the result."""
    result = rounded.results.get(node.name)
    forms = {id(form): form for user in node.users if (form := rounded.operands_of(user, exact).get(node)) is not None}
    changes = (form - result for form in forms.values() if result is not None and form is not result)
    return max((_finite((gradient * change).nan_to_num_(0, 0, 0).square_().sum()) for change in changes), default=0.0)


def _finite(number: torch.Tensor) -> float:
    return float(number.nan_to_num(0, 0, 0))
