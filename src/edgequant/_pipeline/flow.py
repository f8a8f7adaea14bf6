"""From a problem and its observed data to a build."""

from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from edgequant._backends.registry import Job, build_for
from edgequant._build.build import Build, with_report
from edgequant._errors import Error
from edgequant._quantize.insertion import insert_qdq
from edgequant._quantize.layered import Layered
from edgequant._report import Report
from edgequant._verify.sensitivity import Sensitivity, estimate

from .diagnosis import diagnosed
from .observations import Fit, Observed, fit
from .problem import Problem


@dataclass(frozen=True)
class Solution:
    """A verified build, with what it was made from."""

    problem: Problem
    observed: Observed
    fitted: Fit
    simulation: fx.GraphModule
    build: Build

    def sensitivity(self) -> Sensitivity:
        return estimate(self.fitted.module, self.simulation, inputs_of_all(self.observed), self.problem.seed)

    def explained(self) -> Build:
        """The build, with the diagnosis in its report. Ranking the layers takes too long for the fast effort."""
        build, errors = self.build, None
        if self.problem.effort != "fast":
            try:
                errors = self.sensitivity()
            except Error as error:  # The files are sound without it.
                build = with_report(build, replace(build.report, notes=(*build.report.notes, str(error))))
        return diagnosed(build, self.problem, self.observed, self.fitted, errors)


def inputs_of_all(observed: Observed) -> list[Any]:
    """The held-out runs, then fitted ones. The first may be too few: only a classifier's close calls tell anything."""
    runs: list[Any] = [run.inputs for run in observed.runs]
    for chunk in observed.evidence.pool.fitted if observed.evidence else ():
        runs += zip(*chunk, strict=True)
    return runs


def solve(problem: Problem, observed: Observed, fitted: Fit | None = None) -> Solution:
    fitted = fitted or fit(problem, observed)
    simulation = insert_qdq(fitted.module, fitted.plan, fitted.parameters)
    notes = problem.notes + fitted.notes
    report = Report(problem.target.name, _precisions(problem, fitted), problem.effort, notes=notes)
    interface = problem.io, problem.layout
    job = Job(simulation, problem.captured, problem.target, *interface, observed.runs, observed.runs_are, report)
    return Solution(problem, observed, fitted, simulation, build_for(job))


def _precisions(problem: Problem, fitted: Fit) -> str:
    selection = problem.selection
    if isinstance(selection, Layered) and set(selection.layers.values()) - {selection.default}:
        used = {step.precision for step in fitted.plan.weighted() if step.precision}
        names = [str(each) for each in sorted(used, key=lambda each: (each.activation_bits, each.weight_bits))]
        return f"mixed {names[0]} to {names[-1]}" if len(names) > 2 else " and ".join(names) or "no weights"
    return str(selection.default)
