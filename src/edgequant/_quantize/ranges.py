"""The range policy: which part of a tensor's values its integers must cover.

`eq.compile` and the PT2E observers both ask it, so the same data gives the same ranges by either route.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from edgequant._capture.marks import SCORES
from edgequant._errors import Error
from edgequant._ops import shape_of, source_line

from .fills import Fill, without_fills
from .plan import Interval, Plan, Step

_EVERYTHING = (-math.inf, math.inf)


def flattened(tensor: torch.Tensor) -> torch.Tensor:
    """All values in their order in memory, which spares a copy."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).reshape(-1)


def place_of(step: Step) -> str:
    return f"{step.operator} in {step.module or 'forward'} ({source_line(step.node)})"


def _softmax_of(step: Step | None) -> tuple[int, int] | None:
    if not (step and step.precision and step.call and (step.op.weighs or SCORES in step.node.meta)):
        return None
    axis = step.call.attrs["axis"] if step.op.weighs else step.node.meta[SCORES]
    return axis - len(shape_of(step.node)), step.precision.activation_bits


@dataclass(frozen=True)
class RangeRule:
    """What the readers of one tensor tell apart. It holds no node, so that a prepared module can be copied."""

    place: str
    role: str = "result"  # What the tensor is to `place`.
    bounds: Interval = _EVERYTHING
    fill: Fill | None = None
    softmax: tuple[int, int] | None = None  # If only a softmax reads it: its axis, from the end, and its bits.
    levels: int | None = None  # If its operator writes a fill: how many steps there are for that and the rest.

    @classmethod
    def of(cls, node: fx.Node, plan: Plan, fills: Mapping[fx.Node, Fill]) -> "RangeRule":
        step, group = plan.steps.get(node), plan.results.get(node)
        reader = plan.steps.get(next(iter(node.users), node))
        asked = {_softmax_of(plan.steps.get(user)) for user in node.users}
        softmax = asked.pop() if len(asked) == 1 else None
        levels = group.grid.qmax - group.grid.qmin if group and step and (step.op.masks or step.op.pads) else None
        role = "result" if step else "input" if node.op == "placeholder" else "constant"
        place = place_of(near) if (near := step or reader) else node.name
        return cls(place, role, plan.useful.get(node, _EVERYTHING), fills.get(node), softmax, levels)

    def __call__(self, values: torch.Tensor, samples: Sequence[int] = ()) -> Interval:
        """The useful range of values. With `samples`, they are stacked runs of those numbers."""
        low, high = map(float, torch.aminmax(flattened(values)))
        if not math.isnan(low):
            floor = max(self.bounds[0], self._softmax_floor(values))
            low, high = (min(max(value, floor), self.bounds[1]) for value in self._unfilled(values, low, high))
        if not (math.isfinite(low) and math.isfinite(high)):
            raise self._not_finite(values, samples)
        self._require_room(values, low, high)
        return low, high

    def _softmax_floor(self, values: torch.Tensor) -> float:
        """Scores so far below every row's best that, all together, they weigh less than one step of the result."""
        if self.softmax is None:
            return -math.inf
        axis, bits = self.softmax
        return float(values.amax(axis).min()) - math.log(values.size(axis) * 2**bits)

    def _unfilled(self, values: torch.Tensor, low: float, high: float) -> Interval:
        if self.fill is None or (rest := without_fills(values, self.fill.side, low, high)) is None:
            return low, high
        (least, most), (side, depth) = map(float, rest.aminmax()), self.fill
        return (max(least - depth, low), most) if side < 0 else (least, min(most + depth, high))

    def _require_room(self, values: torch.Tensor, low: float, high: float) -> None:
        """A fill that must be kept, as in a model's output, can leave every other value at zero."""
        fill = max(low, high, key=abs)
        if self.levels is None or (rest := without_fills(values, 1 if fill > 0 else -1, low, high)) is None:
            return
        if 0 < rest.abs().max() * 2 * self.levels < abs(fill):
            raise Error(
                f"{self.place} fills with {fill:.3g}, beside which all its other values would round to zero. "
                "Use a fill near those values, or apply the mask outside the model."
            )

    def _not_finite(self, values: torch.Tensor, samples: Sequence[int]) -> Error:
        subject = f"The {self.role} of {self.place} holds"
        if samples:
            sample = samples[int((~values.reshape(len(values), -1).isfinite().all(1)).nonzero()[0])]
            subject = f"On calibration sample {sample}, {self.place} gives"
        return Error(
            f"{subject} {'NaN' if values.isnan().any() else 'infinity'}, which no integer can stand for. "
            "Check the data and the model's weights, or guard the operator, as with a small epsilon."
        )
