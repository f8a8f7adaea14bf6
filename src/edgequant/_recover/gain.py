"""Giving each output of a rounded weight the strength that it has in the float model.

Least squares and clipping both lower a layer's own error by weakening its result a little. Noise from many layers
averages out, but such losses multiply, and shift every later threshold.
"""

from collections.abc import Sequence

import torch

from .metric import Metric

_ROWS = 512  # At a time, since a language model's head has very many outputs.
_MOST_GAIN = 1.25  # An output that needs more is mostly noise.


def lost_gain(
    wanted_power: torch.Tensor,
    weight: torch.Tensor,
    rounded: torch.Tensor,
    parts: Sequence[tuple[Metric, torch.Tensor]],
    tied: tuple[int, ...],
) -> torch.Tensor:
    """A factor for each scale. `weight` is the refitted one, and `wanted_power` that of the float model's result."""

    def total(values: torch.Tensor) -> torch.Tensor:
        return values.sum((1, *tied), keepdim=True)

    power = torch.zeros_like(wanted_power)
    for start in range(0, parts[0][1].shape[1], _ROWS):
        result = sum(x[:, start : start + _ROWS] @ weight[:, metric.columns] for metric, x in parts)
        power += torch.as_tensor(result).square_().sum(1, keepdim=True)
    in_refitting = (total(wanted_power) / total(power)).sqrt()
    # By the damped metric, since a few rows alone would miss what rounding loses on other inputs.
    pulled = torch.empty_like(weight)
    for metric, _ in parts:
        pulled[:, metric.columns] = metric.factor @ (metric.factor.mT @ weight[:, metric.columns])
    in_rounding = total(pulled * weight) / total(pulled * rounded)
    return (in_refitting * in_rounding).nan_to_num(1.0, 1.0, 1.0).clamp(1 / _MOST_GAIN, _MOST_GAIN)
