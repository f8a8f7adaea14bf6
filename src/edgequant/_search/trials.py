"""Holding a real build against a budget."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.export import ExportedProgram

from edgequant._capture import run_stacked
from edgequant._data.models import evaluating, runnable
from edgequant._pipeline.budget import COSTS, Budget, score
from edgequant._pipeline.flow import Problem, Solution
from edgequant._pipeline.results import build_of, precision_of
from edgequant._report import Goal
from edgequant._verify.quality import Run
from edgequant._verify.sensitivity import affordable_runs

from .allocation import Allocation


def float_score(budget: Budget, model: nn.Module | ExportedProgram) -> float:
    with evaluating(module := runnable(model)):
        return score(budget, module)


@dataclass(frozen=True)
class Trial:
    choice: Allocation
    solution: Solution
    goals: tuple[Goal, ...]
    sqnr_db: float  # The lower of its two measures.

    @property
    def fits(self) -> bool:
        return all(goal.is_met for goal in self.goals if not goal.is_floor)

    @property
    def keeps(self) -> bool:
        return all(goal.is_met for goal in self.goals if goal.is_floor)

    @property
    def shortfall(self) -> float:
        return sum(abs(g.reached - g.limit) / (abs(g.limit) or 1) for g in self.goals if not g.is_met)


class Judge:
    """A few held-out samples can be lucky. So SQNR is also measured with fitted ones, which can only flatter."""

    def __init__(self, problem: Problem, budget: Budget, baseline: float | None) -> None:
        self.budget, self.baseline = budget, baseline
        module, observed = problem.captured.module, problem.observed
        count = affordable_runs(module.graph) if problem.options.target.runtime else 0
        self.runs = []
        for run in observed.all_inputs()[:count] if count > len(observed.runs) else []:
            inputs = [torch.as_tensor(x)[None] for x in run]
            self.runs.append(
                Run(*(tuple(x[0].numpy() for x in side) for side in (inputs, run_stacked(module, inputs))))
            )

    def trial(self, choice: Allocation, solution: Solution) -> Trial:
        budget, candidate = self.budget, solution.candidate
        limits = zip(COSTS, (getattr(budget, name) for name in COSTS), candidate.costs, strict=True)
        goals = [Goal(name, float(limit), float(cost)) for name, limit, cost in limits if limit]
        decibels = {"sqnr_db": min((output.sqnr_db for output in candidate.quality), default=0.0)}
        if self.runs:
            decibels["sqnr_db with fitted samples"] = min(output.sqnr_db for output in candidate.measure(self.runs))
        if budget.min_sqnr_db is not None:
            goals += [Goal(name, float(budget.min_sqnr_db), value, is_floor=True) for name, value in decibels.items()]
        if self.baseline is not None and budget.max_drop is not None:
            least = round(self.baseline - float(budget.max_drop), 6)  # A drop of just max_drop must not fail by an ulp.
            build = build_of(candidate, precision_of(solution), solution.problem.observed.runs_are)
            goals.append(Goal("metric", least, round(score(budget, build), 6), is_floor=True))
        return Trial(choice, solution, tuple(goals), min(decibels.values()))
