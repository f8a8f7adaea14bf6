"""Removing work that changes no result."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from edgequant._ir import Graph, Node, Tensor
from edgequant._numerics import integer_range

# Given a node and the node that wrote each of its inputs: a cheaper node, a tensor that equals its result, or None.
Simplification = Callable[[Node, list[Node | None]], Node | Tensor | None]


def simplify(graph: Graph) -> Graph:
    """Before layout. Afterwards a linear node's weight may have several axes, to match the last ones of its input."""
    masks = _implicit_broadcast, _mask_as_minimum, _idle_and
    return _apply(graph, _merge_reshapes, _fold_padding, _idle_clamp, _gather_as_slice, *masks, _unflatten)


def tidy_moves(graph: Graph) -> Graph:
    """After layout. Every output is left with a node of its own that writes it, as the runtimes need."""
    graph = _apply(graph, _merge_reshapes, _merge_slices)
    taken, nodes, outputs = {port.tensor for port in graph.inputs}, list(graph.nodes), []
    for port in graph.outputs:
        if port.tensor in taken or port.tensor.data is not None:
            nodes.append(Node("reshape", (port.tensor,), port.tensor.like()))
            port = replace(port, tensor=nodes[-1].output)
        taken.add(port.tensor)
        outputs.append(port)
    return Graph(graph.inputs, tuple(outputs), tuple(nodes))


def _apply(graph: Graph, *simplifications: Simplification) -> Graph:
    same: dict[Tensor, Tensor] = {}
    written: dict[Tensor, Node] = {}
    for node in graph.nodes:
        result: Node | Tensor = node.but(*(same.get(x, x) for x in node.inputs))
        while isinstance(current := result, Node):
            sources = [written.get(x) for x in current.inputs]
            result = next((r for simplification in simplifications if (r := simplification(current, sources))), current)
            if result is current:
                written[node.output] = current
                break
        else:
            same[node.output] = current
    outputs = tuple(replace(port, tensor=same.get(port.tensor, port.tensor)) for port in graph.outputs)
    return Graph(graph.inputs, outputs, tuple(written.values())).pruned()


def _merge_reshapes(node: Node, sources: list[Node | None]) -> Node | Tensor | None:
    if node.kind != "reshape":
        return None
    if node.inputs[0].shape == node.output.shape:
        return node.inputs[0]
    return node.but(*source.inputs) if (source := sources[0]) and source.kind == "reshape" else None


def _merge_slices(node: Node, sources: list[Node | None]) -> Node | None:
    if not (node.kind == "slice" and (source := sources[0]) and source.kind == "slice"):
        return None
    pairs = zip(source.attrs["ranges"], node.attrs["ranges"], strict=True)
    return node.but(*source.inputs, ranges=tuple(outer[r.start : r.stop : r.step] for outer, r in pairs))


def _fold_padding(node: Node, sources: list[Node | None]) -> Node | None:
    pad = sources[0]
    if not (node.kind == "conv" and pad and pad.kind == "pad" and pad.attrs["value"] == 0):
        return None
    batch, channels, *spatial = pad.attrs["widths"]
    if any(batch + channels):
        return None
    padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(node.attrs["padding"], spatial, strict=True))
    return node.but(pad.inputs[0], *node.inputs[1:], padding=padding)


def _idle_clamp(node: Node, sources: list[Node | None]) -> Tensor | None:
    x = node.inputs[0]
    is_quantized_clamp = node.kind == "clamp" and x.qparams and x.qparams == node.output.qparams
    return x if is_quantized_clamp and node.integer_bounds == integer_range(x.dtype) else None


def _gather_as_slice(node: Node, sources: list[Node | None]) -> Node | Tensor | None:
    if node.kind != "gather" or (indices := node.inputs[1].data) is None:
        return None
    x, step = node.inputs[0], int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if step < 1 or (np.diff(indices) != step).any():
        return None
    ranges = [*map(range, x.shape)]
    ranges[node.attrs["axis"]] = range(int(indices[0]), int(indices[-1]) + 1, step)
    return x if x.shape == node.output.shape else Node("slice", (x,), node.output, {"ranges": (*ranges,)}, node.origin)


def _idle_and(node: Node, sources: list[Node | None]) -> Node | None:
    for x, other in (node.inputs, node.inputs[::-1]) if node.kind == "logical_and" else ():
        if other.data is not None and other.data.all():
            return Node("reshape" if x.shape == node.output.shape else "broadcast", (x,), node.output, {}, node.origin)
    return None


def _implicit_broadcast(node: Node, sources: list[Node | None]) -> Node | None:
    if node.kind in ("add", "sub", "mul", "maximum", "minimum", "select", "compare", "logical_and", "logical_or"):
        for index, source in enumerate(sources):
            if source and source.kind == "broadcast":
                inputs = (*node.inputs[:index], source.inputs[0], *node.inputs[index + 1 :])
                if np.broadcast_shapes(*(x.shape for x in inputs)) == node.output.shape:
                    return node.but(*inputs)
    return None


def _mask_as_minimum(node: Node, sources: list[Node | None]) -> Node | None:
    """A constant mask that fills with the lowest value needs no select, which NPUs and delegates lack."""
    if not (node.kind == "select" and node.inputs[0].data is not None and node.output.qparams):
        return None
    mask, a, b = node.inputs
    for fill, x, filled in ((a, b, mask.values), (b, a, ~mask.values)):
        if fill.data is not None and (fill.data <= fill.q.qmin).all():
            ceiling = fill.holding(np.where(filled, fill.q.qmin, fill.q.qmax).astype(fill.dtype))
            if np.broadcast_shapes(x.shape, ceiling.shape) == node.output.shape:
                return Node("minimum", (x, ceiling), node.output, {}, node.origin)
    return None


def _unflatten(node: Node, sources: list[Node | None]) -> Node | None:
    """A linear node reads through a flatten, so that layout can reorder its weight instead of its input."""
    flatten = sources[0]
    if not (node.kind == "linear" and node.inputs[1].rank == 2 and flatten and flatten.kind == "reshape"):
        return None
    x, weight, bias = flatten.inputs[0], *node.inputs[1:]
    leading = node.output.shape[:-1]
    trailing = x.shape[len(leading) :]
    if x.shape[: len(leading)] != leading or len(trailing) < 2 or math.prod(trailing) != weight.shape[1]:
        return None
    return node.but(x, weight.holding(weight.values.reshape(-1, *trailing)), bias)
