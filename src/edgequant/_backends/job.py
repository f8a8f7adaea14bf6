"""What every back end is given, and what it adds to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from torch import fx

from edgequant._build.manifest import PortSpec, StatePair
from edgequant._capture import Captured
from edgequant._errors import Error
from edgequant._ir import Graph
from edgequant._lower import integer_graph
from edgequant._quantize.plan import Plan
from edgequant._report import Check, Core, LayerCost, Npu, Placement
from edgequant._targets import Target
from edgequant._verify.quality import Run, port_spec
from edgequant._verify.work import work_of

T = TypeVar("T")
_OPERATOR_RUNS = 2  # Each compares every value of every tensor, so a few go a long way.


@dataclass(frozen=True)
class Job:
    """`simulation` is the Q/DQ graph, and `runs` are what its files are checked and measured on.

    A graph that came already quantized has no `plan` and no `effort`. `name` starts the names in C files.
    """

    simulation: fx.GraphModule
    captured: Captured
    plan: Plan | None
    runs: Sequence[Run]
    target: Target
    io: str
    layout: str
    name: str
    effort: str | None
    _derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def graph(self) -> Graph:
        names = self.captured.input_names, self.captured.output_names
        return integer_graph(self.simulation, *names, self.target, self.io, self.layout)

    def derived(self, rewrite: Callable[[Graph, Target], T]) -> T:
        """What a function makes of the integer graph, worked out once for all the formats that ask."""
        if rewrite not in self._derived:
            self._derived[rewrite] = rewrite(self.graph, self.target)
        return self._derived[rewrite]

    def affordable(self, macs: float, least: int) -> int:
        """How many calls take about `macs` multiplications, so that a slow runtime does not hold up a large model."""
        return max(least, int(macs / work_of(self.captured.module.graph, 16)))

    def affordable_runs(self, macs: float, least: int) -> Sequence[Run]:
        """So many runs. Where their shapes differ, the smallest and the largest come first."""
        sizes = [sum(x.size for x in run.inputs) for run in self.runs]
        order = dict.fromkeys([sizes.index(min(sizes)), sizes.index(max(sizes)), *range(len(sizes))])
        return [self.runs[index] for index in order][: self.affordable(macs, least)]

    @property
    def operator_runs(self) -> Sequence[Run]:
        return self.affordable_runs(2e8, 1)[:_OPERATOR_RUNS]


@dataclass
class Draft:
    """A build in the making. The fields from `file_bytes` on go into the report under the same names."""

    formats: list[str] = field(default_factory=list)  # Those that are written and verified.
    files: dict[str, tuple[str, bytes]] = field(default_factory=dict)  # Role -> (file name, contents).
    inputs: tuple[PortSpec, ...] = ()
    outputs: tuple[PortSpec, ...] = ()
    costs: dict[str, float] = field(default_factory=dict)  # Under the names of a Budget's fields.
    test_vector: tuple[list[np.ndarray], list[np.ndarray], str] | None = None  # In, out, and the runtime.

    file_bytes: dict[str, int] = field(default_factory=dict)
    operators: dict[str, int] = field(default_factory=dict)
    arena_bytes: int | None = None
    npu: Npu | None = None
    core: Core | None = None
    placement: tuple[Placement, ...] = ()
    layer_costs: tuple[LayerCost, ...] = ()
    checks: list[Check] = field(default_factory=list)
    float_operators: list[str] = field(default_factory=list)
    undelegated: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_file(self, role: str, name: str, contents: bytes) -> None:
        """A file to deploy, whose size the report lists."""
        self.files[role], self.file_bytes[name] = (name, contents), len(contents)
        self.costs.setdefault("flash_kib", len(contents) / 1024)

    def take_interface(self, job: Job) -> None:
        """That of the integer graph."""
        graph, run = job.graph, job.runs[0]
        self.inputs = tuple(map(port_spec, graph.inputs, run.inputs))
        self.outputs = tuple(map(port_spec, graph.outputs, run.outputs))
        in_float = (n for n in graph.nodes if n.output.dtype == "float32" and n.kind not in ("convert", "reshape"))
        self.float_operators += [f"{node.kind} in {node.origin}" for node in in_float]

    def initial_state(self, job: Job) -> dict[StatePair, bytes]:
        """Each state's first bytes, once the interface is known."""
        for pair in job.captured.state:
            if not (port := self.inputs[pair.input]).is_like(self.outputs[pair.output]):
                raise Error(
                    f"The two ends of the state {port.name!r} came out with different types or scales, so no build "
                    "was made. Give the operators that read and write it one precision."
                )
        return {pair: self.inputs[pair.input].encode(x.numpy()).tobytes() for pair, x in job.captured.state.items()}

    def findings(self) -> dict[str, Any]:
        """The report's fields, with lists frozen and rid of repeats."""
        names = list(vars(self))
        found = {name: getattr(self, name) for name in names[names.index("file_bytes") :]}
        return {name: tuple(dict.fromkeys(v)) if isinstance(v, list) else v for name, v in found.items()}
