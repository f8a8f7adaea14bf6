"""Writing nodes, and replacing them by rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgequant._numerics import QParams

from .graph import Graph, Node, Origin, Tensor


class Builder:
    """Collects nodes. Each method writes into `output` if one is given, and returns the result."""

    def __init__(self, origin: Origin | None = None) -> None:
        self.origin = origin or Origin()
        self.nodes: list[Node] = []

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


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """Apply rules until none matches.

    A rule returns None to pass. Otherwise it writes nodes that end in `node.output`, and returns that tensor.
    The rules see those nodes in turn.
    """
    done: list[Node] = []
    pending = list(reversed(graph.nodes))
    while pending:
        node = pending.pop()
        for rule in rules:
            builder = Builder(node.origin)
            if (result := rule(builder, node)) is not None:
                assert result is node.output, f"{rule.__name__} did not write the result of {node}"
                pending += reversed(builder.nodes)
                break
        else:
            done.append(node)
    return replace(graph, nodes=tuple(done)).pruned()
