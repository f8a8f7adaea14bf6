"""Making the Plan from a canonical graph, the target's data and the user's selection."""

import math
from collections.abc import Mapping
from dataclasses import replace

from torch import fx

from edgequant._capture import WIDE
from edgequant._ops import Call, is_constant, is_float, read, shape_of
from edgequant._ops.record import Roles
from edgequant._targets import Precision, Target

from .plan import Interval, Plan, Step
from .selection import Selection
from .sharing import share

_EVERYTHING = (-math.inf, math.inf)
_TABLE_ROLES = Roles(input=1, weight=0, bias=None)


def make_plan(
    graph: fx.Graph, target: Target, selection: Selection, observed: Mapping[fx.Node, Interval] | None = None
) -> Plan:
    """With `observed` ranges, a tensor is converted rather than made to share a far wider range."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and not is_constant(node)]
    steps = {node: _step(node, target, selection) for node in nodes}
    for step in steps.values():
        user = steps.get(next(iter(step.node.users))) if len(step.node.users) == 1 else None
        if user and _fuses(step, user, target):
            steps[step.node] = replace(step, fused_into=user.node)
    results, edges = share(graph, steps, target, selection, observed)
    return Plan(steps, results, edges, _useful_ranges(graph, steps))


def _step(node: fx.Node, target: Target, selection: Selection) -> Step:
    call = read(node)
    precision, reason = selection.choose(node)
    if precision is None:
        return Step(node, call, None, reason)
    if call is None:
        return Step(node, None, None, "it has no integer form")
    if target.quantizes is not None and call.op.name not in target.quantizes:
        return Step(node, call, None, f"{target.name} has no integer kernel for it")
    if precision.dynamic:
        return _dynamic_step(call, precision, reason)
    can_widen = "a16w8" in target.precisions and call.op.name not in target.int8_only
    if node.meta.get(WIDE) and can_widen and call.weight is None and precision.activation_bits == 8:
        precision, reason = replace(precision, activation_bits=16, activation_range=None), "8 bits are too few here"
    per_channel = precision.per_channel is not False and call.op.name not in target.per_tensor_weights
    return Step(node, call, precision, reason, per_channel)


def _dynamic_step(call: Call, precision: Precision, reason: str) -> Step:
    """Only weights get fixed parameters. An embedding's table counts as one, with a channel for each row."""
    if call.op.name == "embedding":
        call = replace(call, inputs=call.inputs[1:], weight=call.inputs[0], roles=_TABLE_ROLES)
    elif call.op.name != "linear":
        return Step(call.node, call, None, f"{precision} quantizes only linear layers and embeddings")
    assert call.weight and call.roles
    if not all(is_constant(operand) and is_float(operand) for operand in (call.weight, call.bias) if operand):
        return Step(call.node, call, None, "its weight or bias is not a stored float tensor")
    width = shape_of(call.weight)[1 - call.roles.channel_axis]
    if precision.group_size and width % precision.group_size:
        reason = f"8-bit weights, as groups of {precision.group_size} do not divide its width of {width}"
        precision = Precision(dynamic=True)
    return Step(call.node, call, precision, reason)


def _fuses(step: Step, user: Step, target: Target) -> bool:
    if not (step.precision and user.precision and is_float(step.node)) or step.precision.dynamic:
        return False
    alike = step.precision.activation_limits == user.precision.activation_limits
    return alike and user.operator in target.fusions.get(step.operator, ())


def _useful_ranges(graph: fx.Graph, steps: Mapping[fx.Node, Step]) -> dict[fx.Node, Interval]:
    useful: dict[fx.Node, Interval] = {}

    def wanted_by(call: Call | None) -> Interval:
        if call is None:
            return _EVERYTHING
        if "clamp" in (call.op.name, call.op.kind):
            return call.attrs["clamp"]
        return useful.get(call.node, _EVERYTHING) if call.op.monotone else call.op.flat_beyond or _EVERYTHING

    for node in reversed(graph.nodes):
        if node.users and is_float(node):
            lows, highs = zip(*(wanted_by(steps[u].call if u in steps else None) for u in node.users), strict=True)
            if (min(lows), max(highs)) != _EVERYTHING:
                useful[node] = min(lows), max(highs)
    return useful
