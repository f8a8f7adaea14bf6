"""Operators that move values without changing them."""

from functools import partial
from typing import Any

from torch import fx

from edgequant._torch import aten

from .nodes import arguments, shape_of
from .record import Attrs, Call, Layout, Op, Range, Roles

_mover = partial(Op, range=Range.SHARED, moves=True, commutes=True, monotone=True)


def _on_axis(call: Call) -> list[int]:
    return [call.attrs["axis"]]


RESHAPE = _mover("reshape", layout=Layout.RESHAPE, rearranges=True)
TRANSPOSE = _mover("transpose", layout=Layout.TRANSPOSE, rearranges=True)
SLICE = _mover("slice", along=lambda call: [arguments(call.node)[1] % len(shape_of(call.inputs[0]))])

RESHAPE.plainly(
    *(aten.reshape.default, aten.view.default, aten._unsafe_view.default, aten.flatten.using_ints, aten.unflatten.int),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
)
# Capture removes dropout, except from a graph that is to be trained.
Op("dropout", Range.SHARED, Layout.RESHAPE, kind="reshape").plainly(aten.dropout.default, aten.feature_dropout.default)
_mover("broadcast", rearranges=True).plainly(aten.expand.default)


@TRANSPOSE.spelled(aten.permute.default)
def _permute(_: fx.Node, x: Any, order: list[int]) -> Attrs:
    return {"permutation": tuple(axis % len(order) for axis in order)}


@TRANSPOSE.spelled(aten.transpose.int, aten.swapaxes.default, aten.swapdims.default, aten.t.default, aten.mT.default)
def _swap(node: fx.Node, x: Any, first: int = -1, second: int = -2) -> Attrs:
    order = list(range(len(shape_of(node))))
    if len(order) > 1:
        order[first], order[second] = order[second], order[first]
    return {"permutation": tuple(order)}


@_mover("concat", moves=False, joins=True, along=_on_axis).spelled(
    aten.cat.default, aten.concat.default, aten.concatenate.default
)
def _concat(node: fx.Node, parts: Any, axis: int) -> Attrs:
    return {"axis": axis % len(shape_of(node))}


@SLICE.spelled(aten.slice.Tensor)
def _slice(_: fx.Node, x: fx.Node, axis: int, start: int | None, stop: int | None, step: int) -> Attrs:
    ranges = [range(size) for size in shape_of(x)]
    ranges[axis] = ranges[axis][start:stop:step]
    return {"ranges": tuple(ranges)}


@SLICE.spelled(aten.select.int)
def _select(node: fx.Node, x: fx.Node, axis: int, index: int) -> Attrs:
    return _slice(node, x, axis, index, index + 1 or None, 1)


def _pads_with_a_constant(node: fx.Node) -> bool:
    return node.target is aten.constant_pad_nd.default or arguments(node)[2] == "constant"


def _padded_axes(call: Call) -> list[int]:
    return [axis for axis, widths in enumerate(call.attrs["widths"]) if any(widths)]


PAD = Op("pad", Range.SHARED, pads=True, along=_padded_axes, commutes=True)


@PAD.spelled(aten.pad.default, aten.constant_pad_nd.default, when=_pads_with_a_constant)
def _pad(node: fx.Node, x: Any, widths: list[int], *rest: Any) -> Attrs:
    """Widths may be negative here; lowering turns those into a slice."""
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    pairs += [(0, 0)] * (len(shape_of(node)) - len(pairs))
    return {"widths": tuple(reversed(pairs)), "value": float(rest[-1] or 0)}


@_mover("gather", along=_on_axis).spelled(aten.index_select.default)
def _index_select(_: fx.Node, x: fx.Node, axis: int, indices: Any) -> Attrs:
    return {"axis": axis % len(shape_of(x))}


EMBEDDING = Op("embedding", Range.SHARED, kind="gather", table=Roles(1, 0, None), heavy=True, dynamic=True)
EMBEDDING.spelled(aten.embedding.default)(lambda *_: {"axis": 0})
