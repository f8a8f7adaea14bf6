"""Writing and summing at places that may depend on the input. No kernel does, so each place looks for its sources."""

import itertools
import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._capture.marks import COMPOSITE
from edgequant._ops import Unsupported
from edgequant._ops.windows import per_axis
from edgequant._torch import aten

from .registry import decomposes

_MOST_PAIRS = 1 << 22
_SUM, _MEAN, _MAX = range(3)


def _written(x: Tensor, places: Tensor, values: Tensor, adds: bool) -> Tensor:
    """Rows of `x` at `places`, from as many rows of `values`. Of several for one place, the last stays."""
    if len(x) * len(places) > _MOST_PAIRS:
        raise Unsupported(
            f"it would compare {len(x):,} places with {len(places):,}, which is over {_MOST_PAIRS:,} pairs"
        )
    hits = torch.arange(len(x))[:, None] == places
    if adds and x.is_floating_point():
        return x + hits.float() @ values
    if adds:
        return x + torch.where(hits[..., None], values, 0).sum(1).to(x.dtype)
    sources = torch.where(hits, torch.arange(len(places)) + len(x), torch.arange(len(x))[:, None]).amax(1)
    return torch.cat([x, values]).index_select(0, sources)


@decomposes(aten.index_put.default)
def index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, adds: bool) -> Tensor:
    axes = [axis for axis, chosen in enumerate(indices) if chosen is not None]
    if any(chosen is not None and chosen.dtype in (torch.bool, torch.uint8) for chosen in indices):
        raise Unsupported("it writes several values through a mask; use torch.where")
    first = list(range(len(axes)))
    moved = x.movedim(axes, first)
    flat: Any = 0
    for axis in axes:
        chosen: Any = indices[axis]
        flat = torch.where(chosen < 0, chosen + x.shape[axis], chosen) + flat * x.shape[axis]
    start = axes[0] * (axes == list(range(axes[0], axes[-1] + 1)))  # Where the indices' own axes stand in the values.
    values = values.expand(aten.index.Tensor(x, indices).shape)
    rows = values.movedim(list(range(start, start + flat.ndim)), list(range(flat.ndim))).reshape(flat.numel(), -1)
    written = _written(moved.reshape(-1, rows.shape[1]), flat.flatten(), rows, adds)
    return written.reshape(moved.shape).movedim(first, axes)


def _along(x: Tensor, axis: int, places: Tensor, values: Tensor, adds: bool) -> Tensor:
    return index_put(x, [*[None] * (axis % x.ndim), places], values, adds)


decomposes(aten.index_add.default)(lambda x, axis, places, values, alpha: _along(x, axis, places, values * alpha, True))
decomposes(aten.index_copy.default)(lambda x, axis, places, values: _along(x, axis, places, values, False))


def _scattered(x: Tensor, axis: int, chosen: Tensor, values: Tensor | float, adds: bool) -> Tensor:
    axis, within = axis % x.ndim, tuple(map(slice, chosen.shape))
    others = torch.arange(x.numel()).reshape(x.shape).narrow(axis, 0, 1)[within]
    rows = values[within] if isinstance(values, Tensor) else torch.full(chosen.shape, values, dtype=x.dtype)
    places = chosen * math.prod(x.shape[axis + 1 :]) + others
    return _written(x.reshape(-1, 1), places.flatten(), rows.reshape(-1, 1), adds).reshape(x.shape)


decomposes(aten.scatter.src, aten.scatter.value)(partial(_scattered, adds=False))
decomposes(aten.scatter_add.default)(partial(_scattered, adds=True))


def _undoes_a_pool(node: fx.Node) -> bool:
    return "max_pool" in node.all_input_nodes[1].meta.get(COMPOSITE, "")


@decomposes(aten.max_unpool2d.default, aten.max_unpool3d.default, when=_undoes_a_pool)
def unpool(x: Tensor, places: Tensor, sizes: list[int], *_: Any) -> Tensor:
    """A place can only be claimed by the windows next to its own."""
    axes, here = range(-len(sizes), 0), torch.arange(math.prod(sizes)).reshape(sizes)
    result = torch.zeros(*x.shape[: -len(sizes)], *sizes)
    for shifts in itertools.product(*((-1, 0, 1) if sizes[axis] > 1 else (0,) for axis in axes)):
        values, claims = x, places
        for axis in axes:
            near = (torch.arange(sizes[axis]) * x.shape[axis] // sizes[axis] + shifts[axis]).clamp(0, x.shape[axis] - 1)
            values, claims = values.index_select(axis, near), claims.index_select(axis, near)
        result = torch.where(claims == here, values, result)
    return result


@decomposes(aten.max_unpool2d.default, aten.max_unpool3d.default)
def unpool_anywhere(x: Tensor, places: Tensor, sizes: list[int], *_: Any) -> Tensor:
    empty = torch.zeros(*x.shape[: -len(sizes)], math.prod(sizes))
    return _scattered(empty, -1, places.flatten(-len(sizes)), x.flatten(-len(sizes)), False).unflatten(-1, sizes)


@decomposes(aten.col2im.default)
def fold(x: Tensor, sizes: list[int], *geometry: Any) -> Tensor:
    """A transposed convolution that puts each channel at its own tap."""
    kernel, dilation, padding, stride = (per_axis(each, 2) for each in geometry)
    spare = [n + 2 * p - (k - 1) * d - 1 for n, k, d, p in zip(sizes, kernel, dilation, padding, strict=True)]
    counts, extra = zip(*map(divmod, spare, stride), strict=True)
    patches = x.reshape(-1, taps := math.prod(kernel), *(count + 1 for count in counts))
    result = F.conv_transpose2d(
        patches, torch.eye(taps).reshape(taps, 1, *kernel), None, stride, padding, extra, 1, dilation
    )
    return result.reshape(*x.shape[:-2], -1, *sizes)


@decomposes(aten.embedding_bag.padding_idx, aten.embedding_bag.default, always=True)
def embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, _: bool, mode: int, *rest: Any) -> tuple[Tensor, ...]:
    factors, has_last, padding = (*rest, None)[1:4]
    if len(offsets) * len(ids) * (table.shape[1] if mode == _MAX else 1) > _MOST_PAIRS:
        raise Unsupported(f"it would compare {len(offsets):,} bags with {len(ids):,} ids, which is too many")
    edges = torch.cat([offsets[: -1 if has_last else None], torch.full((1,), len(ids), dtype=offsets.dtype)])
    inside = (torch.arange(len(ids)) >= edges[:-1, None]) & (torch.arange(len(ids)) < edges[1:, None])
    inside = inside if padding is None else inside & (ids != padding % len(table))
    rows = F.embedding(ids, table)
    if mode == _MAX:
        result = torch.where(inside.any(1, True), torch.where(inside[..., None], rows, rows.amin()).amax(1), 0.0)
    else:
        shares = inside.float() if factors is None else torch.where(inside, factors, 0.0)
        result = (shares / inside.sum(1, True).clamp(min=1) if mode == _MEAN else shares) @ rows
    return (result,) * 4
