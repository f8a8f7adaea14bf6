"""One quantized graph on its way through a target's back ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from edgequant._backends.job import Draft, Job
from edgequant._backends.protocol import Host
from edgequant._backends.table import backend
from edgequant._progress import step
from edgequant._report import OutputQuality
from edgequant._verify.quality import Run, measure

from .budget import COSTS


@dataclass
class Candidate:
    """`quality` is what the last `host` that a back end offered gives, against the runs' own outputs."""

    job: Job
    draft: Draft = field(default_factory=Draft)
    host: Host | None = None
    quality: tuple[OutputQuality, ...] = ()

    def write(self, formats: Sequence[str] | None = None) -> None:
        """Emit and verify those of the formats that it lacks, by default all of the target's. Then measure."""
        measured = self.host
        for name in (formats or self.job.target.formats)[len(self.draft.formats) :]:
            writer = backend(name)
            self.host = writer.verify(self.job, self.draft, writer.emit(self.job, self.draft)) or self.host
            self.draft.formats.append(name)
        if self.host and self.host is not measured:
            with step(f"Measuring in {self.host.runtime or 'the simulation'}"):
                self.quality = self.measure(self.host.runs)

    def measure(self, runs: Sequence[Run]) -> tuple[OutputQuality, ...]:
        assert self.host
        return measure(self.host.runner, self.draft.inputs, self.draft.outputs, runs)

    @property
    def costs(self) -> np.ndarray:
        """In the order of COSTS. What the target does not measure is 0."""
        return np.array([self.draft.costs.get(name, 0) for name in COSTS], float)
