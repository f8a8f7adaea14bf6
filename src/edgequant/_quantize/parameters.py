"""The numbers that fill in a Plan: each group's scale, and each weight's integers."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import fx

from edgequant._capture import constant_value
from edgequant._errors import Error
from edgequant._numerics import QParams
from edgequant._numerics.qparams import SMALLEST_SCALE
from edgequant._targets import Precision

from .plan import Group, Interval, Layer, Plan, Step

_LARGEST_BIAS = 2.0**30  # Half of int32, which leaves room for the sum that it is added to.
# Kernels hold the ratio of their input and output scales in fixed point. These bounds suit every runtime.
_SMALLEST_RATIO, _LARGEST_RATIO = 2.0**-24, 2.0**7
_FAINTEST = 2.0**-9  # An addend's scale over its sum's. XNNPACK leaves a sum to slower kernels at half of this.


@dataclass(frozen=True)
class QuantizedWeight:
    """`values` are int8, arranged as the float weight is. `scales` runs along its channel axis, or is one number.

    If the precision has a `group_size`, `scales` is [channels, groups], whichever axis the weight has its channels on.
    """

    values: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor | None  # Still float: its scale follows from the input's.

    def real(self, axis: int) -> torch.Tensor:
        return self.values * spread(self.scales, axis, self.values.shape)


@dataclass(frozen=True)
class Parameters:
    activations: Mapping[Group, QParams]
    weights: Mapping[fx.Node, QuantizedWeight]


def round_to_nearest(plan: Plan, range_of: Callable[[Group], Interval]) -> Parameters:
    activations = activation_parameters(plan, range_of)
    return Parameters(activations, {step.node: nearest_weight(step, plan, activations) for step in plan.weighted()})


def activation_parameters(plan: Plan, range_of: Callable[[Group], Interval]) -> dict[Group, QParams]:
    """Parameters that cover each group's range. None is so much finer than its inputs that a kernel would refuse it."""
    chosen = {group: group.fixed or group.grid.covering(*range_of(group)) for group in plan.groups}
    chosen |= {group: _on_whole_numbers(chosen[group], group) for group in plan.whole_groups if not group.fixed}
    for step in plan:
        group = plan.result_of(step)
        if group and not group.fixed and (least := finest_step(step, plan, chosen)) > chosen[group].scale:
            chosen[group] = group.grid.covering(
                *(end * least / chosen[group].scale for end in chosen[group].real_range)
            )
    for group, least in faint_addends(plan, chosen).items():
        chosen[group] = replace(chosen[group], scale=least)
    return chosen


def faint_addends(plan: Plan, chosen: Mapping[Group, QParams]) -> dict[Group, float]:
    """The 8-bit groups that only a sum reads, and whose steps are too fine to show in it. Each with its least scale."""
    readers = defaultdict(list)
    for (_, reader), group in plan.edges.items():
        readers[group].append(plan.steps.get(reader))
    found = {}
    for group, (step, *others) in readers.items():
        if step and step.op.signs and not (others or group.fixed) and (result := plan.result_of(step)):
            least = chosen[result].scale * _FAINTEST
            if chosen[group].scale <= least and group.grid.dtype == result.grid.dtype == "int8":
                found[group] = least
    return found


def _on_whole_numbers(q: QParams, group: Group) -> QParams:
    """With the next power of two as its scale."""
    factor = 2 ** math.ceil(math.log2(q.scale)) / q.scale
    return replace(group.grid.covering(*(end * factor for end in q.real_range)), scale=q.scale * factor)


def finest_step(step: Step, plan: Plan, chosen: Mapping[Group, QParams]) -> float:
    operands = step.call.inputs if step.call else ()
    scales = [chosen[plan.edges[x, step.node]].scale for x in operands if (x, step.node) in plan.edges]
    if scales and isinstance(step, Layer):
        weight_scale = float(constant_value(step.call.weight).abs().max()) / step.precision.weight_limits[1]
        return scales[0] * weight_scale / _LARGEST_RATIO
    return step.op.rescales(scales) / _LARGEST_RATIO if scales and step.op.rescales else 0.0


def nearest_weight(step: Layer, plan: Plan, activations: Mapping[Group, QParams]) -> QuantizedWeight:
    weight, bias, axis = constant_value(step.call.weight), step.bias, step.call.roles.channel_axis
    low, high = step.precision.weight_limits
    peaks = weight.abs().amax([other for other in range(weight.ndim) if other != axis])
    if not (peaks.isfinite().all() and (bias is None or bias.isfinite().all())):
        raise Error(f"The weights of {step.module or 'the model'} hold NaN or infinity. Check the checkpoint.")
    if step.precision.group_size:
        scales = group_scales(weight.movedim(axis, 0), step.precision)
    else:
        scales = torch.maximum(peaks / min(-low, high), least_weight_scales(step, plan, activations, bias))
        scales = scales if step.per_channel else scales.max()
    values = (weight / spread(scales, axis, weight.shape)).round_().clamp_(low, high).to(torch.int8)
    return QuantizedWeight(values, scales, bias)


def group_scales(rows: torch.Tensor, precision: Precision) -> torch.Tensor:
    """For [channels, width] weights, the finest scales that keep each within half a step of an integer in range."""
    least, most = rows.unflatten(1, (-1, precision.group_size)).aminmax(dim=2)
    low, high = precision.weight_limits
    return stored_group_scales(torch.maximum(least / (low - 0.5), most / (high + 0.5)))


def stored_group_scales(scales: torch.Tensor) -> torch.Tensor:
    """As the file holds them: positive, and in bfloat16. Weights must be rounded with these, not before."""
    return scales.clamp(min=SMALLEST_SCALE).bfloat16().float()


def least_weight_scales(
    step: Layer, plan: Plan, activations: Mapping[Group, QParams], bias: torch.Tensor | None
) -> torch.Tensor:
    """For each channel, the scale below which its bias would overflow or its multiplier vanish."""
    channels = step.call.weight.meta["val"].shape[step.call.roles.channel_axis]
    source, result = plan.edges.get((step.call.inputs[0], step.node)), plan.result_of(step)
    if source is None or result is None:
        return torch.full((channels,), SMALLEST_SCALE)
    scale = activations[source].scale
    least = torch.full((channels,), max(_SMALLEST_RATIO * activations[result].scale / scale, SMALLEST_SCALE))
    if bias is None:
        return least
    # The groups of a transposed convolution share their scales.
    return torch.maximum(least, bias.abs().cpu().reshape(-1, channels).amax(0) / (scale * _LARGEST_BIAS))


def spread(scales: torch.Tensor, axis: int, shape: torch.Size) -> torch.Tensor:
    """The scales of any QuantizedWeight, shaped to broadcast over its values."""
    if scales.ndim < 2:
        return scales.reshape([-1 if other == axis else 1 for other in range(len(shape))])
    return scales.repeat_interleave(shape[1 - axis] // scales.shape[1], 1).movedim(0, axis)
