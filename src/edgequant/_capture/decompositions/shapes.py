"""Splitting, joining, padding and indexing."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from edgequant._ops import Unsupported, arguments, is_constant, shape_of
from edgequant._torch import aten

from .arithmetic import any_of
from .registry import decomposes, form

decomposes(
    aten.clone.default,
    aten.contiguous.default,
    aten.alias.default,
    aten.detach.default,
    aten.lift_fresh_copy.default,
    aten.resolve_conj.default,
    always=True,
)(lambda x, *_: x)
decomposes(aten.view_as.default, aten.reshape_as.default)(lambda x, other: x.reshape(other.shape))
decomposes(aten.expand_as.default)(lambda x, other: x.expand(other.shape))
decomposes(aten.copy.default)(lambda x, source, *_: source.to(x.dtype).expand(x.shape))


def _same_shape(node: fx.Node) -> bool:
    before, after = shape_of(node.all_input_nodes[0]), shape_of(node)
    return all(isinstance(size, int) for size in (*before, *after)) and before == after


decomposes(aten.expand.default, aten.slice.Tensor, when=_same_shape)(lambda x, *_: x)
# A view fails on memory in another order, which calibration uses for speed.
decomposes(aten.view.default, aten._unsafe_view.default, when=lambda _: True)(lambda x, shape: x.reshape(shape))

# These read only the shape and type of their tensor.
decomposes(aten.zeros_like.default)(lambda x, dtype, *_: torch.zeros(x.shape, dtype=dtype or x.dtype))
decomposes(aten.empty_like.default)(lambda x, dtype, *_: torch.zeros(x.shape, dtype=dtype or x.dtype))
decomposes(aten.ones_like.default)(lambda x, dtype, *_: torch.ones(x.shape, dtype=dtype or x.dtype))
decomposes(aten.full_like.default)(lambda x, value, dtype, *_: torch.full(x.shape, value, dtype=dtype or x.dtype))
decomposes(aten.fill.Scalar)(lambda x, value: torch.full(x.shape, value, dtype=x.dtype))
decomposes(aten.fill.Tensor)(lambda x, value: value.to(x.dtype).expand(x.shape))
decomposes(aten.zero.default)(lambda x: torch.zeros(x.shape, dtype=x.dtype))
decomposes(aten.new_zeros.default, aten.new_empty.default)(lambda x, size, t, *_: torch.zeros(size, dtype=t or x.dtype))
decomposes(aten.new_ones.default)(lambda x, size, dtype, *_: torch.ones(size, dtype=dtype or x.dtype))
decomposes(aten.new_full.default)(lambda x, size, value, dtype, *_: torch.full(size, value, dtype=dtype or x.dtype))


def _cut(x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
    return aten.slice.Tensor(x, axis, start, stop, step)


@decomposes(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    return [_cut(x, axis, a, b) for a, b in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@decomposes(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: int, axis: int) -> list[Tensor]:
    return [_cut(x, axis, start, start + size) for start in range(0, x.shape[axis], size)]


decomposes(aten.chunk.default, aten.unsafe_chunk.default)(lambda x, n, axis: split(x, -(-x.shape[axis] // n), axis))
decomposes(aten.unbind.int)(lambda x, axis: [x.select(axis, index) for index in range(x.shape[axis])])
decomposes(aten.stack.default)(lambda parts, axis: torch.cat([part.unsqueeze(axis) for part in parts], axis))


def _is_uneven_cat(node: Any) -> bool:
    parts = [part.meta["val"] for part in node.args[0]]
    empty = any(isinstance(part.numel(), int) and part.numel() == 0 for part in parts)
    return len(parts) == 1 or empty or len({part.dtype for part in parts}) > 1


@decomposes(aten.cat.default, aten.concat.default, aten.concatenate.default, when=_is_uneven_cat)
def cat(parts: list[Tensor], axis: int) -> Tensor:
    dtype = torch.cat(parts, axis).dtype
    parts = [part.to(dtype) for part in parts if part.numel()] or parts[:1]
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


@decomposes(aten.repeat.default)
def repeat(x: Tensor, counts: list[int]) -> Tensor:
    x = x.reshape(*[1] * (len(counts) - x.ndim), *x.shape)
    for axis, count in enumerate(counts):
        x = torch.cat([x] * count, axis) if x.shape[axis] > 1 else x
    return x.expand([count if size == 1 else size for size, count in zip(x.shape, counts, strict=True)])


@decomposes(aten.roll.default)
def roll(x: Tensor, shifts: list[int], axes: list[int]) -> Tensor:
    if not axes:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        edge = -shift % x.shape[axis]
        x = torch.cat([_cut(x, axis, edge, None), _cut(x, axis, 0, edge)], axis)
    return x


@decomposes(aten.flip.default)
def flip(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.index_select(axis, torch.arange(x.shape[axis] - 1, -1, -1))
    return x


def _moved(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Any operator that only rearranges values is a gather, whose indices it gives itself."""

    def gathered(x: Tensor, *rest: Any) -> Tensor:
        places = function(torch.arange(x.numel()).reshape(x.shape), *rest)
        return x.flatten().index_select(0, places.flatten()).reshape(places.shape)

    return gathered


decomposes(aten.diagonal.default)(_moved(torch.diagonal))
decomposes(aten.rot90.default)(_moved(torch.rot90))


@decomposes(aten.pad.default)
def pad_from_itself(x: Tensor, widths: list[int], mode: str, value: None) -> Tensor:
    """Reflected, replicated or circular padding: the borders are slices of the tensor."""
    for index, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis, size = -1 - index, x.shape[-1 - index]
        source = {
            "reflect": lambda i, size=size: size - 1 - abs(size - 1 - abs(i)),
            "replicate": lambda i, size=size: min(max(i, 0), size - 1),
            "circular": lambda i, size=size: i % size,
        }[mode]
        if mode == "circular" and min(before, after) < 0:
            raise Unsupported("it both crops and wraps around")
        rows = {
            row: _cut(x, axis, row, row + 1) for row in map(source, (*range(-before, 0), *range(size, size + after)))
        }
        middle = _cut(x, axis, max(-before, 0), size + min(after, 0))
        x = torch.cat(
            [*(rows[source(i)] for i in range(-before, 0)), middle, *(rows[source(size + i)] for i in range(after))],
            axis,
        )
    return x


@form(aten.pad.default, when=lambda node: arguments(node)[2] == "reflect" and min(node.args[1]) >= 0)
def reflect(x: Tensor, widths: list[int], *_: Any) -> Tensor:
    """As one gather an axis, for a target that has an operator for those."""
    for index, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        last = x.shape[-1 - index] - 1
        places = [last - abs(last - abs(place)) for place in range(-before, last + 1 + after)]
        x = x.index_select(-1 - index, torch.tensor(places)) if before or after else x
    return x


@decomposes(aten.pixel_shuffle.default)
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(-1, channels // factor**2, factor, factor, height, width)
    return blocks.permute(0, 1, 4, 2, 5, 3).reshape(*batch, -1, height * factor, width * factor)


@decomposes(aten.pixel_unshuffle.default)
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(-1, channels, height // factor, factor, width // factor, factor)
    return blocks.permute(0, 1, 3, 5, 2, 4).reshape(*batch, -1, height // factor, width // factor)


@decomposes(aten.channel_shuffle.default)
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).reshape(x.shape)


@decomposes(aten.index.Tensor)
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """Indexed axes are brought together and flattened, which leaves one gather."""
    axes = [axis for axis, chosen in enumerate(indices) if chosen is not None]
    flat: Any = 0
    for axis, chosen in enumerate(indices):
        if chosen is not None:
            if chosen.dtype in (torch.bool, torch.uint8):
                raise Unsupported("it indexes with a mask, so the shape of its result depends on the input")
            flat = torch.where(chosen < 0, chosen + x.shape[axis], chosen) + flat * x.shape[axis]
    if axes != list(range(axes[0], axes[-1] + 1)):
        x, axes = x.movedim(axes, list(range(len(axes)))), list(range(len(axes)))
    picked = x.flatten(axes[0], axes[-1]).index_select(axes[0], flat.flatten())
    return picked.reshape(*x.shape[: axes[0]], *flat.shape, *x.shape[axes[-1] + 1 :])


@decomposes(aten.gather.default)
def gather(x: Tensor, axis: int, chosen: Tensor, *_: Any) -> Tensor:
    axis %= x.ndim
    places = torch.arange(x.numel()).reshape(x.shape).narrow(axis, 0, 1)[tuple(map(slice, chosen.shape))]
    flat = chosen * math.prod(x.shape[axis + 1 :]) + places
    return x.flatten().index_select(0, flat.flatten()).reshape(chosen.shape)


@decomposes(aten.slice_scatter.default)
def slice_scatter(x: Tensor, part: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> Tensor:
    size = x.shape[axis]
    span = range(size)[start:stop:step]
    if step == 1:
        return torch.cat([_cut(x, axis, 0, span.start), part, _cut(x, axis, span.stop, size)], axis)
    order = torch.arange(size).slice_scatter(torch.arange(len(span)) + size, 0, span.start, span.stop, step)
    return torch.cat([x, part], axis).index_select(axis, order)


@decomposes(aten.select_scatter.default)
def select_scatter(x: Tensor, part: Tensor, axis: int, place: int) -> Tensor:
    return slice_scatter(x, part.unsqueeze(axis), axis, place, place + 1 or None, 1)


@decomposes(aten.index_fill.int_Scalar)
def index_fill(x: Tensor, axis: int, indices: Tensor, value: float) -> Tensor:
    chosen = any_of(torch.arange(x.shape[axis])[:, None] == indices.where(indices >= 0, indices + x.shape[axis]), 1)
    return x.masked_fill(chosen.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)), value)


def _writes_through_a_mask(node: Any) -> bool:
    indices, values = node.args[1:3]
    return len(indices) == 1 and indices[0].meta["val"].dtype == torch.bool and not shape_of(values)


@decomposes(aten.index_put.default, when=_writes_through_a_mask, first=True)
def put_where(x: Tensor, masks: list[Tensor], value: Tensor, adds: bool) -> Tensor:
    mask = masks[0].reshape(*masks[0].shape, *[1] * (x.ndim - masks[0].ndim))
    return torch.where(mask, x + value if adds else value, x)


def _writes_at_stored_places(node: Any) -> bool:
    indices = [index for index in node.args[1] if index is not None]
    is_plain = all(is_constant(index) and index.meta["val"].dtype == torch.int64 for index in indices)
    return is_plain and not any(node.args[3:])


@decomposes(aten.index_put.default, when=_writes_at_stored_places, first=True)
def put_at(x: Tensor, indices: list[Tensor | None], values: Tensor, _: bool) -> Tensor:
    own, new = torch.arange(x.numel()), torch.arange(values.numel()) + x.numel()
    places = aten.index_put.default(own.reshape(x.shape), indices, new.reshape(values.shape))
    return torch.cat([x.flatten(), values.flatten()]).index_select(0, places.flatten()).reshape(x.shape)


@decomposes(aten.unfold.default)
def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    axis %= x.ndim
    places = torch.arange(x.shape[axis]).unfold(0, size, step)
    return x.index_select(axis, places.flatten()).unflatten(axis, places.shape).movedim(axis + 1, -1)


@decomposes(aten.im2col.default)
def im2col(x: Tensor, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    x = torch.nn.functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    grid = torch.arange(x.shape[-2] * x.shape[-1]).double().reshape(1, *x.shape[-2:])
    places = torch.nn.functional.unfold(grid, kernel, dilation, 0, stride)  # type: ignore[arg-type]
    return x.flatten(-2).index_select(-1, places.long().flatten()).reshape(*x.shape[:-3], -1, places.shape[-1])


decomposes(aten.tril.default)(lambda x, k: x.masked_fill(torch.ones(x.shape[-2:], dtype=torch.bool).triu(k + 1), 0))
decomposes(aten.triu.default)(lambda x, k: x.masked_fill(torch.ones(x.shape[-2:], dtype=torch.bool).tril(k - 1), 0))
