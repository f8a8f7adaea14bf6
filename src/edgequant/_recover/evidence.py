"""What recovery keeps of the calibration data, gathered in the same pass as the ranges."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from edgequant._data.draws import Reservoir

from .statistics import Channels

Chunk = tuple[torch.Tensor, ...]  # One tensor an input, each with a leading axis of runs.

# The most runs; what a hundred samples give, past which more gain little; and the bytes of the widest tensor of all
# runs together. Fitting holds several such tensors, in float and as quantized.
MOST_FITTED_BYTES = 400 << 20
_FITTED, _VALIDATION = (512, 78, MOST_FITTED_BYTES), (100, 9, 80 << 20)


@dataclass(frozen=True)
class Pool:
    """A bounded choice of runs: most to fit on, and some to judge each fit by."""

    fitted: Sequence[Chunk]
    validation: Sequence[Chunk]


@dataclass(frozen=True)
class Evidence:
    pool: Pool
    channels: Channels


class Collector:
    """For each chunk of runs: `begin`, then `visit` with each tensor, then `end`."""

    def __init__(self, graph: fx.Graph, seed: int) -> None:
        rng, self._channels = random.Random(seed), Channels(graph)
        self._kept = {True: Reservoir[Chunk](*_FITTED, rng), False: Reservoir[Chunk](*_VALIDATION, rng)}
        # Fitting never holds these for more than one chunk.
        self._results = {node for node in graph.output_node().all_input_nodes if len(node.users) == 1}
        self._fitted: Sequence[bool] = []
        self._widest = 0

    def begin(self, fitted: Sequence[bool]) -> None:
        """Which of the runs may be fitted on. The others are for validation."""
        self._fitted, self._widest = fitted, 0

    def visit(self, node: fx.Node, values: torch.Tensor) -> None:
        self._channels.visit(node, values, self._fitted)
        if node not in self._results:
            self._widest = max(self._widest, values.nbytes // len(values))

    def end(self, inputs: Chunk) -> None:
        size = max(self._widest, sum(tensor[0].nbytes for tensor in inputs))
        for index, is_fitted in enumerate(self._fitted):
            self._kept[is_fitted].offer(tuple(tensor[index].clone() for tensor in inputs), size)

    def evidence(self, chunk_size: int) -> Evidence:
        def chunks(runs: list[Chunk]) -> list[Chunk]:
            pieces = (runs[start : start + chunk_size] for start in range(0, len(runs), chunk_size))
            return [tuple(map(torch.stack, zip(*piece, strict=True))) for piece in pieces]

        return Evidence(Pool(chunks(self._kept[True].items()), chunks(self._kept[False].items())), self._channels)
