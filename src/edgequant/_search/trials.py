"""Holding a real build against a budget."""

from dataclasses import dataclass

import torch

from edgequant._build.build import Build, run_arrays
from edgequant._capture import run_stacked
from edgequant._pipeline.budget import COSTS, Budget, costs_of, score
from edgequant._pipeline.flow import Solution, inputs_of_all
from edgequant._pipeline.observations import Observed
from edgequant._pipeline.problem import Problem
from edgequant._report import Goal
from edgequant._verify.quality import quality
from edgequant._verify.sensitivity import affordable_runs

from .allocation import Allocation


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

    def __init__(self, problem: Problem, observed: Observed, budget: Budget, baseline: float | None) -> None:
        self.budget, self.baseline = budget, baseline
        module = problem.captured.module
        count = affordable_runs(module.graph) if problem.target.runtime else 0
        self.inputs = inputs_of_all(observed)[:count] if count > len(observed.runs) else []
        self.exact = [
            [output[0].numpy() for output in run_stacked(module, [torch.as_tensor(x)[None] for x in run])]
            for run in self.inputs
        ]

    def trial(self, choice: Allocation, solution: Solution) -> Trial:
        budget, build = self.budget, solution.build
        limits = zip(COSTS, (getattr(budget, name) for name in COSTS), costs_of(build.report), strict=True)
        goals = [Goal(name, float(limit), float(cost)) for name, limit, cost in limits if limit]
        decibels = {"sqnr_db": build.report.sqnr_db or 0.0}
        if self.inputs:
            decibels["sqnr_db with fitted samples"] = self._sqnr_db(build)
        if budget.min_sqnr_db is not None:
            goals += [Goal(name, float(budget.min_sqnr_db), value, is_floor=True) for name, value in decibels.items()]
        if self.baseline is not None and budget.max_drop is not None:
            least = round(self.baseline - float(budget.max_drop), 6)  # A drop of just max_drop must not fail by an ulp.
            goals.append(Goal("metric", least, round(score(budget, build), 6), is_floor=True))
        return Trial(choice, solution, tuple(goals), min(decibels.values()))

    def _sqnr_db(self, build: Build) -> float:
        got = [run_arrays(build, tuple(run), {}) for run in self.inputs]
        outputs = zip(zip(*self.exact, strict=True), zip(*got, strict=True), strict=True)
        return min(quality("", *pair).sqnr_db for pair in outputs)
