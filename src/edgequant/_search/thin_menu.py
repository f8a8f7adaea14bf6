"""Thinning where it saves most for its error. Arithmetic alone: no model is run here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgequant._recover import Thinning

from .usefulness import Family

_LEAST_LEFT = 0.02  # Of a layer's cost.
_FAR_BELOW = 0.7  # Of the limits. A ladder goes on to there, since its costs are only predicted.


class Rung(NamedTuple):
    """The layers that are sparse, by their indices, and for each family the index of its count."""

    sparse: frozenset[int]
    levels: tuple[int, ...]


@dataclass(frozen=True)
class ThinMenu:
    """Costs are [resource, layer], for flash and cycles."""

    layers: Sequence[str]
    families: Sequence[Family]
    shares: np.ndarray  # [side, layer, family]: how much of a layer's outputs, and of its inputs, a family is.
    sparse_errors: Mapping[int, float]
    by_sparsity: np.ndarray  # The share of each cost that sparsity saves.
    by_channels: np.ndarray  # The share that follows the layer's multiplications.

    @property
    def plain(self) -> Rung:
        return Rung(frozenset(), (0,) * len(self.families))

    def thinning(self, rung: Rung) -> Thinning:
        chosen = zip(self.families, rung.levels, strict=True)
        removed = {each.layer: tuple(sorted(each.order[: each.counts[level]])) for each, level in chosen if level}
        return Thinning(frozenset(self.layers[at] for at in rung.sparse), removed)

    def error(self, rung: Rung) -> float:
        of_channels = sum(each.errors[level] for each, level in zip(self.families, rung.levels, strict=True))
        return of_channels + sum(self.sparse_errors[at] for at in sorted(rung.sparse))

    def work_saved(self, rung: Rung) -> np.ndarray:
        """The share of each layer's multiplications that goes with the channels."""
        gone = [each.counts[level] / len(each.ids) for each, level in zip(self.families, rung.levels, strict=True)]
        return 1 - (1 - self.shares @ np.array(gone)).prod(0)

    def savings(self, costs: np.ndarray, rung: Rung) -> np.ndarray:
        left, sparse = np.maximum(1 - self.by_channels * self.work_saved(rung), _LEAST_LEFT), list(rung.sparse)
        left[:, sparse] *= 1 - self.by_sparsity[:, sparse]
        return (costs * (1 - left)).sum(1)

    def ladder(self, costs: np.ndarray, totals: np.ndarray, limits: np.ndarray) -> tuple[list[Rung], np.ndarray]:
        """Each rung makes the best move for the resource that is furthest over. With each one's cost over the limit."""
        rungs, loads = [self.plain], [totals / limits]
        while loads[-1].max() > _FAR_BELOW:
            moves, resource, error = list(self._moves(rungs[-1])), loads[-1].argmax(), self.error(rungs[-1])
            after = [(totals - self.savings(costs, move)) / limits for move in moves]
            gains = (loads[-1][resource] - each[resource] for each in after)
            worth = [gain / (self.error(move) - error + 1e-15) for gain, move in zip(gains, moves, strict=True)]
            if max(worth, default=0) <= 0:
                break
            rungs.append(moves[best := int(np.argmax(worth))])
            loads.append(after[best])
        return rungs, np.max(loads, 1)

    def _moves(self, now: Rung) -> Iterator[Rung]:
        yield from (now._replace(sparse=now.sparse | {at}) for at in self.sparse_errors if at not in now.sparse)
        for at, (family, level) in enumerate(zip(self.families, now.levels, strict=True)):
            if level + 1 < len(family.counts):
                yield now._replace(levels=(*now.levels[:at], level + 1, *now.levels[at + 1 :]))
