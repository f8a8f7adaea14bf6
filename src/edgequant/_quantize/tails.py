"""Room for the values that calibration did not see.

One sample in n goes beyond the range that n others showed. In a tensor of many values that is lost in the rounding
error, but in one of few, or at 16 bits, it is most of the error. So such a range is widened.
"""

import math
from dataclasses import dataclass

import torch

from .plan import Interval

MOST_VALUES = 1 << 14  # Larger tensors gain nothing, and would slow calibration.
_EXTREMES = 9


@dataclass(frozen=True)
class Tail:
    """`extremes` is [2, n]: how far the most extreme runs went below zero and above it, the farthest first."""

    extremes: torch.Tensor
    runs: int
    bounds: Interval

    @classmethod
    def of(cls, values: torch.Tensor, bounds: Interval, before: "Tail | None") -> "Tail":
        """Of stacked runs and those before. Beyond the bounds, values make no difference."""
        lows, highs = values.reshape(len(values), -1).clamp(*bounds).aminmax(dim=1)
        extremes = torch.stack([-lows, highs]).cpu()
        extremes = torch.cat([before.extremes, extremes], 1) if before else extremes
        farthest = extremes.topk(min(_EXTREMES, extremes.shape[1])).values
        return cls(farthest, len(values) + (before.runs if before else 0), bounds)

    def reach(self, levels: int, values: int) -> Interval:
        """Where more room would cost `values` as much in rounding as it saves in clipping, if the tail is exponential.

        A side at most doubles. An end that two runs reach exactly is a limit, as silence is to a logarithm, and stays.
        """
        ends = self.extremes[:, 0].clamp(min=0).tolist()
        outer = self.extremes[:, : self.runs // 2 + 1]
        is_limit = outer[:, 1:].isclose(outer[:, :1], atol=0).any(1)
        falls = (outer[:, :-1] - outer[:, -1:]).mean(1).nan_to_num(0).masked_fill(is_limit, 0).tolist()

        def widened(end: float, fall: float) -> float:
            odds = 12 * levels**2 * fall / ((self.runs + 1) * values * (sum(ends) or 1))
            return end + min(fall * math.log(max(odds, 1)), end)

        below, above = map(widened, ends, falls)
        return max(-below, self.bounds[0]), min(above, self.bounds[1])
