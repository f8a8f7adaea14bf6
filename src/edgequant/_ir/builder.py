"""Writing nodes, and replacing them by rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgequant._numerics import QParams

from .graph import Graph, Node, Origin, Tensor


class Builder:
    """Collects nodes. Each method writes into `output` if one is given, and returns the result."""

    def __init__(self, origin: Origin | None = None, earlier: Mapping[Tensor, Node] | None = None) -> None:
        self.origin = origin or Origin()
        self.nodes: list[Node] = []
        self._earlier = earlier or {}

    def source(self, x: Tensor, kind: str) -> Node | None:
        """In a rewrite: the node that wrote a tensor, if it is of this kind."""
        return node if (node := self._earlier.get(x)) and node.kind == kind else None

    def add(self, kind: str, inputs: Sequence[Tensor], output: Tensor, **attrs: Any) -> Tensor:
        self.nodes.append(Node(kind, tuple(inputs), output, attrs, self.origin))
        return output

    def put(self, node: Node) -> Tensor:
        self.nodes.append(node)
        return node.output

    def constant(self, data: ArrayLike, dtype: str, qparams: QParams | None = None) -> Tensor:
        array = np.asarray(data).astype(dtype)
        return Tensor(f"{self.origin.module or self.origin.node}.constant", array.shape, dtype, qparams, array)

    def reshape(self, x: Tensor, shape: Sequence[int], output: Tensor | None = None) -> Tensor:
        if output is None and x.shape == tuple(shape):
            return x
        if output is None and x.data is not None:
            return x.holding(x.data.reshape(shape))
        return self.add("reshape", [x], output or x.like(tuple(shape)))

    def transpose(self, x: Tensor, order: Sequence[int], output: Tensor | None = None) -> Tensor:
        output = output or x.like(tuple(x.shape[axis] for axis in order))
        return self.add("transpose", [x], output, permutation=tuple(order))

    def slice(self, x: Tensor, ranges: dict[int, range], output: Tensor | None = None) -> Tensor:
        """`ranges` gives the indices to keep along some axes; the other axes stay whole."""
        kept = tuple(ranges.get(axis, range(size)) for axis, size in enumerate(x.shape))
        shape = tuple(map(len, kept))
        if output is None and shape == x.shape:
            return x
        return self.add("slice", [x], output or x.like(shape), ranges=kept)

    def pad(
        self, x: Tensor, widths: dict[int, tuple[int, int]], value: float = 0.0, output: Tensor | None = None
    ) -> Tensor:
        every = tuple(widths.get(axis, (0, 0)) for axis in range(x.rank))
        shape = tuple(size + sum(width) for size, width in zip(x.shape, every, strict=True))
        if output is None and shape == x.shape:
            return x
        return self.add("pad", [x], output or x.like(shape), widths=every, value=value)

    def concat(self, parts: Sequence[Tensor], axis: int, output: Tensor | None = None) -> Tensor:
        if len(parts) == 1:
            return self.reshape(parts[0], parts[0].shape, output)
        shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
        return self.add("concat", parts, output or parts[0].like(shape), axis=axis)

    def convert(self, x: Tensor, qparams: QParams) -> Tensor:
        return x if x.qparams == qparams else self.add("convert", [x], x.like(qparams=qparams))


Rule = Callable[[Builder, Node], Tensor | None]


def matches(*kinds: str) -> Callable[[Rule], Rule]:
    """Show a rule only nodes of these kinds."""
    return lambda rule: wraps(rule)(lambda builder, node: rule(builder, node) if node.kind in kinds else None)


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """Apply rules until none matches.

    A rule returns None to pass, or an earlier tensor that equals the node's result. Otherwise it writes nodes that
    end in `node.output`, and returns that tensor. The rules see those nodes in turn.
    """
    done: dict[Tensor, Node] = {}
    same: dict[Tensor, Tensor] = {}
    pending = list(reversed(graph.nodes))
    while pending:
        node = pending.pop()
        if not same.keys().isdisjoint(node.inputs):
            node = node.but(*(same.get(x, x) for x in node.inputs))
        for rule in rules:
            builder = Builder(node.origin, done)
            if (result := rule(builder, node)) is node.output:
                pending += reversed(builder.nodes)
                break
            if result is not None:
                assert not builder.nodes, f"{rule.__name__} did not write the result of {node}"
                same[node.output] = result
                break
        else:
            done[node.output] = node
    outputs = tuple(replace(port, tensor=same.get(port.tensor, port.tensor)) for port in graph.outputs)
    return Graph(graph.inputs, outputs, tuple(done.values())).pruned()
