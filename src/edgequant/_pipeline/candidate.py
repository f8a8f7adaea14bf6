"""One quantized graph on its way through a target's back ends."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from edgequant._backends.job import Draft, Job
from edgequant._backends.protocol import Host
from edgequant._backends.table import backend
from edgequant._build.decoding import read_each
from edgequant._build.manifest import shown_outputs
from edgequant._capture import run_stacked
from edgequant._progress import step
from edgequant._report import OutputQuality
from edgequant._verify.figures import quality
from edgequant._verify.quality import Run, encoded
from edgequant._verify.rare_runs import rare_runs
from edgequant._verify.streams import Stretch, file_player, played, sqnr_over_time
from edgequant._verify.text import TextScore

from .budget import COSTS
from .streams import MOST_STEPS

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
        count, draft = min(self.host.calls, len(self.job.runs)), self.draft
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

    def measure_streams(self, judged: Sequence[Stretch], which: str, others: Sequence[Stretch] = ()) -> Measured:
        """Likewise, with the file's own state fed back from the start of each stream."""
        if self.host is None:
            return Measured((), "")
        draft, state = self.draft, self.job.captured.state
        player = file_player(self.host.runner, draft.inputs, draft.outputs, state)
        steps = min(max(self.host.calls, judged[0].start + _MANY_RUNS), MOST_STEPS)
        with step(f"Playing streams in {self.host.runtime or 'the simulation'}"):
            results = played(player, [*judged, *others], steps)
        reached = [
            [(each.stream, at) for at in range(each.start, min(each.stop, len(results.get(each.stream, [()])[0])))]
            for each in (*judged, *others)
        ]
        starts = sorted(set(itertools.accumulate(map(len, reached), initial=0)))
        places, count = list(itertools.chain(*reached)), sum(map(len, reached[: len(judged)]))
        outputs = []
        for index, shown in enumerate(shown_outputs(len(draft.outputs), state)):
            exact = [stream.outputs[index][at, ...] for stream, at in places]
            got = [results[stream][index][at, ...] for stream, at in places]
            figures = quality(draft.outputs[shown].name, exact, got, count, starts=starts)
            outputs.append(replace(figures, over_time_db=sqnr_over_time(results, index)))
        longest = max(len(each[0]) for each in results.values())
        loop = f"as steps of streams up to {longest:,} long, with the file's own state fed back"
        return Measured(tuple(outputs), f"on {count:,} {which}, {loop}")

    def measure_text(self, judged: Sequence[Run], which: str) -> Measured:
        """Likewise for a decoder, through its cache."""
        host, module = self.host, self.job.captured.module
        assert host

        def both(run: Run) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            [exact] = run_stacked(module, [torch.from_numpy(array)[None] for array in run.inputs])
            return run.inputs[0], exact[0].numpy(), read_each(host.runner, run.inputs[0][0])[None]

        with step(f"Reading text in {host.runtime}"):
            score = TextScore(map(both, judged := judged[:_MANY_RUNS]))
        on = f"on {score.hits.shape[1]:,} tokens of {len(judged)} {which}, through the cache"
        return Measured((score.quality(self.draft.outputs[0].name),), on)

    @property
    def costs(self) -> np.ndarray:
        """In the order of COSTS. What the target does not measure is 0."""
        return np.array([self.draft.costs.get(name, 0) for name in COSTS], float)
