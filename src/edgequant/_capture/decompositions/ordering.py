"""Top-k, sorting, medians and a max pool's indices. Each finds its places, and gathers the values from them.

Of equal values the first comes first, as in a stable sort.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgequant._ops import Unsupported
from edgequant._ops.windows import per_axis
from edgequant._torch import aten

from .registry import decomposes
from .windows import adaptive_windows, even_taps, has_no_indices, pool_windows

_FEW, _MOST_PICKED, _MOST_RANKED = 8, 128, 1024


def _at_ranks(x: Tensor, axis: int, ranks: range, largest: bool) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, torch.zeros((), dtype=torch.int64)
    rows = x.movedim(axis, -1)
    if ranks.stop > _FEW and rows.shape[-1] <= _MOST_RANKED:
        places = _by_comparing_all(rows, ranks, largest)
    elif ranks.stop <= _MOST_PICKED:
        places = _by_picking(rows, ranks, largest)
    else:
        raise Unsupported(f"it orders more than {_MOST_PICKED} of more than {_MOST_RANKED:,} values")
    return rows.gather(-1, places).movedim(-1, axis), places.movedim(-1, axis)


def _first(mask: Tensor) -> Tensor:
    return mask.float().argmax(-1, keepdim=True)


def _by_picking(x: Tensor, ranks: range, largest: bool) -> Tensor:
    best, worst = (torch.amax, torch.amin) if largest else (torch.amin, torch.amax)
    last, free, places = worst(x, -1, True), torch.ones(x.shape, dtype=torch.bool), []
    for _ in range(ranks.stop):
        places.append(_first(free & (x == best(torch.where(free, x, last), -1, True))))
        free = free & (torch.arange(x.shape[-1]) != places[-1])
    return torch.cat(places[ranks.start :], -1)


def _by_comparing_all(x: Tensor, ranks: range, largest: bool) -> Tensor:
    own, other = (x.unsqueeze(-1), x.unsqueeze(-2))[:: 1 if largest else -1]
    is_earlier = torch.ones(x.shape[-1], x.shape[-1], dtype=torch.bool).tril(-1)
    rank = ((other > own) | (is_earlier & (other == own))).sum(-1)
    return _first(rank.unsqueeze(-2) == torch.arange(ranks.start, ranks.stop)[:, None]).squeeze(-1)


def _length(x: Tensor, axis: int) -> int:
    return x.shape[axis] if x.ndim else 1


decomposes(aten.topk.default)(lambda x, k, axis, largest, _: _at_ranks(x, axis, range(k), largest))
decomposes(aten.sort.default)(lambda x, axis, largest: _at_ranks(x, axis, range(_length(x, axis)), largest))
decomposes(aten.sort.stable)(lambda x, _, axis, largest: _at_ranks(x, axis, range(_length(x, axis)), largest))


@decomposes(aten.kthvalue.default)
def kth_value(x: Tensor, k: int, axis: int, keep: bool) -> tuple[Tensor, ...]:
    return tuple(y if keep else y.squeeze(axis) for y in _at_ranks(x, axis, range(k - 1, k), largest=False))


decomposes(aten.median.dim)(lambda x, axis, keep: kth_value(x, (_length(x, axis) + 1) // 2, axis, keep))
decomposes(aten.median.default)(lambda x: kth_value(x.flatten(), (x.numel() + 1) // 2, 0, False)[0])


def _where_greatest(x: Tensor, windows: Sequence[Sequence[Sequence[int]]]) -> Tensor:
    """`windows` has, for each of the last axes, the indices that each result reads."""
    sizes, taps = x.shape[-len(windows) :], [list(zip(*even_taps(each), strict=True)) for each in windows]
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    table = [
        [sum(map(math.prod, zip(place, strides, strict=True))) for place in itertools.product(*window)]
        for window in itertools.product(*taps)
    ]
    places, count = torch.tensor(table).flatten(), len(table[0])
    tap = x.flatten(-len(sizes)).index_select(-1, places).unflatten(-1, (-1, count)).argmax(-1)
    chosen = places.index_select(0, (tap + torch.arange(len(table)) * count).flatten())
    return chosen.reshape(*x.shape[: -len(sizes)], *map(len, windows))


def _with_indices(axes: int) -> None:
    def has_indices(node: Any) -> bool:
        return not has_no_indices(node)

    @decomposes(getattr(aten, f"max_pool{axes}d_with_indices").default, when=has_indices)
    def pool(x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
        values = getattr(aten, f"max_pool{axes}d")(x, *settings)
        return values, _where_greatest(x, pool_windows(x.shape[-axes:], values.shape[-axes:], *settings[:4]))

    @decomposes(adaptive := getattr(aten, f"adaptive_max_pool{axes}d").default, when=has_indices)
    def adaptive_pool(x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
        return adaptive(x, sizes)[0], _where_greatest(x, adaptive_windows(x.shape[-axes:], per_axis(sizes, axes)))


for _axes in (1, 2, 3):
    _with_indices(_axes)
