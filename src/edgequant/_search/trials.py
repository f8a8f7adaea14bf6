"""Holding a real build against a budget."""

from dataclasses import dataclass

from torch import nn
from torch.export import ExportedProgram

from edgequant._data.models import evaluating, runnable
from edgequant._pipeline.budget import COSTS, Budget, score
from edgequant._pipeline.candidate import Measured
from edgequant._pipeline.flow import Solution
from edgequant._pipeline.results import build_of, precision_of
from edgequant._report import Goal, Tried
from edgequant._report.text import counted

from .allocation import Allocation

SQNR_GOAL = "sqnr_db"


def float_score(budget: Budget, model: nn.Module | ExportedProgram) -> float:
    with evaluating(module := runnable(model)):
        return score(budget, module)


@dataclass(frozen=True)
class Trial:
    choice: Allocation
    solution: Solution
    goals: tuple[Goal, ...]
    sqnr_db: float  # The low end of its interval.
    described: Tried

    @property
    def fits(self) -> bool:
        return all(goal.is_met for goal in self.goals if not goal.is_floor)

    @property
    def keeps(self) -> bool:
        return all(goal.is_met for goal in self.goals if goal.is_floor)

    @property
    def shortfall(self) -> float:
        return sum(abs(g.reached - g.limit) / (abs(g.limit) or 1) for g in self.goals if not g.is_met)


def judged(
    choice: Allocation, solution: Solution, measured: Measured, baseline: float | None, spare_db: float
) -> Trial:
    """A floor must hold at the low end of the interval, with `spare_db` more."""
    budget, candidate = solution.problem.options.budget, solution.candidate
    assert budget
    limits = zip(COSTS, (getattr(budget, name) for name in COSTS), candidate.costs, strict=True)
    goals = [Goal(name, float(limit), float(cost)) for name, limit, cost in limits if limit]
    decibels = least_sqnr_db(measured)
    if budget.min_sqnr_db is not None:
        goals.append(Goal(SQNR_GOAL, budget.min_sqnr_db + spare_db, decibels, is_floor=True))
    if baseline is not None and budget.max_drop is not None:
        least = round(baseline - float(budget.max_drop), 6)  # A drop of just max_drop must not fail by an ulp.
        build = build_of(candidate, precision_of(solution), measured)
        goals.append(Goal("metric", least, round(score(budget, build), 6), is_floor=True))
    return Trial(choice, solution, tuple(goals), decibels, _described(solution, measured))


def _described(solution: Solution, measured: Measured) -> Tried:
    options, costs = solution.problem.options, solution.candidate.draft.costs
    removed = sum(map(len, options.thinning.removed.values()))
    means = [
        precision_of(solution),
        *[counted(len(options.thinning.sparse), "sparse layer")] * bool(options.thinning.sparse),
    ]
    means += [f"{counted(removed, 'channel')} fewer"] * bool(removed)
    means += ["trained"] * bool(options.training or options.effort == "best")
    decibels = min((output.sqnr_db for output in measured.outputs), default=None)
    flash, cycles, sram = (float(costs[name]) if name in costs else None for name in COSTS)
    return Tried(", ".join(means), decibels, flash, cycles, sram)


def least_sqnr_db(measured: Measured) -> float:
    return min((output.sqnr_interval[0] for output in measured.outputs if output.sqnr_interval), default=0.0)
