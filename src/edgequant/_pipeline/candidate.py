"""One quantized graph on its way through a target's back ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgequant._backends.job import Draft, Job
from edgequant._backends.protocol import Host
from edgequant._backends.table import backend
from edgequant._progress import step
from edgequant._report import OutputQuality
from edgequant._verify.figures import quality
from edgequant._verify.quality import Run, encoded
from edgequant._verify.rare_runs import rare_runs

from .budget import COSTS

_MANY_RUNS = 16


class Measured(NamedTuple):
    outputs: tuple[OutputQuality, ...]
    on: str  # Which samples, in words.


@dataclass
class Candidate:
    """`host` is the last that a back end offered."""

    job: Job
    draft: Draft = field(default_factory=Draft)
    host: Host | None = None

    def write(self, formats: Sequence[str] | None = None) -> None:
        """Emit and verify those of the formats that it lacks, by default all of the target's."""
        for name in (formats or self.job.target.formats)[len(self.draft.formats) :]:
            writer = backend(name)
            self.host = writer.verify(self.job, self.draft, writer.emit(self.job, self.draft)) or self.host
            self.draft.formats.append(name)

    def measure(self, judged: Sequence[Run], which: str, others: Sequence[Run] = ()) -> Measured:
        """On as many runs as the host affords. `others` can only lower the figures of the `judged`."""
        if self.host is None:
            return Measured((), "")
        count, draft = len(self.host.runs), self.draft
        every = [*judged, *others]
        rare = rare_runs(self.job.captured.module, every, 2 if count >= _MANY_RUNS else 1)
        runs, judged = [*every[:count], *(each.run for each in rare)], judged[:count]
        with step(f"Measuring in {self.host.runtime or 'the simulation'}"):
            results = [self.host.runner(encoded(draft.inputs, run)) for run in runs]
        outputs = tuple(
            quality(
                port.name,
                [run.outputs[index] for run in runs],
                [port.decode(result[index]) for result in results],
                len(judged),
                rare,
            )
            for index, port in enumerate(draft.outputs)
        )
        return Measured(outputs, f"on {len(judged)} {which}")

    @property
    def costs(self) -> np.ndarray:
        """In the order of COSTS. What the target does not measure is 0."""
        return np.array([self.draft.costs.get(name, 0) for name in COSTS], float)
