"""Rounding a weight so that its result changes least, rather than the weight itself.

Weights are [groups, columns, outputs] here, so that each column, which is rounded in one step, lies together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .metric import Metric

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


def round_weight(
    weight: torch.Tensor, metrics: Sequence[Metric], scaling: Scaling, mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight in steps, each about to be rounded to nearest, and its scales: [groups, columns / width, outputs]."""
    groups, columns, outputs = weight.shape
    scales = _first_scales(weight, metrics, scaling)
    count = int(min(max(_TRIAL_WORK / (weight.numel() * (columns + 500)), 1), _MOST_TRIALS))
    if count < 3 or scaling.width < columns:
        return _all_parts(weight, scales, metrics, scaling, mask)[0], scales
    # Few columns leave much to luck, so scales near the first are tried in full, side by side.
    spread = min(1.5 / scaling.limits[1], 0.25) + 0.02
    ratios = torch.linspace(1 - spread / 2, 1 + spread, count).tolist()
    trials = torch.cat([scaling.stored(scales * ratio) for ratio in ratios], 2)
    steps, errors = _all_parts(
        weight.repeat(1, 1, count), trials, metrics, scaling, None if mask is None else mask.repeat(1, 1, count)
    )
    errors = errors.reshape(groups, 1, count, outputs).transpose(2, 3)
    best = _summed(errors, scaling.tied).argmin(3).expand(groups, 1, outputs)[:, :, None]

    def chosen(values: torch.Tensor) -> torch.Tensor:
        return values.unflatten(2, (count, outputs)).take_along_dim(best, 2)[:, :, 0]

    return chosen(steps), chosen(trials)


def _summed(errors: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    return errors.sum(axes, keepdim=True) if axes else errors


def _first_scales(weight: torch.Tensor, metrics: Sequence[Metric], scaling: Scaling) -> torch.Tensor:
    """The clipping with the least error, where each column counts by what the columns after it cannot make up for."""
    low, high = scaling.limits
    parts = weight.unflatten(1, (-1, scaling.width))
    whole = torch.maximum(parts.amin(2) / low, parts.amax(2) / high)
    whole = whole.amax(scaling.tied, keepdim=True).expand_as(whole) if scaling.tied else whole
    best = scaling.stored(whole)
    if high > 32:
        return best
    importance = torch.empty_like(weight[:, :, 0])
    for metric in metrics:
        importance[:, metric.columns] = metric.factor.diagonal(dim1=1, dim2=2)
    importance = importance.unflatten(1, (-1, scaling.width))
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


def _all_parts(
    weight: torch.Tensor, scales: torch.Tensor, metrics: Sequence[Metric], scaling: Scaling, mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    steps, total = torch.empty_like(weight), torch.zeros_like(weight[:, 0])
    for metric in metrics:
        steps[:, metric.columns], errors = _with_feedback(weight, scales, metric, scaling, mask)
        total += errors
    return steps, total


def _with_feedback(
    weight: torch.Tensor, scales: torch.Tensor, metric: Metric, scaling: Scaling, mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each column is moved to make up for the errors of those rounded before it. Also gives each output's error.

    This is GPTQ (Frantar et al., 2022), in the form that needs one factorization and no inverse.
    """
    order, (low, high) = metric.columns, scaling.limits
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
        for at, (own, wanted, pull, missed, step) in reversed(list(enumerate(zip(*rows, strict=True), start))):
            torch.div(torch.baddbmm(wanted, pull, error)[:, 0], scale_of[part := parts[at]], out=step)
            if mask is not None:
                step.mul_(mask[:, order[at]])
            torch.addcmul(own, step.round().clamp_(low, high), scale_of[part], value=-1, out=missed)
        left = (moved - block + within @ error) * pivots[:, start:stop, None]
        total += left.square_().sum(1)
    return steps, total
