"""Where a scale on each channel can be put in and taken out again, so that the model computes the same."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import fx

from edgequant._capture.edits import constant_value, copied, set_constant, tidy
from edgequant._ops import (
    Call,
    Layout,
    Unsupported,
    Weighted,
    arguments,
    example_shape,
    is_constant,
    is_float,
    maker_of,
    read,
    shape_of,
)

from .matrices import from_matrix, to_matrix


@dataclass(frozen=True)
class Holder:
    """A call with a constant operand that has an entry for each channel: a weight, a factor or a term."""

    call: Call
    constant: fx.Node
    axis: int  # Of the activation's channels, counted from its end.


@dataclass(eq=False)
class Span:
    """Tensors that all carry the same scales. `sources` put them in, `sinks` take them out, `terms` go along."""

    channels: int
    axes: dict[fx.Node, int] = field(default_factory=dict)  # Counted from the end.
    sources: list[Holder] = field(default_factory=list)
    sinks: list[Holder] = field(default_factory=list)
    terms: list[Holder] = field(default_factory=list)


class _Blocked(Exception):
    """The scales reach something that would compute differently."""


def find_spans(graph: fx.Graph) -> list[Span]:
    calls = {node: call for node in graph.nodes if not is_constant(node) and (call := read(node))}
    uses = Counter(call.weight.target for call in calls.values() if call.weight)
    # A weight that several calls share must stay the same for all of them.
    calls = {node: call for node, call in calls.items() if not call.weight or uses[call.weight.target] == 1}
    spans: list[Span] = []
    taken: set[fx.Node] = set()
    for node, call in calls.items():
        for axis in _own_axes(call):
            if node not in taken and (span := _span_from(node, axis, calls)) and taken.isdisjoint(span.axes):
                spans.append(span)
                taken.update(span.axes)
    return spans


def with_gains(
    module: fx.GraphModule, gains: Mapping[Span, torch.Tensor]
) -> tuple[fx.GraphModule, dict[fx.Node, fx.Node]]:
    """A copy of the module whose spans carry the gains, and each node's copy."""
    copy, copies = copied(module)
    for span, factors in gains.items():
        for holder in (*span.sources, *span.terms):
            _scale(copies[holder.call.node], holder, factors, of_result=True)
        for holder in span.sinks:
            _scale(copies[holder.call.node], holder, 1 / factors, of_result=False)
    tidy(copy)
    return copy, copies


def _scale(node: fx.Node, holder: Holder, factors: torch.Tensor, *, of_result: bool) -> None:
    call = read(node)
    if not isinstance(call, Weighted):
        position = arguments(holder.call.node).index(holder.constant)
        value = constant_value(arguments(node)[position])
        set_constant(node, position, value * factors.reshape(-1, *[1] * (-1 - holder.axis)))
        return
    matrix = to_matrix(call, constant_value(call.weight))
    shape = (len(matrix), -1, 1, 1) if of_result else (len(matrix), 1, 1, -1)
    set_constant(node, call.roles.weight, from_matrix(call, matrix * factors.reshape(shape)), "weight")
    if of_result and call.bias and call.roles.bias is not None:
        set_constant(node, call.roles.bias, constant_value(call.bias) * factors, "bias")


def _own_axes(call: Call) -> Iterator[int]:
    if isinstance(call, Weighted):
        yield call.axis
    elif call.op.multiplies:
        for constant in filter(is_constant, call.inputs):
            yield from (axis for axis in range(-len(shape_of(constant)), 0) if _size(constant, axis) > 1)


def _span_from(start: fx.Node, axis: int, calls: dict[fx.Node, Call]) -> Span | None:
    channels = shape_of(start)[axis]
    if not isinstance(channels, int) or channels == 1:
        return None
    span, pending = Span(channels), [(start, axis)]
    try:
        while pending:
            node, axis = pending.pop()
            if node in span.axes and span.axes[node] == axis:
                continue
            if node in span.axes or node not in calls or not is_float(node) or _size(node, axis) != channels:
                raise _Blocked
            span.axes[node] = axis
            pending += _back(span, calls[node], axis)
            for user in node.users:
                pending += _onward(span, calls.get(user), node, axis)
    except (_Blocked, Unsupported):
        return None
    # A factor between two tensors of the span has nothing to put in that it does not also take out.
    loops = {h.call.node for h in span.sources} & {h.call.node for h in span.sinks}
    return span if span.sinks and not loops else None


def _back(span: Span, call: Call, axis: int) -> list[tuple[fx.Node, int]]:
    """The operands that must carry the scales for the result to carry them."""
    if holder := _holder(call, axis):
        span.sources.append(holder)
        return []
    if _combines(call):
        for constant in filter(is_constant, call.inputs):
            if _size(constant, axis) != span.channels:
                raise _Blocked
            span.terms.append(Holder(call, constant, axis))
        return [(operand, axis) for operand in call.inputs if not is_constant(operand)]
    carriers = _carriers(call)
    axes = [[a for a in range(-len(shape_of(x)), 0) if axis_after(call, x, a) == axis] for x in carriers]
    if not carriers or not all(axes):
        raise _Blocked
    return [(operand, found[0]) for operand, found in zip(carriers, axes, strict=True)]


def _onward(span: Span, call: Call | None, operand: fx.Node, axis: int) -> list[tuple[fx.Node, int]]:
    if call and (holder := _holder(call, axis)):
        span.sinks.append(holder)
        return []
    if call is None or operand not in _carriers(call) or (after := axis_after(call, operand, axis)) is None:
        raise _Blocked
    return [(call.node, after)]


def _holder(call: Call, axis: int) -> Holder | None:
    if isinstance(call, Weighted):
        stored = all(node is None or node.op == "get_attr" for node in (call.weight, call.bias))
        return Holder(call, call.weight, axis) if stored and axis == call.axis else None
    constants = [operand for operand in call.inputs if is_constant(operand) and _size(operand, axis) > 1]
    return Holder(call, constants[0], axis) if call.op.multiplies and constants else None


def _combines(call: Call) -> bool:
    """Whether it passes on, element by element, a scale that all its operands have."""
    return bool(call.op.signs) or (call.op.chooses and not call.op.masks)


def _carriers(call: Call) -> tuple[fx.Node, ...]:
    """The operands whose scales pass on to the result."""
    if call.op.multiplies:  # A gate is a function that no scale passes through, so the other factor takes them.
        varying = [operand for operand in call.inputs if not is_constant(operand)]
        return () if len(set(call.inputs)) == 1 else (min(varying, key=_is_gate),)
    if _combines(call) or call.op.joins:
        return call.inputs
    return call.inputs[:1] if (call.op.commutes or ceiling(call)) and not call.brings_values else ()


def ceiling(call: Call) -> float | None:
    """Of a ReLU that saturates. A channel that stays below it may be amplified until it gets there."""
    low, high = call.attrs["clamp"] if call.op.clamps else (None, 0)
    return high if low == 0 and high > 0 else None


def _is_gate(node: fx.Node) -> bool:
    call = maker_of(node)
    return not (call and (call.weight or call.op.commutes or call.op.multiplies or _combines(call)))


def axis_after(call: Call, operand: fx.Node, axis: int) -> int | None:
    """Where an axis of the operand is in the result, if it is there unchanged."""
    before, after = example_shape(operand), example_shape(call.node)
    rank, place, touched = len(before), len(before) + axis, call.op.along(call)
    if call.op.layout is Layout.RESHAPE:
        key = before[axis], math.prod(before[place:])
        return next((a for a in range(-len(after), 0) if (after[a], math.prod(after[len(after) + a :])) == key), None)
    if call.op.layout is Layout.TRANSPOSE:
        return call.attrs["permutation"].index(place) - rank
    moved = axis + (len(after) < rank) * sum(other > place for other in touched)
    return moved if place not in touched and after[moved] == before[axis] else None


def _size(node: fx.Node, axis: int) -> int:
    sizes = example_shape(node)
    return sizes[axis] if -axis <= len(sizes) else 1
