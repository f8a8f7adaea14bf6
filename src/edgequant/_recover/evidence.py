"""What recovery keeps of the calibration data, gathered in the same pass as the ranges."""

from dataclasses import dataclass

import torch
from torch import fx

from .pool import Chunk, Pool, Sampler
from .statistics import Channels


@dataclass(frozen=True)
class Evidence:
    pool: Pool
    channels: Channels


class Collector:
    """For each chunk of runs: `begin`, then `visit` with each tensor, then `end`."""

    def __init__(self, graph: fx.Graph, seed: int) -> None:
        self._sampler, self._channels = Sampler(seed), Channels(graph)
        # Fitting never holds these for more than one chunk.
        self._results = {node for node in graph.output_node().all_input_nodes if len(node.users) == 1}
        self._fitted: list[bool] = []
        self._widest = 0

    def begin(self, runs: int) -> list[bool]:
        """Which of the runs may be fitted on. The others are held out."""
        self._fitted, self._widest = self._sampler.split(runs), 0
        return self._fitted

    def visit(self, node: fx.Node, values: torch.Tensor) -> None:
        self._channels.visit(node, values, self._fitted)
        if node not in self._results:
            self._widest = max(self._widest, values.nbytes // len(values))

    def end(self, inputs: Chunk) -> None:
        self._sampler.offer(inputs, self._fitted, max(self._widest, sum(tensor[0].nbytes for tensor in inputs)))

    def evidence(self, chunk_size: int) -> Evidence:
        return Evidence(self._sampler.pool(chunk_size), self._channels)
