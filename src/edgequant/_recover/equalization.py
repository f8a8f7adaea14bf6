"""A tensor has one scale, so faint channels are amplified to use more of it. The weights that read them undo that."""

from collections.abc import Callable, Mapping

import torch
from torch import fx

from edgequant._capture import constant_value
from edgequant._ops import Weighted
from edgequant._quantize.plan import Group, Layer, Plan, Step
from edgequant._transform.channels import Holder, Span, with_gains
from edgequant._transform.matrices import to_matrix

from .statistics import Channels, Statistics

_MOST_GAIN = 2.0**12
_FEEDBACK = 0.3  # About the share of the weights' rounding error that error feedback leaves.
_WORTHWHILE = 0.95


def equalize(module: fx.GraphModule, plan: Plan, channels: Channels) -> tuple[fx.GraphModule, dict[fx.Node, fx.Node]]:
    """A copy of the module, and each node's copy. No channel outgrows its tensor, so the ranges still hold."""
    chosen = {span: _choose_gains(span, plan, channels.statistics) for span in channels.spans}
    return with_gains(module, {span: gains for span, gains in chosen.items() if gains is not None})


def _choose_gains(span: Span, plan: Plan, statistics: Mapping[fx.Node, Statistics]) -> torch.Tensor | None:
    """Amplifying a channel coarsens the weights that read it, so the gains are those with the least noise in all."""
    known = {node: statistics[node] for node in span.axes if node in statistics}
    if not all(each.is_enough for each in known.values()):
        return None
    most = (
        torch.stack([_room(each, _group_of(node, plan)) for node, each in known.items()]).amin(0).clamp(1, _MOST_GAIN)
    )
    sinks = [(holder, known[_operand(holder)]) for holder in span.sinks]
    models = [_noise_model(holder, plan, each) for holder, each in sinks]
    evening = torch.stack([_magnitudes(h).amax(1).flatten() / each.power.sqrt() for h, each in sinks]).log().mean(0)
    evening = (evening - evening[evening.isfinite()].nanmedian()).div(2).exp().nan_to_num(1.0)
    candidates = [most**power for power in (0, 0.25, 0.5, 0.75, 1)]
    candidates += [torch.minimum(evening * factor, most).clamp(min=1) for factor in (1, 2, 4, 8)]
    noises = torch.tensor([_source_penalty(span, plan, g) * sum(model(g) for model in models) for g in candidates])
    best = int(noises.nan_to_num(torch.inf).argmin())
    return candidates[best] if noises[best] < _WORTHWHILE * noises[0] else None


def _group_of(node: fx.Node, plan: Plan) -> Group | None:
    groups = (plan.results.get(node), *(plan.edges.get((node, user)) for user in node.users))
    return next(filter(None, groups), None)


def _room(statistics: Statistics, group: Group | None) -> torch.Tensor:
    """The gain that takes each channel to the edge of its tensor."""
    edges = statistics.extents.amax(1, keepdim=True)
    if group is None and edges.min() > 0:  # It has no fixed range, and no ceiling, to be clipped at.
        return (edges.max() / statistics.extents.amax(0)).nan_to_num(1.0, 1.0)
    reach = statistics.reach(group.grid.qmax - group.grid.qmin if group else 255)
    return (edges / reach).nan_to_num(torch.inf, torch.inf).amin(0)


def _operand(holder: Holder) -> fx.Node:
    return next(operand for operand in holder.call.inputs if operand is not holder.constant)


def _magnitudes(holder: Holder) -> torch.Tensor:
    """[groups, outputs, input channels]: the greatest weight between each pair."""
    value = constant_value(holder.constant).abs()
    if isinstance(holder.call, Weighted):
        return to_matrix(holder.call, value).amax(2)
    return value.movedim(holder.axis, 0).reshape(value.shape[holder.axis], 1, -1).amax(2, keepdim=True)


def _levels(step: Step) -> float:
    """The greatest integer of a call's constant."""
    if step.precision is None:
        return torch.inf
    return (step.precision.weight_limits if isinstance(step, Layer) else step.precision.activation_limits)[1]


def _has_one_scale(step: Step) -> bool:
    return step.precision is not None and not (isinstance(step, Layer) and step.per_channel)


def _noise_model(holder: Holder, plan: Plan, statistics: Statistics) -> Callable[[torch.Tensor], float]:
    """The noise that rounding adds to a sink's result, as a share of that result, for any gains."""
    step, peaks = plan.steps[holder.call.node], _magnitudes(holder)
    if step.precision is None:
        return lambda _: 0.0
    low, high = step.precision.activation_limits
    input_step = statistics.extents.amax(1).sum() / (high - low)
    power, squares = statistics.power.reshape(len(peaks), 1, -1), peaks.square()
    density = statistics.density.reshape(power.shape)  # Zeros are exact.
    signal = (squares * power).sum()
    width = step.precision.group_size or peaks.shape[2]

    def noise(gains: torch.Tensor) -> float:
        gains = gains.reshape(power.shape)
        steps = (peaks / gains).unflatten(2, (-1, width)).amax(3) / _levels(step)
        steps = steps.max().expand_as(steps) if _has_one_scale(step) else steps
        of_weights = (steps.square() * (power * gains.square()).unflatten(2, (-1, width)).sum(3)).sum()
        of_input = input_step.square() * (squares.sum(1, keepdim=True) * density / gains.square()).sum()
        return float((of_input + _FEEDBACK * of_weights) / signal)

    return noise


def _source_penalty(span: Span, plan: Plan, gains: torch.Tensor) -> float:
    """A constant with one scale for all its channels gets coarser if its greatest entry grows."""
    growth = 1.0
    for holder in (*span.sources, *span.terms):
        step = plan.steps[holder.call.node]
        if _has_one_scale(step) and _levels(step) < 256:
            peaks = _magnitudes(holder).amax(2).flatten()
            growth = max(growth, float(((peaks * gains).max() / peaks.max()).nan_to_num(1.0)))
    return (3 + growth**2) / 4
