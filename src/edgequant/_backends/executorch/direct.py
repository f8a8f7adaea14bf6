"""What the backends share that write a `.pte` straight from the Q/DQ graph."""

import re
from collections import defaultdict
from collections.abc import Iterable

from torch import fx

from edgequant._backends.job import Draft, Job

from .interface import Interface, set_interface
from .program import Finding, Program

FILE = "model.pte"
_MODULES_SHOWN = 3


def interface_of(job: Job, graph: fx.Graph) -> Interface:
    """Both layouts give the model's own: ExecuTorch orders each operator's axes itself, so no other saves anything."""
    names = job.captured.input_names, job.captured.output_names
    return set_interface(graph, job.io, names, [run.inputs for run in job.runs])


def add_program(draft: Draft, program: Program, interface: Interface, in_float: Iterable[Finding]) -> None:
    draft.add_file("pte", FILE, program.data)
    draft.inputs, draft.outputs = interface.inputs, interface.outputs
    draft.operators = program.operators
    draft.float_operators += lines(in_float)
    draft.notes += interface.notes


def lines(findings: Iterable[Finding]) -> list[str]:
    """One for each operator and reason. Numbered modules that repeat are given as a glob."""
    grouped: dict[tuple[str, str], list[str]] = defaultdict(list)
    for finding in findings:
        grouped[finding.operator, finding.reason].append(finding.module or "forward")

    def places(modules: list[str]) -> str:
        names = list(dict.fromkeys(modules))
        if len(names) > _MODULES_SHOWN:
            names = list(dict.fromkeys(re.sub(r"(?<=\.)\d+\b", "*", name) for name in names))
        more = len(names) - _MODULES_SHOWN
        return ", ".join(names[:_MODULES_SHOWN]) + (f" and {more} more" if more > 0 else "")

    return [
        f"{f'{len(modules)} ' if len(modules) > 1 else ''}{operator} in {places(modules)}: {reason}"
        for (operator, reason), modules in grouped.items()
    ]
