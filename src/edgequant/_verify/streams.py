"""Whole streams through a graph or a file, each with its own state fed back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx

from edgequant._build.calls import Arrays, Runner
from edgequant._build.manifest import PortSpec, StatePair, shown_outputs
from edgequant._build.stream import Loop

from .quality import Run, decibels

State = Mapping[StatePair, torch.Tensor]  # What each starts from.
Player = Callable[[Iterable[Arrays]], Iterator[Arrays]]  # From one stream's steps to the outputs that they show.
_PARTS = 4


@dataclass(frozen=True, eq=False)
class Recorded:
    """A stream with what the float model shows for it, each array with time first. `peaks` is [steps, states]."""

    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]
    peaks: np.ndarray

    def __len__(self) -> int:
        return len(self.peaks)

    def steps(self, count: int) -> Iterator[Arrays]:
        return ([array[step, ...] for array in self.inputs] for step in range(min(count, len(self))))


@dataclass(frozen=True)
class Stretch:
    """Some of a stream's steps. To judge them, it is played from its start."""

    stream: Recorded
    start: int
    stop: int


@torch.no_grad()
def runs_of(module: fx.GraphModule, state: State, steps: Iterable[Arrays]) -> Iterator[Run]:
    """Each step as a call of the graph, state and all."""
    loop = Loop[torch.Tensor](lambda inputs: module(*inputs), state)
    for number, frames in enumerate(steps):
        outputs = loop([torch.tensor(frame) for frame in frames])
        yield Run(tuple(x.numpy() for x in loop.inputs), tuple(y.numpy() for y in outputs), number)


def graph_player(module: fx.GraphModule, state: State) -> Player:
    def play(steps: Iterable[Arrays]) -> Iterator[Arrays]:
        for run in runs_of(module, state, steps):
            yield [run.outputs[index] for index in shown_outputs(len(run.outputs), state)]

    return play


def file_player(runner: Runner, inputs: Sequence[PortSpec], outputs: Sequence[PortSpec], state: State) -> Player:
    initial = {pair: inputs[pair.input].encode(value.numpy()) for pair, value in state.items()}
    ports = [port for index, port in enumerate(inputs) if all(index != pair.input for pair in state)]

    def play(steps: Iterable[Arrays]) -> Iterator[Arrays]:
        loop = Loop(runner, initial)
        for frames in steps:
            stored = loop([port.encode(frame) for port, frame in zip(ports, frames, strict=True)])
            yield [outputs[index].decode(stored[index]) for index in shown_outputs(len(outputs), state)]

    return play


def played(player: Player, stretches: Sequence[Stretch], steps: int) -> dict[Recorded, list[np.ndarray]]:
    """The outputs for the stretches' streams, in their order and as far as so many steps go, with time first."""
    ends: dict[Recorded, int] = {}
    for stretch in stretches:
        ends[stretch.stream] = max(stretch.stop, ends.get(stretch.stream, 0))
    results = {}
    for stream, end in ends.items():
        if steps > 0:
            results[stream] = [np.stack(each) for each in zip(*player(stream.steps(min(end, steps))), strict=True)]
        steps -= end
    return results


def noise_share(results: Mapping[Recorded, Sequence[np.ndarray]]) -> float:
    """The noise of each output as a share of its signal, summed."""
    count = len(next(iter(results.values())))
    powers = (np.concatenate(_powers(results, index)).sum(0) for index in range(count))
    return float(np.nan_to_num(sum(noise / (signal or 1) for signal, noise in powers), nan=np.inf))


def sqnr_over_time(results: Mapping[Recorded, Sequence[np.ndarray]], index: int) -> tuple[float, ...]:
    """The noise in each quarter of the streams, against the signal of the whole, so that a pause changes nothing."""
    streams = [powers for powers in _powers(results, index) if len(powers) >= _PARTS]
    if not streams:
        return ()
    signal = np.concatenate(streams)[:, 0].mean()
    return tuple(float(decibels(signal, part[:, 1].mean())) for part in quarters(streams))


def quarters(streams: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The first quarters of all together, then the second, and so on."""
    return [np.concatenate(parts) for parts in zip(*(np.array_split(each, _PARTS) for each in streams), strict=True)]


def _powers(results: Mapping[Recorded, Sequence[np.ndarray]], index: int) -> list[np.ndarray]:
    """For each stream, [steps, 2]: the power of one output's signal and of its noise."""
    found = []
    for stream, outputs in results.items():
        got = outputs[index].reshape(len(outputs[index]), -1)
        exact = stream.outputs[index][: len(got)].reshape(got.shape).astype(np.float64)
        found.append(np.stack([np.square(exact).sum(1), np.square(exact - got).sum(1)], 1))
    return found
