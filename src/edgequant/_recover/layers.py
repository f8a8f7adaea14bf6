"""Fitting one weight: its values, its scales and its bias, from what it is given and what it should give."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from edgequant._capture import constant_value
from edgequant._numerics import QParams
from edgequant._ops import Weighted, shape_of
from edgequant._quantize.parameters import QuantizedWeight, least_weight_scales, stored_group_scales
from edgequant._quantize.plan import Group, Layer, Plan
from edgequant._transform.matrices import from_matrix, patches, positions, to_matrix

from .gain import lost_gain
from .metric import Metric, metrics
from .rounding import Scaling, round_weight
from .sparsity import sparse
from .thinning import Cut

_LEAST_ROWS, _MOST_ROWS = 2048, 16384


class _Work(NamedTuple):
    values: int  # In all the rows together.
    widest: int  # So many columns are fitted together.


def _work_for(step: Layer, cut: Cut | None) -> _Work:
    """Finely rounded weights have less to gain from it."""
    return _Work(48 << 20, 4608) if cut or step.precision.weight_bits < 7 else _Work(12 << 20, 1152)


@dataclass(frozen=True)
class Rows:
    """Examples for a weight: `x` is [groups, rows, columns], and `y` is [groups, rows, outputs]."""

    x: torch.Tensor
    y: torch.Tensor

    @classmethod
    def joined(cls, call: Weighted, parts: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> "Rows":
        x = torch.cat([x.unflatten(2, (call.groups, -1)).permute(2, 0, 1, 3) for x, _ in parts], 1).flatten(2)
        y = torch.cat([y.unflatten(1, (call.groups, -1)).transpose(0, 1) for _, y in parts], 1)
        return cls(x.contiguous(), y.contiguous())


@dataclass(frozen=True)
class Fitted:
    weight: QuantizedWeight
    mask: torch.Tensor | None  # Outside it, the weight is zero and must stay so.


def rows_wanted(step: Layer, cut: Cut | None = None) -> int:
    call = step.call
    groups, outputs, taps, channels = to_matrix(call, torch.empty(shape_of(call.weight), device="meta")).shape
    affordable = _work_for(step, cut).values // (groups * (taps * channels + outputs))
    return min(max(affordable, _LEAST_ROWS if groups < outputs else _LEAST_ROWS // 2), _MOST_ROWS)


def draw_rows(
    call: Weighted, x: torch.Tensor, y: torch.Tensor, count: int, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Up to `count` patches of a stacked input, and the stacked result at the same places."""
    x, y = positions(call, x), positions(call, y)
    total = y.numel() // y.shape[-1]
    rows = torch.arange(min(count, total))
    if count < total:  # One from each of equal stretches.
        rows = ((rows + torch.rand(count, generator=generator).double()) * (total / count)).long().clamp(max=total - 1)
    rows = rows.to(x.device)
    return patches(call, x, y.shape, rows), y.reshape(total, -1).index_select(0, rows)


def fit_layer(
    steps: Sequence[Layer],
    plan: Plan,
    activations: Mapping[Group, QParams],
    rows: Rows,
    validation: Rows,
    cut: Cut | None = None,
) -> Fitted | None:
    """For the calls that share a weight; several keep their own biases. `rows` is used up.

    None if the numbers are too extreme to fit.
    """
    call, precision = steps[0].call, steps[0].precision
    x, y, alone = rows.x, rows.y, len(steps) == 1
    weight = to_matrix(call, constant_value(call.weight).to(x.device)).flatten(2).mT
    bias = constant_value(call.bias).to(x.device).reshape(len(x), 1, -1) if call.bias else torch.zeros_like(y[:, :1])
    taps, mask = math.prod(shape_of(call.weight)[2:]), None

    def mask_of(values: torch.Tensor, cut: Cut) -> torch.Tensor:
        return cut.mask(values.mT.unflatten(2, (taps, -1))).flatten(2).mT

    if cut:
        kept = cut.kept.repeat(taps).to(x.device)
        x.mul_(kept), validation.x.mul_(kept)
        weight = weight * (mask := kept[:, None].expand_as(weight))
    # Kernels for static activations add a bias anyway. Elsewhere a new one would cost space.
    corrects = alone and call.roles.bias is not None and (call.bias is not None or not precision.dynamic)
    x_mean, y_mean = (x.mean(1, keepdim=True), y.mean(1, keepdim=True)) if corrects else (0 * x[:, :1], bias)
    x.sub_(x_mean), y.sub_(y_mean)
    parts = metrics(x, taps, _work_for(steps[0], cut).widest)
    drift, power = torch.zeros_like(bias), torch.linalg.vector_norm(y, dim=1, keepdim=True).square()
    if alone:
        weight = _refitted(
            weight, y.baddbmm_(x, weight, alpha=-1), parts, Rows(validation.x - x_mean, validation.y - y_mean)
        )
        drift = y_mean - x_mean @ weight - bias
    y.data = y.new_empty(0)  # For a language model's head, it is the largest thing in memory.
    whole = weight
    if cut and cut.is_sparse:
        weight, mask = sparse(weight, [metric for metric, _ in parts], partial(mask_of, cut=cut))

    # Twice the least, as the bias is yet to change a little.
    biases = [(bias + drift).flatten()] if corrects else [step.bias for step in steps]
    least = [2 * least_weight_scales(s, plan, activations, b) for s, b in zip(steps, biases, strict=True)]
    scaling = _scaling(steps[0], weight, torch.stack(least).amax(0).to(x.device))
    unrounded, scales = round_weight(weight, [metric for metric, _ in parts], scaling, mask)
    values = unrounded.round().clamp_(*precision.weight_limits)
    if alone:
        rounded = values * scales.repeat_interleave(scaling.width, 1)
        scales = scaling.stored(scales * lost_gain(power, whole, rounded, parts, scaling.tied))
    if corrects:
        bias = y_mean - x_mean @ (values * scales.repeat_interleave(scaling.width, 1))
    if not all(part.isfinite().all() for part in (unrounded, scales, bias)):
        return None
    kept_bias = bias.flatten().cpu() if corrects else steps[0].bias
    values = from_matrix(call, values.mT.to(torch.int8)).cpu()
    mask = None if mask is None else from_matrix(call, mask.mT).cpu()
    return Fitted(QuantizedWeight(values, _as_stored(steps[0], scales).cpu(), kept_bias), mask)


def _refitted(
    weight: torch.Tensor, missing: torch.Tensor, parts: Sequence[tuple[Metric, torch.Tensor]], validation: Rows
) -> torch.Tensor:
    """Least squares for what is `missing` from the result. The change is kept as far as it holds on other samples."""
    change = torch.empty_like(weight)
    for metric, x in parts:
        change[:, metric.columns] = found = metric.solve(x.mT @ missing / x.shape[1])
        if metric is not parts[-1][0]:
            missing.baddbmm_(x, found, alpha=-1)
    missing, offered = validation.y - validation.x @ weight, validation.x @ change
    share = ((missing * offered).sum() / offered.square().sum()).nan_to_num(0.0).clamp(0, 1)
    return weight + change * (share * 4).round() / 4


def error_on(rows: Rows, step: Layer, weight: QuantizedWeight) -> float:
    real = weight.real(step.call.roles.channel_axis)
    result = rows.x @ to_matrix(step.call, real.to(rows.x.device)).flatten(2).mT
    if weight.bias is not None:
        result += weight.bias.to(result.device).reshape(len(result), 1, -1)
    return float(result.sub_(rows.y).square_().sum())


def _scaling(step: Layer, weight: torch.Tensor, least: torch.Tensor) -> Scaling:
    limits, (_, columns, outputs) = step.precision.weight_limits, weight.shape
    if step.precision.group_size:
        return Scaling(limits, step.precision.group_size, (), stored_group_scales)
    # The groups of a transposed convolution share their scales.
    tied = (0, 2) if not step.per_channel else (0,) if step.call.roles.channel_axis else ()
    least = least.reshape(-1, 1, outputs) if step.per_channel else least.max()
    return Scaling(limits, columns, tied, partial(torch.maximum, other=least))


def _as_stored(step: Layer, scales: torch.Tensor) -> torch.Tensor:
    if step.precision.group_size:
        return scales[0].T.contiguous()
    if not step.per_channel:
        return scales[0, 0, 0]
    return (scales[0] if step.call.roles.channel_axis else scales).flatten()
