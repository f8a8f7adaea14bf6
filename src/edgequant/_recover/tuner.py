"""Learned rounding and ranges: a few layers at a time are tuned by gradients to give the float model's result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import fx

from edgequant._ops import is_float, size_of
from edgequant._quantize.parameters import QuantizedWeight, spread, stored_group_scales
from edgequant._quantize.plan import Group, Layer, Plan
from edgequant._torch import learnable_fake_quantize

from .simulation import Simulator, Values
from .sweep import Sweep

_LEAST_LAYERS, _MOST_LAYERS = 2, 8
_STEPS, _CHECKS, _BATCH = 120, 3, 32
_BATCH_VALUES = 1 << 20
_MOST_STRETCH = 0.125  # Of a scale's logarithm in each stage. The limits that kernels set have this much to spare.


class _Rates(NamedTuple):
    rounding: float  # For a weight, in steps.
    scale: float  # For its logarithm.
    bias: float  # As a share of the typical one.


# Weights that flip back and forth drown the finer gains, so the second stage holds the integers still.
_STAGES = _Rates(5e-3, 1e-3, 1e-3), _Rates(0.0, 2e-3, 3e-3)


def blocks(nodes: Sequence[fx.Node], plan: Plan) -> list[list[fx.Node]]:
    """A block ends where one tensor carries everything, as after a residual sum, or else once it is long."""
    last_use = {operand: node for node in nodes for operand in node.all_input_nodes}
    weighted = {step.node for step in plan.weighted()}
    found: list[list[fx.Node]] = [[]]
    live: set[fx.Node] = set()
    for node, following in pairwise(nodes):
        found[-1].append(node)
        live = {other for other in (*live, node) if last_use.get(other, node) is not node}
        layers = len(weighted.intersection(found[-1]))
        is_cut = len(live) == 1 and layers >= _LEAST_LAYERS
        if following in weighted and (is_cut or layers >= _MOST_LAYERS or (layers and following not in last_use)):
            found.append([])
    found[-1] += nodes[-1:]
    return found


def learn_block(sweep: Sweep, nodes: Sequence[fx.Node]) -> None:
    """Advance the sweep through a block, and then improve on what it chose, if the validation runs agree."""
    given, undecided = [dict(values) for values in sweep.rounded], set(sweep.open)
    for node in nodes:
        sweep.advance(node)
    results = [node for node in nodes if node in sweep.exact[0]]
    judged = [n for n in results if isinstance(value := sweep.exact[0][n], torch.Tensor) and value.is_floating_point()]
    steps = [step for step in sweep.plan.weighted() if step.node in sweep.unrounded]
    if not (steps and judged):
        return
    given = [values | {n: sweep.inputs[i][n] for n in nodes if n.op == "placeholder"} for i, values in enumerate(given)]
    groups = [group for group in sweep.clipped if group in undecided]
    for rates in _STAGES:
        if best := _trained(sweep, _Student(sweep, steps, groups, rates), nodes, given, judged):
            sweep.weights.update(best.weights)
            sweep.activations.update(best.activations)
    for values, start in zip(sweep.rounded, given, strict=True):
        values.update(sweep.simulator.run(nodes, [start], results)[0])
    sweep.unrounded.clear()


def _trained(
    sweep: Sweep, student: "_Student", nodes: Sequence[fx.Node], given: Sequence[Values], judged: Sequence[fx.Node]
) -> Simulator | None:
    """The student at its best on the validation runs, if that beats what the sweep has."""
    cut = sweep.fitted_chunks

    def validation_error(simulator: Simulator) -> float:
        pairs = zip(simulator.run(nodes, given[cut:], judged), sweep.exact[cut:], strict=True)
        return sum(float(_loss(got, wanted)) for got, wanted in pairs)

    # Chunks are sized for the model's widest tensor, and leave a narrow block too few values for a steady gradient.
    widest = max(size_of(node) for node in nodes if is_float(node))
    chunks_a_step = max(min(_BATCH_VALUES // widest, _BATCH // 2) // sweep.runs[0], 1)
    least, best = validation_error(sweep.simulator), None
    optimizer = torch.optim.Adam(student.parameter_groups(), eps=1e-12)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / 10, 1 - done / _STEPS))
    for done in range(1, _STEPS + 1 if least > 0 else 0):
        chunks = torch.randperm(cut, generator=sweep.generator)[:chunks_a_step].tolist()
        runs = {chunk: torch.randperm(sweep.runs[chunk], generator=sweep.generator)[:_BATCH] for chunk in chunks}
        starts, ends = ([_some(side[chunk], runs[chunk]) for chunk in chunks] for side in (given, sweep.exact))
        if len(chunks) > 1 and _are_alike(starts) and _are_alike(ends):
            starts, ends = [_joined(starts)], [_joined(ends)]
        with torch.enable_grad():
            loss = torch.stack(list(map(_loss, student.run(nodes, starts, judged), ends))).sum() / least
            if not (loss.requires_grad and loss.isfinite()):
                break
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        schedule.step()
        if done % (_STEPS // _CHECKS) == 0 and (error := validation_error(frozen := student.frozen())) < least:
            least, best = error, frozen
    return best


def _are_alike(chunks: Sequence[Values]) -> bool:
    """With dynamic shapes, they may differ in size, and hold sizes as well as tensors."""
    if not all(isinstance(value, torch.Tensor) for value in chunks[0].values()):
        return False
    return all(value.shape[1:] == chunks[0][node].shape[1:] for chunk in chunks for node, value in chunk.items())


def _joined(chunks: Sequence[Values]) -> Values:
    return {node: torch.cat([chunk[node] for chunk in chunks]) for node in chunks[0]}


def _some(values: Values, runs: torch.Tensor) -> Values:
    is_all = all(len(value) == len(runs) for value in values.values())
    return values if is_all else {node: value[runs] for node, value in values.items()}


def _loss(got: Values, wanted: Values) -> torch.Tensor:
    return torch.stack([(got[node] - wanted[node]).square().sum() for node in got]).sum()


def _rounded(values: torch.Tensor) -> torch.Tensor:
    """Gradients pass as if nothing were rounded."""
    return values + (values.round() - values).detach()


def _factor(logarithm: torch.Tensor) -> torch.Tensor:
    return logarithm.clamp(-_MOST_STRETCH, _MOST_STRETCH).exp()


class _Student(Simulator):
    """A simulator whose rounding, scales and biases have gradients."""

    def __init__(self, sweep: Sweep, steps: Sequence[Layer], groups: Sequence[Group], rates: _Rates) -> None:
        super().__init__(sweep.plan, sweep.activations, sweep.weights, sweep.device)
        self._steps, self._rates = steps, rates

        def learned(start: torch.Tensor) -> torch.Tensor:
            return start.to(self.device, copy=True).requires_grad_()

        weights = {step.node: self.weights[step.node] for step in steps}
        self._values = {
            node: learned(sweep.unrounded[node]) if rates.rounding else weight.values.to(self.device).float()
            for node, weight in weights.items()
        }
        self._scales = {node: learned(torch.zeros_like(weight.scales)) for node, weight in weights.items()}
        self._biases = {node: learned(weight.bias) for node, weight in weights.items() if weight.bias is not None}
        self._ranges = {group: learned(torch.zeros(())) for group in groups}

    def parameter_groups(self) -> list[dict]:
        return [
            {"params": list(self._values.values()), "lr": self._rates.rounding},
            {"params": [*self._scales.values(), *self._ranges.values()], "lr": self._rates.scale},
            *({"params": [b], "lr": self._rates.bias * float(b.abs().median())} for b in self._biases.values()),
        ]

    def round(self, values: torch.Tensor, group: Group) -> torch.Tensor:
        q = self.activations[group]
        stretch = _factor(self._ranges[group]) if group in self._ranges else torch.ones((), device=self.device)
        zero = torch.full((1,), float(q.zero_point), device=self.device)
        scale = (q.scale * stretch).reshape(1)
        return learnable_fake_quantize(values, scale, zero, q.qmin, q.qmax, 1.0)

    def round_tokens(self, values: torch.Tensor) -> torch.Tensor:
        return values + (super().round_tokens(values.detach()) - values).detach()

    def weight_and_bias(self, step: Layer) -> tuple[torch.Tensor, torch.Tensor | None]:
        if step.node not in self._values:
            return super().weight_and_bias(step)
        values, scales = self._current(step)
        return values * spread(scales, step.call.roles.channel_axis, values.shape), self._biases.get(step.node)

    def _current(self, step: Layer) -> tuple[torch.Tensor, torch.Tensor]:
        scales = self.weights[step.node].scales.to(self.device) * _factor(self._scales[step.node])
        if step.precision.group_size:
            scales = scales + (stored_group_scales(scales) - scales).detach()
        return _rounded(self._values[step.node]).clamp(*step.precision.weight_limits), scales

    def frozen(self) -> Simulator:
        weights, activations = dict(self.weights), dict(self.activations)
        for step in self._steps:
            node, (values, scales) = step.node, self._current(step)
            scales = stored_group_scales(scales) if step.precision.group_size else scales
            bias = self._biases[node].detach().cpu().clone() if node in self._biases else None
            weights[node] = QuantizedWeight(values.round().to(torch.int8).cpu(), scales.cpu(), bias)
        for group, logarithm in self._ranges.items():
            factor = float(_factor(logarithm))
            if math.isfinite(factor):
                activations[group] = replace(activations[group], scale=activations[group].scale * factor)
        return Simulator(self.plan, activations, weights, self.device)
