"""Rounding a weight so that its result changes least, rather than the weight itself.

Weights are [groups, columns, outputs] here, so that each column, which is rounded in one step, lies together.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

_BLOCK = 64
_CLIPPINGS = torch.linspace(1, 0.3, 15).tolist()
_MOST_TRIALS, _TRIAL_WORK = 24, 2e9  # Scales to try in full, as far as so many multiplications allow.


@dataclass(frozen=True)
class Scaling:
    """Which scales a weight may have."""

    limits: tuple[int, int]
    width: int  # So many columns in a row share a scale.
    tied: tuple[int, ...]  # The axes along which scales are the same.
    stored: Callable[[torch.Tensor], torch.Tensor]  # The nearest scales that the file can hold.


@dataclass(frozen=True)
class Metric:
    """The error of a change e to a weight is |factor.T @ e[order]|^2, with `factor` lower triangular."""

    order: torch.Tensor
    factor: torch.Tensor

    @classmethod
    def of(cls, moments: torch.Tensor, damping: float) -> "Metric":
        """From the inputs' second moments. The strongest input comes last, and so is rounded first."""
        power = moments.diagonal(dim1=1, dim2=2)
        order = power.sum(0).argsort()
        moments = moments.index_select(1, order).index_select(2, order)
        power = moments.diagonal(dim1=1, dim2=2)
        typical = power.mean(1, keepdim=True)
        ridge = torch.where(typical > 1e-30, (power + typical) / 2, 1.0)  # A dead group is rounded to nearest.
        power += damping * ridge
        factor, failed = torch.linalg.cholesky_ex(moments)
        if failed.any():
            alone = torch.diag_embed(power.sqrt())
            factor = torch.where(failed[:, None, None] > 0, alone, factor)
        return cls(order, factor)

    def solve(self, right: torch.Tensor) -> torch.Tensor:
        half = torch.linalg.solve_triangular(self.factor, right[:, self.order], upper=False)
        return torch.linalg.solve_triangular(self.factor.mT, half, upper=True)[:, self.order.argsort()]


def round_weight(weight: torch.Tensor, metric: Metric, scaling: Scaling) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight in steps, each about to be rounded to nearest, and its scales: [groups, columns / width, outputs]."""
    groups, columns, outputs = weight.shape
    scales = _first_scales(weight, metric, scaling)
    count = int(min(max(_TRIAL_WORK / (weight.numel() * (columns + 500)), 1), _MOST_TRIALS))
    if count < 3 or scaling.width < columns:
        return _with_feedback(weight, scales, metric, scaling)[0], scales
    # Few columns leave much to luck, so scales near the first are tried in full, side by side.
    spread = min(1.5 / scaling.limits[1], 0.25) + 0.02
    ratios = torch.linspace(1 - spread / 2, 1 + spread, count).tolist()
    trials = torch.cat([scaling.stored(scales * ratio) for ratio in ratios], 2)
    steps, errors = _with_feedback(weight.repeat(1, 1, count), trials, metric, scaling)
    errors = errors.reshape(groups, 1, count, outputs).transpose(2, 3)
    best = _summed(errors, scaling.tied).argmin(3).expand(groups, 1, outputs)[:, :, None]

    def chosen(values: torch.Tensor) -> torch.Tensor:
        return values.unflatten(2, (count, outputs)).take_along_dim(best, 2)[:, :, 0]

    return chosen(steps), chosen(trials)


def _summed(errors: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    return errors.sum(axes, keepdim=True) if axes else errors


def _first_scales(weight: torch.Tensor, metric: Metric, scaling: Scaling) -> torch.Tensor:
    """The clipping with the least error, where each column counts by what the columns after it cannot make up for."""
    low, high = scaling.limits
    parts = weight.unflatten(1, (-1, scaling.width))
    whole = torch.maximum(parts.amin(2) / low, parts.amax(2) / high)
    whole = whole.amax(scaling.tied, keepdim=True).expand_as(whole) if scaling.tied else whole
    best = scaling.stored(whole)
    if high > 32:
        return best
    importance = metric.factor.diagonal(dim1=1, dim2=2)[:, metric.order.argsort()].unflatten(1, (-1, scaling.width))
    least, importance = torch.full_like(best, torch.inf), importance.square()[:, :, None]
    for ratio in _CLIPPINGS:
        scales = scaling.stored(whole * ratio)
        steps = parts / scales[:, :, None]
        # Feedback moves the weights before they are rounded, so only the clipping is known, and the rest is chance.
        beyond = steps.sub_(steps.clamp(low - 0.3, high + 0.3)).square_()
        error = ((importance @ beyond)[:, :, 0] * 2 + importance.sum(3) / 12) * scales.square()
        better = (error := _summed(error, scaling.tied)) < least
        if not better.any():
            break
        best, least = torch.where(better, scales, best), torch.minimum(error, least)
    return best


def _with_feedback(
    weight: torch.Tensor, scales: torch.Tensor, metric: Metric, scaling: Scaling
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each column is moved to make up for the errors of those rounded before it. Also gives each output's error.

    This is GPTQ (Frantar et al., 2022), in the form that needs one factorization and no inverse.
    """
    order, (low, high) = metric.order, scaling.limits
    pivots = metric.factor.diagonal(dim1=1, dim2=2)
    weight, scale_of = weight[:, order], [scales[:, part] for part in range(scales.shape[1])]
    parts, errors, steps = (order // scaling.width).tolist(), torch.empty_like(weight), torch.empty_like(weight)
    total = torch.zeros_like(weight[:, 0])
    for stop in range(len(order), 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        pulls = (metric.factor[:, start:, start:stop] / pivots[:, None, start:stop]).mT
        block, error = weight[:, start:stop], errors[:, start:stop].zero_()
        moved = torch.baddbmm(block, pulls[:, :, stop - start :], errors[:, stop:])
        within = pulls[:, :, : stop - start].contiguous()
        rows = (t.unbind(1) for t in (block, moved[:, :, None], within[:, :, None], error, steps[:, start:stop]))
        for part, (own, wanted, pull, missed, step) in reversed(
            list(zip(parts[start:stop], zip(*rows, strict=True), strict=True))
        ):
            torch.div(torch.baddbmm(wanted, pull, error)[:, 0], scale_of[part], out=step)
            torch.addcmul(own, step.round().clamp_(low, high), scale_of[part], value=-1, out=missed)
        left = (moved - block + within @ error) * pivots[:, start:stop, None]
        total += left.square_().sum(1)
    return steps[:, order.argsort()], total
