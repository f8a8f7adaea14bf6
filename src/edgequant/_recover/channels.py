"""Where a scale on each channel can be put in and taken out again, so that the model computes the same."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import fx

from edgequant._ops import Call, Unsupported, example_shape, is_constant, is_float, read, shape_of

_JOINS = ("add", "sub", "maximum", "minimum")
_KEEP_AXES = ("slice", "concat", "pad", "broadcast", "gather")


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


def channel_axis(call: Call) -> int:
    """Of a weighted operator's input and result, counted from the end."""
    assert call.weight
    return -1 if call.op.name == "linear" else 1 - len(shape_of(call.weight))


def _own_axes(call: Call) -> Iterator[int]:
    if call.weight:
        yield channel_axis(call)
    elif call.op.name == "mul":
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
    if call.op.name in _JOINS:
        for constant in filter(is_constant, call.inputs):
            if _size(constant, axis) != span.channels:
                raise _Blocked
            span.terms.append(Holder(call, constant, axis))
        return [(operand, axis) for operand in call.inputs if not is_constant(operand)]
    carriers = _carriers(call)
    axes = [[a for a in range(-len(shape_of(x)), 0) if _axis_after(call, x, a) == axis] for x in carriers]
    if not carriers or not all(axes):
        raise _Blocked
    return [(operand, found[0]) for operand, found in zip(carriers, axes, strict=True)]


def _onward(span: Span, call: Call | None, operand: fx.Node, axis: int) -> list[tuple[fx.Node, int]]:
    if call and (holder := _holder(call, axis)):
        span.sinks.append(holder)
        return []
    if call is None or operand not in _carriers(call) or (after := _axis_after(call, operand, axis)) is None:
        raise _Blocked
    return [(call.node, after)]


def _holder(call: Call, axis: int) -> Holder | None:
    if call.weight:
        stored = all(node is None or node.op == "get_attr" for node in (call.weight, call.bias))
        return Holder(call, call.weight, axis) if stored and axis == channel_axis(call) else None
    constants = [operand for operand in call.inputs if is_constant(operand) and _size(operand, axis) > 1]
    return Holder(call, constants[0], axis) if call.op.name == "mul" and constants else None


def _carriers(call: Call) -> tuple[fx.Node, ...]:
    """The operands whose scales pass on to the result."""
    name = call.op.name
    if name == "mul":  # A gate is a function that no scale passes through, so the other factor takes them.
        varying = [operand for operand in call.inputs if not is_constant(operand)]
        return () if len(set(call.inputs)) == 1 else (min(varying, key=_is_gate),)
    if name in (*_JOINS, "concat"):
        return call.inputs
    if name == "pad" and call.attrs["value"] != 0:
        return ()
    passes = call.op.commutes or name in (*_KEEP_AXES, "reshape", "transpose") or ceiling(call) is not None
    return call.inputs[:1] if passes else ()


def ceiling(call: Call) -> float | None:
    """Of a ReLU that saturates. A channel that stays below it may be amplified until it gets there."""
    if "clamp" not in (call.op.name, call.op.kind):
        return None
    low, high = call.attrs["clamp"]
    return high if low == 0 and high > 0 else None


def _is_gate(node: fx.Node) -> bool:
    call = read(node)
    while call and call.op.name in ("reshape", "broadcast"):
        call = read(call.inputs[0])
    if call is None:
        return True
    return not (call.weight or call.op.commutes or call.op.name in ("mul", "relu6", *_JOINS, *_KEEP_AXES, "transpose"))


def _axis_after(call: Call, operand: fx.Node, axis: int) -> int | None:
    """Where an axis of the operand is in the result, if it is there unchanged."""
    before, after, name = example_shape(operand), example_shape(call.node), call.op.name
    rank, place = len(before), len(before) + axis
    if name == "reshape":
        key = before[axis], math.prod(before[place:])
        return next((a for a in range(-len(after), 0) if (after[a], math.prod(after[len(after) + a :])) == key), None)
    if name == "transpose":
        return call.attrs["permutation"].index(place) - rank
    if name in ("mean", "sum", "global_pool"):
        reduced = call.attrs["axes"]
        return None if place in reduced else axis + (len(after) < rank) * sum(other > place for other in reduced)
    if name in ("avg_pool", "max_pool", "resize"):
        spatial = rank - 2 if name == "resize" else 1 if "1d" in str(call.node.target) else 2
        return axis if axis < -spatial else None
    if name == "slice":
        cut = int(call.node.args[1]) % rank if len(call.node.args) > 1 else 0  # type: ignore[arg-type]
        return None if cut == place else axis + (len(after) < rank and cut > place)
    if name == "pad":
        return None if any(call.attrs["widths"][axis]) else axis
    if name in ("concat", "gather"):
        return None if call.attrs["axis"] == place or len(after) != rank else axis
    return axis if after[axis] == before[axis] else None


def _size(node: fx.Node, axis: int) -> int:
    sizes = example_shape(node)
    return sizes[axis] if -axis <= len(sizes) else 1
