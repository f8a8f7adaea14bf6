"""What equalization needs to know of each channel. Its size does not depend on the samples."""

from collections.abc import Sequence

import torch
from torch import fx

from edgequant._ops import read
from edgequant._transform.channels import ceiling, find_spans

_PEAKS, _LEAST_PEAKS = 10, 4
_ROWS = 512  # Of each chunk, for the means.


class Statistics:
    """Of each channel of one tensor: its greatest extents below and above zero, run by run, and some means."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._peaks = torch.empty(0)  # [2, runs, channels], the greatest first.
        self._sums = torch.zeros(2, 1)
        self._runs = self._rows = 0

    def add(self, values: torch.Tensor, fitted: Sequence[bool]) -> None:
        rows = values.movedim(self._axis, -1).reshape(len(values), -1, values.shape[self._axis])
        peaks = torch.stack([-rows.amin(1), rows.amax(1)])[:, fitted].clamp_(min=0).abs_().cpu()
        peaks = torch.cat([self._peaks, peaks], 1) if self._runs else peaks
        self._peaks = peaks.topk(min(_PEAKS, peaks.shape[1]), 1).values
        some = rows[:, :: rows.shape[1] * len(rows) // _ROWS | 1][fitted].flatten(0, 1)
        means = torch.stack([some.square().mean(0), some.sign().abs_().mean(0)]).cpu()
        self._sums = self._sums + means * sum(fitted)
        self._runs, self._rows = self._runs + sum(fitted), self._rows + sum(fitted) * rows.shape[1]

    @property
    def is_enough(self) -> bool:
        return self._runs >= _LEAST_PEAKS

    @property
    def power(self) -> torch.Tensor:
        return self._sums[0] / self._runs

    @property
    def density(self) -> torch.Tensor:
        """The share of its values that are not zero."""
        return self._sums[1] / self._runs

    @property
    def extents(self) -> torch.Tensor:
        """[2, channels]: how far it was seen to go below and above zero."""
        return self._peaks[:, 0]

    def reach(self, levels: int) -> torch.Tensor:
        """[2, channels]: the extents at which more room would cost as much in rounding as it saves in clipping.

        The greatest peaks say how fast the tail falls. A channel with few values has little rounding error to save,
        so it gets the most room, and one that rarely fires is given no limit.
        """
        count, last = self._peaks.shape[1], self._peaks[:, -1]
        excess = self._peaks[:, :-1].mean(1) - last
        odds = 12 * levels**2 * count / (self._rows * self.density).clamp(min=1)
        distance = excess * odds.clamp(min=3 * count).log()
        reach = last * (1 + distance / last / 2).square()  # A little heavier than an exponential tail.
        reach = torch.maximum(reach.nan_to_num(torch.inf, torch.inf), self.extents)
        # The lesser side, where a few stray values may be all there is, does not pass the greater.
        greater = torch.where(self.extents == self.extents.amax(0), reach, 0).amax(0)
        return torch.where(self.extents == 0, torch.where(self.extents.amax(0) == 0, reach, 0), reach.minimum(greater))


class Channels:
    def __init__(self, graph: fx.Graph) -> None:
        self.spans = find_spans(graph)
        # What only goes into a ReLU is known by what comes out.
        self.statistics = {
            node: Statistics(axis) for span in self.spans for node, axis in span.axes.items() if not _rectified(node)
        }

    def visit(self, node: fx.Node, values: torch.Tensor, fitted: Sequence[bool]) -> None:
        if node in self.statistics and any(fitted):
            self.statistics[node].add(values, fitted)


def _rectified(node: fx.Node) -> bool:
    return all((call := read(user)) and ceiling(call) is not None for user in node.users)
