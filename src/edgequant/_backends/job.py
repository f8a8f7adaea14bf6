"""What every format is given, and what it adds to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import fx

from edgequant._build.build import Build
from edgequant._build.manifest import Manifest, PortSpec
from edgequant._capture import Captured
from edgequant._ir import Graph
from edgequant._lower import integer_graph
from edgequant._progress import step
from edgequant._report import Report
from edgequant._targets import Target
from edgequant._verify.quality import Run, measure, port_spec

from .runtimes import Runner

_OPERATOR_RUNS = 2  # Each compares every value of every tensor, so a few go a long way.


@dataclass(frozen=True)
class Job:
    """`simulation` is the Q/DQ graph. `runs` are what the files are measured on, and `report` what is known so far."""

    simulation: fx.GraphModule
    captured: Captured
    target: Target
    io: str
    layout: str
    runs: Sequence[Run]
    runs_are: str  # In words, to follow a number.
    report: Report

    @cached_property
    def graph(self) -> Graph:
        names = self.captured.input_names, self.captured.output_names
        return integer_graph(self.simulation, *names, self.target, self.io, self.layout)

    def affordable_runs(self, macs: float, least: int) -> Sequence[Run]:
        """As many runs as take about `macs` multiplications, so that a slow runtime does not hold up a large model."""
        weighted = (node for node in self.graph.nodes if node.kind in ("conv", "conv_transpose", "linear"))
        each = sum(node.output.size * node.inputs[1].size // node.inputs[1].shape[0] for node in weighted)
        each += 16 * sum(node.output.size for node in self.graph.nodes)
        return self.runs[: max(least, int(macs / max(each, 1)))]

    @property
    def operator_runs(self) -> Sequence[Run]:
        return self.affordable_runs(2e8, 1)[:_OPERATOR_RUNS]


class Draft:
    def __init__(self, job: Job) -> None:
        self._job, self.report = job, job.report
        self.files: dict[str, tuple[str, bytes]] = {}  # Role -> (file name, contents).
        self.inputs: tuple[PortSpec, ...] = ()
        self.outputs: tuple[PortSpec, ...] = ()
        self.test_vector: tuple[list[np.ndarray], list[np.ndarray], str] | None = None  # In, out, and the runtime.

    def add_file(self, role: str, name: str, contents: bytes) -> None:
        self.files[role] = name, contents
        self.update(file_bytes={**self.report.file_bytes, name: len(contents)})

    def update(self, **fields: Any) -> None:
        self.report = replace(self.report, **fields)

    def extend(self, **fields: Sequence[Any]) -> None:
        """Add to the report's lists, such as `notes`, leaving out what they already hold."""
        self.update(
            **{name: tuple(dict.fromkeys((*getattr(self.report, name), *more))) for name, more in fields.items()}
        )

    def take_interface(self) -> None:
        """That of the integer graph."""
        graph, run = self._job.graph, self._job.runs[0]
        self.inputs = tuple(map(port_spec, graph.inputs, run.inputs))
        self.outputs = tuple(map(port_spec, graph.outputs, run.outputs))
        in_float = (n for n in graph.nodes if n.output.dtype == "float32" and n.kind not in ("convert", "reshape"))
        self.extend(float_operators=[f"{node.kind} in {node.origin}" for node in in_float])

    def measure(self, runner: Runner, runtime: str, runs: Sequence[Run]) -> None:
        with step(f"Measuring in {runtime}"):
            outputs = measure(runner, self.inputs, self.outputs, runs)
        self.update(outputs=outputs, measured_in=runtime, measured_on=f"on {len(runs)} {self._job.runs_are}")

    def finish(self) -> Build:
        job, names = self._job, {role: name for role, (name, _) in self.files.items()}
        manifest = Manifest(job.target.name, job.target.runtime, names, self.inputs, self.outputs, job.captured.results)
        return Build(manifest, {role: contents for role, (_, contents) in self.files.items()}, self.report)
