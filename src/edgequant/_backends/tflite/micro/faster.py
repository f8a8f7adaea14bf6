"""Forms that reach a tuned kernel. They copy a tensor only into memory that the model needs at another time anyway."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from edgequant._ir import Builder, Graph, Node, Tensor
from edgequant._numerics import QParams

from ..clamps import bounded
from ..windows import NO_PADDING

_SLACK_BYTES = 1024  # So little more memory is worth the time that it saves.
_MOST_PARTS = 8
_LARGEST_POOL = 65536  # A pool sums in 32 bits.


class Memory:
    """The bytes of tensors in use while each node of a graph runs."""

    def __init__(self, graph: Graph) -> None:
        first = {port.tensor: 0 for port in graph.inputs} | {node.output: at for at, node in enumerate(graph.nodes)}
        self._last = first | {x: at for at, node in enumerate(graph.nodes) for x in node.inputs}
        self._last |= {port.tensor: len(graph.nodes) for port in graph.outputs}
        self._time = {node: at for at, node in enumerate(graph.nodes)}
        self._used = np.zeros(len(graph.nodes) + 1, "int64")
        for tensor, start in first.items():
            self._used[start : self._last[tensor] + 1] += tensor.nbytes

    def spare(self, node: Node) -> int:
        """What the node's form may add. Nothing for a node that another form wrote."""
        return int(self._used.max() - self._used[self._time[node]]) + _SLACK_BYTES if node in self._time else 0

    def freed(self, node: Node, x: Tensor) -> int:
        """The bytes of an input that nothing reads after the node."""
        return x.nbytes if x.data is None and self._last.get(x) == self._time.get(node, -1) else 0


def reduction_as_pool(builder: Builder, node: Node, _: Memory) -> Tensor | None:
    x, y = node.inputs[0], node.output
    if x.rank != 4 or not {1, 2}.issuperset(node.attrs["axes"]) or x.qparams != y.qparams:
        return None
    kernel = tuple(x.shape[axis] // y.shape[axis] for axis in (1, 2))
    if not 1 < math.prod(kernel) <= _LARGEST_POOL:
        return None
    kind = {"mean": "avg_pool", "reduce_max": "max_pool"}[node.kind]
    return builder.add(kind, [x], y, kernel=kernel, stride=(1, 1), padding=NO_PADDING)


def reduction_as_linear(builder: Builder, node: Node, memory: Memory) -> Tensor | None:
    """The reduced axes are moved last and multiplied by equal weights. Unlike a pool, that can change the scale.

    Where two copies of the input do not fit, it is taken a few channels at a time.
    """
    x, y = node.inputs[0], node.output
    axes = [axis for axis in node.attrs["axes"] if x.shape[axis] > 1]
    if not axes or math.prod(x.shape[min(axes) : max(axes) + 1]) != (count := x.size // y.size):
        return None
    outer, inner = math.prod(x.shape[: min(axes)]), math.prod(x.shape[max(axes) + 1 :])
    share = QParams(1 / count if node.kind == "mean" else 1, 0, "int8", -127, 127)
    wide = "int32" if x.dtype == "int8" else "int64"
    weight = builder.constant(np.ones((1, count)), "int8", share)
    bias = builder.constant([0], wide, QParams.of(share.scale * x.q.scale, 0, wide))

    def reduced(part: Tensor) -> Tensor:
        rows = part.size // count
        if inner > 1 and outer == 1:
            part = builder.transpose(builder.reshape(part, (count, rows)), (1, 0))
        elif inner > 1:
            part = builder.transpose(builder.reshape(part, (1, outer, count, rows // outer)), (0, 1, 3, 2))
        return builder.add("linear", [builder.reshape(part, (rows, count)), weight, bias], y.like((rows, 1)))

    spare, channels = memory.spare(node), x.shape[-1]
    if inner == 1 or 2 * x.nbytes - memory.freed(node, x) <= spare or y.shape[-1] != channels:
        return builder.reshape(reduced(x), y.shape, y)
    count_of_parts = min(-(-2 * x.nbytes // max(spare, 1)), _MOST_PARTS, channels)
    ends = [channels * part // count_of_parts for part in range(count_of_parts + 1)]
    parts = [
        builder.reshape(reduced(builder.slice(x, {x.rank - 1: range(start, end)})), (*y.shape[:-1], end - start))
        for start, end in itertools.pairwise(ends)
    ]
    return builder.concat(parts, x.rank - 1, y)


def broadcast_first(builder: Builder, node: Node, memory: Memory) -> Tensor | None:
    y = node.output
    if sum(y.nbytes for x in node.inputs if x.shape != y.shape) > memory.spare(node) or y.rank > 4:
        return None
    whole = [x if x.shape == y.shape else builder.add("broadcast", [x], x.like(y.shape)) for x in node.inputs]
    return builder.put(node.but(*whole))


def clamp_as_bounds(builder: Builder, node: Node, _: Memory) -> Tensor | None:
    x = node.inputs[0]
    return bounded(builder, node, x) if x.qparams == node.output.qparams else None


FASTER: dict[str, Callable[[Builder, Node, Memory], Tensor | None]] = {
    form.__name__: form for form in (reduction_as_pool, reduction_as_linear, broadcast_first, clamp_as_bounds)
}
