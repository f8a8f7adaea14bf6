"""The orders of axes that each node can run in. An order lists a tensor's axes from the outermost in memory."""

import math
from collections.abc import Callable, Iterator

from edgequant._ir import Node, Tensor
from edgequant._ops import OPS, Layout

Order = tuple[int, ...]
Option = tuple[tuple[Order, ...], Order]  # An order for each input, and one for the result.


def plain(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 2 else plain(rank)


def in_memory(shape: tuple[int, ...], order: Order) -> Order:
    """Two orders that differ only in where axes of size 1 stand hold the same bytes."""
    return tuple(axis for axis in order if shape[axis] != 1)


def options(node: Node, held: Callable[[Tensor], tuple[Order, ...]]) -> list[Option]:
    """The options worth trying, given the orders in which its inputs are at hand."""
    rank = node.inputs[0].rank
    candidates = [order for x in node.inputs if x.data is None and x.rank == rank for order in held(x)]
    candidates = list(dict.fromkeys([*candidates, plain(rank), channels_last(rank)]))
    return list(dict.fromkeys(_options(node, candidates)))


def _options(node: Node, candidates: list[Order]) -> Iterator[Option]:
    layout = OPS[node.kind].layout if node.kind in OPS else Layout.ANY
    rank = node.inputs[0].rank

    def alike(order: Order) -> Option:
        return tuple(order if x.rank == rank else plain(x.rank) for x in node.inputs), order

    def ending(order: Order, *last: int) -> Order:
        return (*(axis for axis in order if axis not in last), *last)

    if layout is Layout.CHANNELS_LAST:
        yield alike(channels_last(rank))
        return
    for order in candidates:
        if layout is Layout.ANY:
            yield alike(order)
        elif layout is Layout.MATRIX:
            yield alike(ending(order, rank - 2, rank - 1))
        elif layout is Layout.TRANSPOSE:
            yield (order,), tuple(node.attrs["permutation"].index(axis) for axis in order)
        elif layout is Layout.RESHAPE:
            yield from _through_reshape(node.inputs[0].shape, node.output.shape, order)
        elif "axis" in node.attrs:
            yield alike(ending(order, node.attrs["axis"]))
        else:  # Linear. The axes that it sums over come last, in any order, and its weight's follow them.
            kept = node.output.rank - 1
            summed = [axis for axis in order if axis >= kept]
            stored = ending(order, *summed)
            yield (stored, (0, *(axis - kept + 1 for axis in summed)), (0,)), (*stored[:kept], kept)


def _through_reshape(before: tuple[int, ...], after: tuple[int, ...], order: Order) -> Iterator[Option]:
    """A reshape moves no bytes as long as the axes that it merges or splits stay together, in their own order."""
    blocks = _blocks(before, after)
    ranked = sorted(blocks, key=lambda block: min(order.index(axis) for axis in block[0]))
    for result in (plain(len(after)), channels_last(len(after)), _spelled(after, [block[1] for block in ranked])):
        arranged = sorted(blocks, key=lambda block: result.index(block[1][0]))
        if in_memory(after, result) == tuple(axis for block in arranged for axis in block[1]):
            source = _spelled(before, [block[0] for block in arranged])
            yield (order if in_memory(before, order) == in_memory(before, source) else source,), result


def _spelled(shape: tuple[int, ...], blocks: list[list[int]]) -> Order:
    """A whole order from its axes of more than one entry. Those of size 1 go first, as a batch axis does."""
    return (*(axis for axis, size in enumerate(shape) if size == 1), *(axis for block in blocks for axis in block))


def _blocks(before: tuple[int, ...], after: tuple[int, ...]) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes on either side that hold the same values."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (before, after))
    blocks = []
    while left:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while (a := math.prod(before[i] for i in ours)) != (b := math.prod(after[i] for i in theirs)):
            ours.append(left.pop(0)) if a < b else theirs.append(right.pop(0))
        blocks.append((ours, theirs))
    return blocks
