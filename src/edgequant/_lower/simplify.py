"""Removing work that changes no result."""

import math
from dataclasses import replace

import numpy as np

from edgequant._ir import Builder, Graph, Node, Tensor, kind_of, matches, rewrite
from edgequant._numerics import integer_range


def simplify(graph: Graph) -> Graph:
    """Before layout. Afterwards a linear node's weight may have several axes, to match the last ones of its input."""
    masks = _implicit_broadcast, _mask_as_minimum, _idle_and
    return rewrite(graph, _merge_reshapes, _fold_padding, _idle_clamp, _gather_as_slice, *masks, _unflatten)


def tidy_moves(graph: Graph) -> Graph:
    """After layout. Every output is left with a node of its own that writes it, as the runtimes need."""
    graph = rewrite(graph, _merge_reshapes, _merge_slices)
    taken, nodes, outputs = {port.tensor for port in graph.inputs}, list(graph.nodes), []
    for port in graph.outputs:
        if port.tensor in taken or port.tensor.data is not None:
            nodes.append(Node("reshape", (port.tensor,), port.tensor.like()))
            port = replace(port, tensor=nodes[-1].output)
        taken.add(port.tensor)
        outputs.append(port)
    return Graph(graph.inputs, tuple(outputs), tuple(nodes))


@matches("reshape")
def _merge_reshapes(builder: Builder, node: Node) -> Tensor | None:
    if node.inputs[0].shape == node.output.shape:
        return node.inputs[0]
    source = builder.source(node.inputs[0], "reshape")
    return builder.put(node.but(*source.inputs)) if source else None


@matches("slice")
def _merge_slices(builder: Builder, node: Node) -> Tensor | None:
    if not (source := builder.source(node.inputs[0], "slice")):
        return None
    pairs = zip(source.attrs["ranges"], node.attrs["ranges"], strict=True)
    return builder.put(node.but(*source.inputs, ranges=tuple(outer[r.start : r.stop : r.step] for outer, r in pairs)))


@matches("conv")
def _fold_padding(builder: Builder, node: Node) -> Tensor | None:
    pad = builder.source(node.inputs[0], "pad")
    if not pad or np.any(pad.attrs["widths"][:2]):
        return None
    value, y = pad.attrs["value"], pad.output
    if y.q.quantize(value) != y.q.zero_point if y.qparams else value != 0:
        return None
    sides = zip(node.attrs["padding"], pad.attrs["widths"][2:], strict=True)
    padding = tuple((a + c, b + d) for (a, b), (c, d) in sides)
    return builder.put(node.but(pad.inputs[0], *node.inputs[1:], padding=padding))


@matches("clamp")
def _idle_clamp(_: Builder, node: Node) -> Tensor | None:
    x = node.inputs[0]
    return (
        x if x.qparams and x.qparams == node.output.qparams and node.integer_bounds == integer_range(x.dtype) else None
    )


@matches("gather")
def _gather_as_slice(builder: Builder, node: Node) -> Tensor | None:
    if (indices := node.inputs[1].data) is None:
        return None
    x, step = node.inputs[0], int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if step < 1 or (np.diff(indices) != step).any():
        return None
    kept = range(int(indices[0]), int(indices[-1]) + 1, step)
    return x if x.shape == node.output.shape else builder.slice(x, {node.attrs["axis"]: kept}, node.output)


@matches("logical_and")
def _idle_and(builder: Builder, node: Node) -> Tensor | None:
    for x, other in (node.inputs, node.inputs[::-1]):
        if other.data is not None and other.data.all():
            return builder.add("reshape" if x.shape == node.output.shape else "broadcast", [x], node.output)
    return None


def _implicit_broadcast(builder: Builder, node: Node) -> Tensor | None:
    for index, x in enumerate(node.inputs if kind_of(node.kind).elementwise else ()):
        if source := builder.source(x, "broadcast"):
            inputs = (*node.inputs[:index], source.inputs[0], *node.inputs[index + 1 :])
            if np.broadcast_shapes(*(each.shape for each in inputs)) == node.output.shape:
                return builder.put(node.but(*inputs))
    return None


@matches("select")
def _mask_as_minimum(builder: Builder, node: Node) -> Tensor | None:
    """A constant mask that fills with the lowest value needs no select, which NPUs and delegates lack."""
    mask, a, b = node.inputs
    if mask.data is None or not node.output.qparams:
        return None
    for fill, x, filled in ((a, b, mask.data), (b, a, ~mask.data)):
        if fill.data is not None and (fill.data <= fill.q.qmin).all():
            ceiling = fill.holding(np.where(filled, fill.q.qmin, fill.q.qmax).astype(fill.dtype))
            if np.broadcast_shapes(x.shape, ceiling.shape) == node.output.shape:
                return builder.add("minimum", [x, ceiling], node.output)
    return None


@matches("linear")
def _unflatten(builder: Builder, node: Node) -> Tensor | None:
    """A linear node reads through a flatten, so that layout can reorder its weight instead of its input."""
    flat, weight, bias = node.inputs
    if weight.rank != 2 or not (flatten := builder.source(flat, "reshape")):
        return None
    x, leading = flatten.inputs[0], node.output.shape[:-1]
    trailing = x.shape[len(leading) :]
    if x.shape[: len(leading)] != leading or len(trailing) < 2 or math.prod(trailing) != weight.shape[1]:
        return None
    return builder.put(node.but(x, weight.holding(weight.values.reshape(-1, *trailing)), bias))
