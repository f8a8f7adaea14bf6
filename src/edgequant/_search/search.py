"""Meeting a budget: a model of costs and errors proposes, and a real build confirms or corrects it."""

from dataclasses import replace

import numpy as np

from edgequant._backends.table import BACKENDS, backend
from edgequant._errors import Error
from edgequant._pipeline.budget import COSTS
from edgequant._pipeline.flow import Problem, Solution, solve
from edgequant._pipeline.results import precision_of
from edgequant._progress import step
from edgequant._recover import Thinning
from edgequant._report import Tried
from edgequant._report.text import counted
from edgequant._targets import Target

from .allocation import ENOUGH_DB, SRAM, Allocation, Menu, ladder, most_accurate
from .costs import Probe, narrow_costs, other_costs, wide_costs
from .space import Space
from .thinning import fitting, survey
from .trials import SQNR_GOAL, Trial, judged, least_sqnr_db

_TRIALS_FOR_COSTS, _TRIALS_FOR_FLOORS, _TRIALS_AT_BEST = 4, 6, 2
_FEW_BITS = 4
_MARGIN = 0.0025  # Of what the choice can change in a cost. It doubles whenever a build goes over.
_SPARE_DB = 0.5  # Aimed above min_sqnr_db, since other samples give a slightly different figure.
_WORTH_DB, _WORTH_PRICE = 0.25, 0.01  # What another build must promise to gain, or to save.
_REJECTED = "The held-out samples rejected the search's first choice, so their figures flatter the second a little."


def search(problem: Problem, baseline: float | None) -> Solution:
    """`baseline` is the float model's metric."""
    options, state = problem.options, _Search(problem, baseline)
    best = state.best()
    if (floor := state.budget.min_sqnr_db) is not None:
        chosen, best = best, _confirmed(best, floor)
        if best.shortfall and not chosen.shortfall:
            state.spare_db = chosen.sqnr_db - best.sqnr_db  # By as much as the validation samples flattered.
            best = min(_confirmed(state.best(), floor), best, key=lambda trial: trial.shortfall)
            state.notes += [_REJECTED] * (not best.shortfall)
    if best.shortfall:
        advice = "Loosen the budget, or use a smaller model"
        if best.fits:
            advice = "Loosen the budget" + ", or raise the effort" * (options.effort != "best")
        advice += ", or remove overrides, which the search keeps" * bool(options.selection.overrides)
        raise Error(
            f"The budget cannot be met on {options.target.name}. The closest result ({precision_of(best.solution)}, "
            f"SQNR {best.sqnr_db:.1f} dB) has {'; '.join(map(str, best.goals))}. {' '.join([*state.notes, advice])}."
        )
    best.solution.candidate.write()
    draft = best.solution.candidate.draft
    draft.notes += [*state.notes, f"The search built {counted(state.builds, 'candidate')}."]
    if wide := sum(best.choice.wide):
        draft.notes.append(
            f"The budget gave {wide} of {counted(len(best.choice.wide), 'layer')} 16-bit activations, which take more "
            "time and memory." + " To say how much accuracy is enough, add min_sqnr_db." * (not state.has_floor)
        )
    if state.budget.cycles and draft.npu and draft.npu.cpu_operators:
        draft.warnings.append(
            "The budget's cycles are the NPU's alone: the operators on the CPU add time that is not counted."
        )
    tried = tuple(replace(each, is_chosen=each == best.described) for each in dict.fromkeys(state.built))
    return replace(best.solution, goals=best.goals, tried=tried)


def _confirmed(trial: Trial, floor: float) -> Trial:
    """With the floor judged on the held-out samples, which had no say in the choice."""
    decibels = least_sqnr_db(trial.solution.measured)
    goals = (replace(goal, limit=floor, reached=decibels) if goal.name == SQNR_GOAL else goal for goal in trial.goals)
    return replace(trial, goals=tuple(goals), sqnr_db=decibels)


def _telling_formats(target: Target) -> tuple[str, ...]:
    """Candidates skip the formats after the last that measures a cost or that the runtime runs."""
    tells = [backend(name).costs(target) or target.runtime in BACKENDS[name].runtimes for name in target.formats]
    return target.formats[: max((index + 1 for index, does in enumerate(tells) if does), default=None)]


def _on_cpu(solution: Solution) -> set[str]:
    return {entry.module for entry in solution.candidate.draft.placement if entry.place != "npu"}


class _Search:
    def __init__(self, problem: Problem, baseline: float | None) -> None:
        budget = problem.options.budget
        assert budget
        if budget.min_sqnr_db is not None and not problem.observed.held_out:
            raise Error("min_sqnr_db is judged on held-out samples, and so few leave none. Pass about a hundred.")
        self.problem, self.budget, self.baseline = problem, budget, baseline
        self.training = problem.options.training
        self.formats = _telling_formats(problem.options.target)
        self.has_floor = budget.min_sqnr_db is not None or baseline is not None
        self.limits = np.array([getattr(budget, name) or np.inf for name in COSTS], float)
        self.correction, self.overshoots, self.most_sram = np.ones(3), np.zeros(3), self.limits[SRAM]
        self.spare_db = 0.0
        self.trials: list[Trial] = []
        self.notes: list[str] = []
        self.built: list[Tried] = []
        self.builds = 0
        with step("Measuring each layer's costs"):
            self._survey()

    def best(self) -> Trial:
        effort, most = self.problem.options.effort, _TRIALS_FOR_FLOORS if self.has_floor else _TRIALS_FOR_COSTS
        assert effort
        self.problem = self.problem.but(training=None, thinning=Thinning())
        found = self.run("fast" if effort == "fast" else "default", most)
        found = self._thinned(found) if self._may_thin(found) else found
        if (effort != "best" and not self.training) or not found.fits:
            return found
        self.problem = self.problem.but(training=self.training, thinning=found.solution.problem.options.thinning)
        if self.problem.options.thinning:
            self._try(found.choice, effort)
            learned = self.trials[-1]
        else:
            learned = self.run(effort, _TRIALS_AT_BEST, first=found.choice)
        if learned.shortfall <= found.shortfall:
            return learned
        lost = "with training" if self.training else "at effort 'best'"
        self.notes.append(f"No build {lost} met the budget, so this one is without.")
        return found

    def _may_thin(self, found: Trial) -> bool:
        """Bits alone do better as long as they fit, and few need be narrow."""
        options, levels = self.problem.options, self.space.levels
        is_over = self.menu.totals(self.menu.plain)[:SRAM] > self.limits[:SRAM]
        if not (is_over.any() and self.problem.observed.evidence) or options.any_shape or levels[0].dynamic:
            return False
        is_starved = any(levels[found.choice.levels[at]].weight_bits < _FEW_BITS for at in self.space.weighted.values())
        return bool(found.shortfall) or (is_starved and not self.has_floor)

    def _thinned(self, found: Trial) -> Trial:
        """A build with sparse layers or fewer channels, if it beats the one that bits alone gave."""
        effort, unthinned = found.solution.problem.options.effort, self.problem
        assert effort
        with step("Weighing sparsity and fewer channels"):
            thin = survey(unthinned, self.space, self.menu, self.plain, self._probe)
            for choice, thinning in fitting(thin, self.menu, self.limits, self._probe):
                self.problem = unthinned.but(thinning=thinning)
                self._try(choice, effort)
                trial = self.trials[-1]
                found = min(found, trial, key=lambda each: (each.shortfall, -each.sqnr_db))
                if trial.fits:
                    break
        return found

    def run(self, effort: str, most: int, first: Allocation | None = None) -> Trial:
        """The best build that meets the budget, or else the closest."""
        self.trials = []
        choice = first or self._proposal()
        while choice and len(self.trials) < most:
            self._try(choice, effort)
            choice = self._proposal()
        if not self._passed():
            fits = any(trial.fits for trial in self.trials)
            last = self._rungs()[-1] if fits else self.menu.cheapest
            if last not in [trial.choice for trial in self.trials] and (fits or not first):
                self._try(last, effort)
        if not (passed := self._passed()):
            return min(self.trials, key=lambda trial: trial.shortfall)
        return min(passed, key=lambda trial: (self.has_floor * self.menu.price(trial.choice), -trial.sqnr_db))

    def _survey(self) -> None:
        """Make the space of choices and the menu, from builds with no recovery."""
        options, base = self.problem.options, self._quick(self.problem)
        graph, plan = base.fitted.module.graph, base.fitted.plan
        self.space = Space.of(
            graph, plan, options.target, options.selection, options.group_size, keep_ports=options.io == "uint8"
        )
        self.on_cpu = _on_cpu(base)
        self.plain = plain = Probe.of(self.space, base)
        count = len(self.space.layers)
        top = (len(self.space.levels) - 1,) * count
        narrow = wide = narrow_costs(self.space, plain, self._probe)
        if self.space.tensors:
            try:
                widest = self._probe(Allocation(top, tuple(self.space.needs.any(0).tolist())))
                wide = wide_costs(narrow, plain, Probe.of(self.space, widest))
                # On the CPU an operator counts no cycles, which would pass for a saving.
                self.space = self.space.keeping_narrow(_on_cpu(widest) - self.on_cpu)
            except Error as error:
                self._keep_narrow(str(error))
        found = base.sensitivity()
        weights, tensors, other = self.space.errors(found, Allocation(top, (False,) * count))
        self.menu = Menu(np.stack([narrow, wide], 2), other_costs(plain), weights, tensors, self.space.needs, other)

    def _quick(self, problem: Problem) -> Solution:
        return solve(problem.but(effort="fast", training=None), self.formats)

    def _probe(self, choice: Allocation, thinning: Thinning | None = None) -> Solution:
        return self._quick(self.problem.but(selection=self.space.selected(choice), thinning=thinning or Thinning()))

    def _keep_narrow(self, cause: str) -> None:
        self.space = self.space.keeping_narrow(self.space.layers)
        self.notes.append(f"The search left out 16-bit activations ({cause.splitlines()[0].rstrip('.')}).")

    def _try(self, choice: Allocation, effort: str) -> None:
        self.builds += 1
        try:
            with step(f"Building candidate {self.builds} for the budget"):
                solution = solve(self.problem.but(selection=self.space.selected(choice), effort=effort), self.formats)
            if moved := _on_cpu(solution) - self.on_cpu if any(choice.wide) else None:
                raise Error(f"they would move {min(moved)!r} to the CPU")
        except Error as error:
            if not any(choice.wide):
                raise
            self._stop_widening(str(error))
            self._try(replace(choice, wide=self.menu.plain.wide), effort)
            return
        measured = solution.validated()
        self.trials.append(judged(choice, solution, measured, self.baseline, self.spare_db))
        self.built.append(self.trials[-1].described)
        if solution.problem.options.thinning:
            return
        self._correct_costs(choice, solution.candidate.costs)
        if self.builds == 1 and effort != "fast":  # Recovery helps some layers far more than others.
            weights, tensors, other = self.space.errors(solution.sensitivity(), choice)
            narrow = (self.menu.needs & ~np.array(choice.wide, bool)).any(1)
            tensors = np.where(narrow, tensors, self.menu.tensor_errors)
            self.menu = replace(self.menu, weight_errors=weights, tensor_errors=tensors, other_error=other)

    def _correct_costs(self, choice: Allocation, costs: np.ndarray) -> None:
        predicted = np.maximum(self.menu.totals(choice), 1e-9)
        self.correction = np.where(costs > 0, costs / predicted, 1)
        self.overshoots += costs > self.limits
        # Vela fills the SRAM that it is given, so only going over tells anything.
        if costs[SRAM] <= self.limits[SRAM]:
            return
        most = predicted[SRAM] * self.limits[SRAM] / costs[SRAM]
        if any(choice.wide) and (self.overshoots[SRAM] > 1 or most < self.menu.totals(self.menu.plain)[SRAM]):
            self._stop_widening("they take too much SRAM")
        else:
            self.most_sram = most

    def _stop_widening(self, cause: str) -> None:
        self._keep_narrow(cause)
        other = self.menu.other_error + self.menu.tensor_errors.sum()
        self.menu = replace(self.menu, tensor_errors=np.zeros(0), needs=self.space.needs, other_error=other)

    def _passed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.fits and trial.keeps]

    def _rungs(self) -> list[Allocation]:
        menu = self.menu
        span = menu.totals(menu.plain) - menu.totals(menu.cheapest)
        limits = self.limits / self.correction - span * _MARGIN * 2.0**self.overshoots * bool(self.trials)
        limits[SRAM] = self.most_sram
        rungs = ladder(menu, limits) if self.has_floor else [menu.cheapest]
        best = most_accurate(menu, limits) if self.has_floor else most_accurate(menu, limits, ENOUGH_DB)
        return rungs + [best] * (menu.sqnr_db(best) > menu.sqnr_db(rungs[-1]))

    def _proposal(self) -> Allocation | None:
        """The next allocation to build, if one is worth it."""
        menu, rungs, passed = self.menu, self._rungs(), self._passed()
        if self.has_floor:
            choice = self._lowest_promising(rungs)
            is_worth = all(menu.price(choice) < menu.price(trial.choice) * (1 - _WORTH_PRICE) for trial in passed)
        else:
            choice = rungs[-1]
            is_worth = all(menu.sqnr_db(choice) > menu.sqnr_db(trial.choice) + _WORTH_DB for trial in passed)
        return choice if is_worth and choice not in [trial.choice for trial in self.trials] else None

    def _lowest_promising(self, rungs: list[Allocation]) -> Allocation:
        """SQNR follows the prediction, but for an offset. Of a metric nothing is known, so its bracket is halved."""
        predicted = self.menu.sqnr_db
        failed = [predicted(trial.choice) for trial in self.trials if not trial.keeps]
        kept = [predicted(trial.choice) for trial in self.trials if trial.keeps]
        aims = [decibels + _WORTH_DB for decibels in failed]
        if (floor := self.budget.min_sqnr_db) is not None:
            nearest = min(self.trials, key=lambda trial: abs(trial.sqnr_db - floor), default=None)
            aims.append(
                floor + self.spare_db + _SPARE_DB + (predicted(nearest.choice) - nearest.sqnr_db if nearest else 0)
            )
        if self.baseline is not None and not self.trials:
            aims.append(predicted(self.menu.plain) - 6)
        elif self.baseline is not None:
            low = max(failed, default=max(predicted(rungs[0]), 0) - 3)
            aims.append((low + min(kept, default=low + 12)) / 2)
        return next((rung for rung in rungs if predicted(rung) >= max(aims)), rungs[-1])
