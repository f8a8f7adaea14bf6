"""A bounded, seeded choice of calibration runs: most to fit on, and some held out to judge the fit."""

import heapq
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

Chunk = tuple[torch.Tensor, ...]  # One tensor an input, each with a leading axis of runs.

_ONE_HELD_OUT_IN = 6
_FITTED_RUNS, _HELD_OUT_RUNS = 512, 100
# For the widest tensor of all runs together. Fitting holds several such tensors, in float and as quantized.
_FITTED_BYTES, _HELD_OUT_BYTES = 400 << 20, 80 << 20
_LEAST_RUNS = 2
# What a hundred samples give. More gain little, and are kept only while they take half of those bytes.
_ENOUGH_FITTED, _ENOUGH_HELD_OUT = 84, 17


@dataclass(frozen=True)
class Pool:
    fitted: Sequence[Chunk]
    held_out: Sequence[Chunk]


class _Reservoir:
    """Every run offered has the same chance to stay, wherever it comes in the data."""

    def __init__(self, runs: int, enough: int, size: int, rng: random.Random) -> None:
        self._most_runs, self._enough, self._most_bytes, self._rng = runs, enough, size, rng
        self._heap: list[tuple[float, int, int, Chunk]] = []
        self._offered = self._bytes = 0

    def offer(self, run: Chunk, size: int) -> None:
        heapq.heappush(self._heap, (self._rng.random(), self._offered, size, tuple(t.clone() for t in run)))
        self._offered, self._bytes = self._offered + 1, self._bytes + size
        while len(self._heap) > self._room():
            self._bytes -= heapq.heappop(self._heap)[2]

    def _room(self) -> int:
        if self._bytes > self._most_bytes:
            return _LEAST_RUNS
        return self._enough if self._bytes > self._most_bytes / 2 else self._most_runs

    def chunks(self, size: int) -> list[Chunk]:
        runs = [entry[-1] for entry in sorted(self._heap)]
        pieces = (runs[start : start + size] for start in range(0, len(runs), size))
        return [tuple(map(torch.stack, zip(*piece, strict=True))) for piece in pieces]


class Sampler:
    """Decides on each run as it arrives, since the data is read once and its length is not known."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._fitted = _Reservoir(_FITTED_RUNS, _ENOUGH_FITTED, _FITTED_BYTES, self._rng)
        self._held_out = _Reservoir(_HELD_OUT_RUNS, _ENOUGH_HELD_OUT, _HELD_OUT_BYTES, self._rng)
        self._seen, self._next_held_out = 0, 1  # The second run, so that two are enough.

    def split(self, runs: int) -> list[bool]:
        """For each of the next runs, whether it may be fitted on."""
        fitted = []
        for index in range(self._seen, self._seen + runs):
            fitted.append(index != self._next_held_out)
            if not fitted[-1]:  # Anywhere in the next stretch: data that takes its classes in turn has a period.
                stretch = index // _ONE_HELD_OUT_IN + 1
                self._next_held_out = stretch * _ONE_HELD_OUT_IN + self._rng.randrange(_ONE_HELD_OUT_IN)
        self._seen += runs
        return fitted

    def offer(self, inputs: Chunk, fitted: Sequence[bool], bytes_a_run: int) -> None:
        for index, is_fitted in enumerate(fitted):
            (self._fitted if is_fitted else self._held_out).offer(tuple(t[index] for t in inputs), bytes_a_run)

    def pool(self, chunk_size: int) -> Pool:
        return Pool(self._fitted.chunks(chunk_size), self._held_out.chunks(chunk_size))
