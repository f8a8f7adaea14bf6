"""Making the Plan from a canonical graph, the target's data and the user's selection."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import fx

from edgequant._capture.marks import CARRIED, STATE_OUTPUT, WIDE
from edgequant._numerics import QParams
from edgequant._ops import Call, Op, Range, Weighted, is_constant, is_float, read, shape_of
from edgequant._targets import Precision, Target

from .float_operators import operator_name, runs_float
from .groups import grouped
from .plan import Grid, Interval, Layer, Plan, Step
from .selection import Selection
from .widening import wanted_widenings

UNGROUPED = "8-bit weights"  # How the reason starts, for a weight that could not be cut into groups.

_EVERYTHING = (-math.inf, math.inf)


def make_plan(graph: fx.Graph, target: Target, selection: Selection) -> Plan:
    """All that depends on the target and the selection. Once ranges are known, only its groups are made again."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and not is_constant(node)]
    wide = wanted_widenings(nodes, selection)
    steps = {node: _step(node, target, selection, wide.get(node)) for node in nodes}
    if runs_float(target):
        steps |= _stranded(steps)
    for step in steps.values():
        user = steps.get(next(iter(step.node.users))) if len(step.node.users) == 1 else None
        if user and _fuses(step, user, target):
            steps[step.node] = replace(step, fused_into=user.node)
    inputs, outputs = {}, {}
    for node in filter(is_float, graph.find_nodes(op="placeholder")):
        if precision := _io_precision("inputs", list(node.users), steps, selection):
            symmetric = all(user in steps and steps[user].operator in target.symmetric_inputs for user in node.users)
            inputs[node] = Grid.of(precision, symmetric=symmetric and bool(node.users))
    for node in filter(is_float, graph.output_node().all_input_nodes):
        if precision := _io_precision("outputs", [node], steps, selection):
            outputs[node] = Grid.of(precision)
    for state, result in _carried(graph):
        if grid := _state_grid([*state.users, result], steps, target):
            inputs[state] = outputs[result] = grid
    return grouped(Plan(steps, inputs, outputs, _useful_ranges(graph, steps)), graph)


def _carried(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node]]:
    results: Any = graph.output_node().args[0]
    states = (node for node in graph.find_nodes(op="placeholder") if CARRIED in node.meta and is_float(node))
    return [(node, results[node.meta[STATE_OUTPUT]]) for node in states]


def _state_grid(neighbours: list[fx.Node], steps: Mapping[fx.Node, Step], target: Target) -> Grid | None:
    """For both ends of a state: the widest at either, whatever the model's other ports are."""
    near = [steps[node] for node in neighbours if node in steps]
    static = [step.precision for step in near if step.precision and not step.precision.dynamic]
    symmetric = any(step.operator in target.symmetric_inputs for step in near)
    return Grid.of(max(static, key=lambda each: each.activation_bits), symmetric=symmetric) if static else None


def _io_precision(
    side: str, neighbours: list[fx.Node], steps: Mapping[fx.Node, Step], selection: Selection
) -> Precision | None:
    precision = selection.io
    if isinstance(precision, str):
        near = [steps[node] for node in neighbours if node in steps]
        wide = [step for step in near if step.widened and step.node.meta[WIDE].ports == side]
        if any(step.precision is None for step in wide):
            return None
        chosen = [p for step in near if (p := selection.choose(step.node)[0])]
        chosen += [step.precision for step in wide if step.precision]
        precision = max(chosen, key=lambda p: p.activation_bits, default=selection.default)
    return None if precision is None or precision.dynamic else precision


def _step(node: fx.Node, target: Target, selection: Selection, why_wide: str | None) -> Step:
    call = read(node) or _whole(node, target)
    precision, reason = selection.choose(node)
    if precision is None:
        return Step(node, call, None, reason)
    if precision.dynamic:
        return _dynamic_step(node, call, precision, reason)
    if runs_float(target) and why_wide and node.meta[WIDE].ports and "a16w8" not in target.precisions:
        return Step(node, call, None, why_wide, widened=True)
    if target.quantizes is not None and not (call and call.op.name in (*target.quantizes, *target.keeps_whole)):
        return Step(node, call, None, f"{target.name} has no integer kernel for it")
    if call is None:
        return Step(node, None, None, "it has no integer form")
    if runs_float(target) and (reason_against := _unfit(call)):
        return Step(node, call, None, reason_against)
    can_widen = "a16w8" in target.precisions and call.op.name not in target.int8_only
    widened = bool(why_wide) and can_widen and precision.activation_bits == 8
    if why_wide and widened:
        precision, reason = replace(precision, activation_bits=16, activation_range=None), why_wide
    name = call.op.name
    return (Layer if call.weight else Step)(
        node,
        call,
        precision,
        reason,
        widened=widened,
        per_channel=precision.per_channel is not False and name not in target.per_tensor_weights,
        shares=call.op.range is Range.SHARED or name in target.shared_range,
        may_part=call.op.averages and "mean_as_pool" in target.rewrites,
        symmetric=tuple(at for at in range(len(call.inputs)) if {name, f"{name}:{at}"} & set(target.symmetric_inputs)),
        fixed=_fixed(call, Grid.of(precision), target),
    )


def _fixed(call: Call, grid: Grid, target: Target) -> QParams | None:
    if call.op.casts and "grid" in call.attrs and grid == Grid.of(Precision()):
        return call.attrs["grid"].signed
    fixed = target.fixed.get(call.op.name, {}).get(grid.dtype)
    return QParams.of(*fixed, grid.dtype) if fixed else None


def _whole(node: fx.Node, target: Target) -> Call | None:
    """A composite that the target has a kernel for. Its first operand is quantized, and its parameters are not."""
    name = operator_name(node)
    return Call(node, Op(name, operands=1)) if name in target.keeps_whole else None


def _unfit(call: Call) -> str | None:
    if not call.is_stored:
        return "its weight or bias depends on the input"
    if is_float(call.node) and not call.op.table and not all(map(is_float, call.inputs)):
        return "it mixes floats and integers"
    return None


def _stranded(steps: Mapping[fx.Node, Step]) -> dict[fx.Node, Step]:
    """Operators without weights that lie between float ones. Converting there and back would only cost."""
    static = [step for step in steps.values() if step.call and step.precision and not step.precision.dynamic]
    weighted = {step.node for step in static if step.op.heavy}
    fed, feeding = set(weighted), set(weighted)
    for step in static:
        assert step.call
        if all(x in fed or x not in steps or not is_float(x) for x in step.call.inputs):
            fed.add(step.node)
    for step in reversed(static):
        if all(user in feeding or user.op == "output" for user in step.node.users):
            feeding.add(step.node)
    stranded = (step for step in static if step.node not in fed and step.node not in feeding)
    return {step.node: replace(step, precision=None, reason="it lies between float operators") for step in stranded}


def _dynamic_step(node: fx.Node, call: Call | None, precision: Precision, reason: str) -> Step:
    """Only weights get fixed parameters. An embedding's table counts as one, with a channel for each row."""
    if call and call.op.table:
        call = Weighted(node, call.op, call.reader, call.op.table)
    if not (isinstance(call, Weighted) and call.op.dynamic):
        return Step(node, call, None, f"{precision} quantizes only linear layers and embeddings")
    if not all(is_constant(operand) and is_float(operand) for operand in (call.weight, call.bias) if operand):
        return Step(node, call, None, "its weight or bias is not a stored float tensor")
    width = shape_of(call.weight)[1 - call.roles.channel_axis]
    if precision.group_size and width % precision.group_size:
        reason = f"{UNGROUPED}, as groups of {precision.group_size} do not divide its width of {width}"
        precision = Precision(dynamic=True)
    return Layer(node, call, precision, reason)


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
        if call.op.clamps:
            return call.attrs["clamp"]
        return useful.get(call.node, _EVERYTHING) if call.op.monotone else call.op.flat_beyond or _EVERYTHING

    for node in reversed(graph.nodes):
        if node.users and is_float(node):
            lows, highs = zip(*(wanted_by(steps[u].call if u in steps else None) for u in node.users), strict=True)
            if (min(lows), max(highs)) != _EVERYTHING:
                useful[node] = min(lows), max(highs)
    return useful
