"""Calibrating on streams: each is played whole in float, and some are kept to judge the closed loop by."""

import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import fx

from edgequant._build.manifest import shown_outputs
from edgequant._capture import Captured
from edgequant._data.draws import Reservoir
from edgequant._data.streams import Frames
from edgequant._errors import Error
from edgequant._verify.quality import Run
from edgequant._verify.streams import Recorded, State, Stretch, runs_of

from .roles import FEWEST_SAMPLES, Cast, draw_roles

MOST_STEPS = 1 << 14  # That are played to judge a file.
_ENOUGH_STREAMS = 8  # Of fewer, no whole one can be spared, so roles go to stretches within them.
_STRETCH = 32
_KEPT = 64, 16, 256 << 20  # So many streams, and past the first few, so many bytes.
_LATEST_WINDOW = 256


class Streams:
    """`cast` plays the data once. After that, `stretches` has those of each role."""

    def __init__(self, captured: Captured, rng: random.Random) -> None:
        self._captured, self._rng = captured, rng
        self._kept = Reservoir[list[tuple[Stretch, int]]](*_KEPT, rng)

    def stretches(self, *roles: int) -> list[Stretch]:
        return [each for wanted in roles for stream in self._kept.items() for each, role in stream if role == wanted]

    def cast(self, streams: Iterator[Frames], size: int) -> Cast:
        first = list(itertools.islice(streams, _ENOUGH_STREAMS))
        lengths, number = [len(frames[0]) for frames in first], 0
        if self._captured.state and max(lengths) == 1:
            raise Error(
                "The model has a state, and each item of the data holds one step, which shows nothing of it. "
                "Give whole streams: torch.stack the frames of each recording."
            )
        most = None if len(first) == _ENOUGH_STREAMS else min(max(sum(lengths) // FEWEST_SAMPLES, 1), _STRETCH)
        roles = draw_roles(self._rng, can_spare=sum(lengths) >= FEWEST_SAMPLES)
        for frames in itertools.chain(first, streams):
            arrays, length = [tensor.numpy() for tensor in frames], len(frames[0])
            runs = runs_of(
                self._captured.module, self._captured.state, ([x[t, ...] for x in arrays] for t in range(length))
            )
            parts = [
                (start, min(start + (most or length), length), next(roles))
                for start in range(0, length, most or length)
            ]
            record: list[tuple[np.ndarray, ...]] = []
            for start, stop, role in parts:
                for at in range(start, stop, size):
                    chunk = list(itertools.islice(runs, min(size, stop - at)))
                    record += map(self._noted, chunk[: MOST_STEPS - len(record)])
                    inputs = (np.stack(each) for each in zip(*(run.inputs for run in chunk), strict=True))
                    yield (
                        tuple(map(torch.from_numpy, inputs)),
                        [number + run.number for run in chunk],
                        [role] * len(chunk),
                    )
            self._keep(arrays, record, parts)
            number += length

    def _noted(self, run: Run) -> tuple[np.ndarray, ...]:
        state = self._captured.state
        peaks = np.array([np.abs(run.outputs[pair.output].astype(float)).max() for pair in state])
        return peaks, *(run.outputs[index] for index in shown_outputs(len(run.outputs), state))

    def _keep(self, inputs: list[np.ndarray], record: list[tuple], parts: list[tuple[int, int, int]]) -> None:
        peaks, *outputs = map(np.stack, zip(*record, strict=True))
        stream = Recorded([array[: len(peaks)].copy() for array in inputs], outputs, peaks)
        kept = [(Stretch(stream, a, min(b, len(stream))), role) for a, b, role in parts if a < len(stream)]
        self._kept.offer(kept, sum(array.nbytes for array in (*stream.inputs, *outputs)))


def windows(module: fx.GraphModule, state: State, stretches: Sequence[Stretch], budget: int) -> tuple[list[Run], int]:
    """About `budget` runs, in windows of steps in a row from one stream after another, and the length of those."""
    streams = sorted(dict.fromkeys(stretch.stream for stretch in stretches), key=len, reverse=True)
    steps, rng, runs = min(_STRETCH, len(streams[0]), max(budget, 4)), random.Random(0), list[Run]()
    for stream in itertools.islice(itertools.cycle(s for s in streams if len(s) >= steps), max(budget // steps, 1)):
        stop = rng.randint(steps, max(min(len(stream), _LATEST_WINDOW), steps))
        runs += itertools.islice(runs_of(module, state, stream.steps(stop)), stop - steps, None)
    return runs, steps
