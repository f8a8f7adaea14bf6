"""From a problem and its observed data to a build."""

from edgequant._quantize.insertion import insert_qdq
from edgequant._report import Report

from .backends import Job, build_for
from .build import Build
from .fitting import Observed, fit
from .problem import Problem


def solve(problem: Problem, observed: Observed) -> Build:
    fitted = fit(problem, observed)
    simulation = insert_qdq(fitted.module, fitted.plan, fitted.parameters)
    notes = problem.notes + fitted.notes
    report = Report(problem.target.name, str(problem.selection.default), problem.effort, notes=notes)
    interface = problem.io, problem.layout
    job = Job(simulation, problem.captured, problem.target, *interface, observed.runs, observed.runs_are, report)
    return build_for(job)
