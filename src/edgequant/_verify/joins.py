"""Concatenations whose one scale is too coarse for some of their parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from edgequant._capture import run_stacked
from edgequant._quantize.parameters import Parameters
from edgequant._quantize.plan import Plan, Step

_RUNS = 2  # A part has many values, so few runs tell its size.


@dataclass(frozen=True)
class Part:
    """The operand `index` of a concatenation, rounded as the whole is."""

    step: Step
    index: int
    sqnr_db: float
    times_smaller: float


def smallest_parts(
    module: fx.GraphModule, plan: Plan, parameters: Parameters, runs: Sequence[Sequence[Any]]
) -> list[Part]:
    """For each quantized concatenation, the part that loses most. A model without any is not run."""
    joins = [step for step in plan if step.op.joins and step.node in plan.results]
    values: dict[fx.Node, list[torch.Tensor]] = {
        x: [] for step in joins for x in (step.node, *step.node.all_input_nodes)
    }

    def keep(node: fx.Node, stacked: torch.Tensor) -> None:
        if node in values:
            values[node].append(stacked.flatten())

    for run in runs[:_RUNS] if joins else ():
        run_stacked(module, [torch.tensor(array)[None] for array in run], keep)
    found = []
    for step in joins:
        assert step.call
        q = parameters.activations[plan.results[step.node]]
        floor, ceiling = plan.useful.get(step.node, (-torch.inf, torch.inf))
        parts, whole = [], float(torch.cat(values[step.node]).clamp(floor, ceiling).abs().max())
        for index, operand in enumerate(step.call.inputs):
            exact = torch.cat(values[operand] or [torch.zeros(1)]).double().clamp(floor, ceiling)
            if peak := float(exact.abs().max()):
                noise = (exact - (exact / q.scale).round() * q.scale).square().sum()
                decibels = float(10 * torch.log10(exact.square().sum() / noise))
                parts.append(Part(step, index, decibels, whole / peak))
        found += sorted(parts, key=lambda part: part.sqnr_db)[:1]
    return found
