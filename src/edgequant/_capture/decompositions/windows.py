"""Pools and resizes that no kernel computes as torch does."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from edgequant._ops import Unsupported
from edgequant._ops.windows import per_axis
from edgequant._torch import aten

from .registry import decomposes

Windows = Sequence[Sequence[int]]  # Along one axis, the indices that each result reads.


def separably(x: Tensor, axes: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """A linear map that treats each of the last axes alone, as one matrix product an axis.

    The matrices are read off the function itself, so they follow every rule of torch's sampling.
    """
    sizes = x.shape[-axes:]
    for axis in range(-axes, 0):
        size = sizes[axis]
        impulses = torch.eye(size).reshape(size, 1, *(size if a == axis else 1 for a in range(-axes, 0)))
        responses = function(impulses.expand(size, 1, *sizes)).movedim(axis, 1)
        matrix = responses.reshape(size, responses.shape[1], -1)[:, :, 0]
        x = F.linear(x.transpose(axis, -1), matrix.t()).transpose(axis, -1)
    return x


def _separable(overload: Any, axes: int) -> None:
    decomposes(overload)(lambda x, *rest: separably(x, axes, lambda impulses: overload(impulses, *rest)))


for _name, _axes in (("linear1d", 1), ("bilinear2d", 2), ("bicubic2d", 2), ("trilinear3d", 3)):
    _separable(getattr(aten, f"upsample_{_name}").vec, _axes)
_separable(aten._upsample_bilinear2d_aa.vec, 2)
_separable(aten._upsample_bicubic2d_aa.vec, 2)
_separable(aten.adaptive_avg_pool1d.default, 1)
_separable(aten.adaptive_avg_pool2d.default, 2)


def _nearest(overload: Any, axes: int) -> None:
    @decomposes(overload)
    def pick(x: Tensor, *rest: Any) -> Tensor:
        sizes = x.shape[-axes:]
        places = overload(torch.arange(sizes.numel()).double().reshape(1, 1, *sizes), *rest).long()
        for axis in range(-axes, 0):
            line = places.movedim(axis, 0).flatten(1)[:, 0]
            x = x.index_select(axis, line // sizes[axes + axis + 1 :].numel() % sizes[axis])
        return x


for _axes in (1, 2, 3):
    _nearest(getattr(aten, f"upsample_nearest{_axes}d").vec, _axes)
    _nearest(getattr(aten, f"_upsample_nearest_exact{_axes}d").vec, _axes)


@decomposes(aten.avg_pool2d.default)
def avg_pool_with_divisor(
    x: Tensor, kernel: Any, stride: Any, padding: Any, ceil: bool, _: bool, divisor: int
) -> Tensor:
    kernel, stride = per_axis(kernel, 2), per_axis(stride or kernel, 2)
    result = F.avg_pool2d(x, kernel, stride, padding, ceil).shape
    padded = _pad_to_fit(x, result, kernel, stride, per_axis(padding, 2), 0.0)
    return F.avg_pool2d(padded, kernel, stride) * (kernel[0] * kernel[1] / divisor)


def _pad_to_fit(x: Tensor, result: torch.Size, spans: Any, stride: Any, padding: Any, value: float) -> Tensor:
    widths: list[int] = []
    for axis in range(-1, -len(spans) - 1, -1):
        needed = (result[axis] - 1) * stride[axis] + spans[axis]
        widths += [padding[axis], needed - x.shape[axis] - padding[axis]]
    return F.pad(x, widths, value=value)


def pool_windows(lengths: Sequence[int], counts: Sequence[int], *settings: Any) -> list[Windows]:
    """For each axis, from the kernel, the stride, the padding and the dilation."""
    settings = tuple(per_axis(setting or settings[0], len(lengths)) for setting in settings)
    return [
        [
            [at for at in range(start, start + kernel * dilation, dilation) if 0 <= at < length]
            for start in range(-padding, count * stride - padding, stride)
        ]
        for length, count, kernel, stride, padding, dilation in zip(lengths, counts, *settings, strict=True)
    ]


def adaptive_windows(lengths: Sequence[int], counts: Sequence[int]) -> list[Windows]:
    return [
        [range(at * length // count, -(-(at + 1) * length // count)) for at in range(count)]
        for length, count in zip(lengths, counts, strict=True)
    ]


def even_taps(windows: Windows) -> list[list[int]]:
    """For each place in a window, the index that each result reads. A short window reads its last index again."""
    if not all(windows):
        raise Unsupported("one of its windows holds only padding")
    return [[window[min(tap, len(window) - 1)] for window in windows] for tap in range(max(map(len, windows)))]


def _maximum_over(x: Tensor, windows: Sequence[Windows]) -> Tensor:
    for axis, each in enumerate(windows, -len(windows)):
        x = reduce(torch.maximum, [x.index_select(axis, torch.tensor(indices)) for indices in even_taps(each)])
    return x


def has_no_indices(node: Any) -> bool:
    return all(user.args[1] == 0 or not user.users for user in node.users)


def _max_pools(axes: int) -> None:
    plain = getattr(aten, f"max_pool{axes}d").default

    def dilated(x: Tensor, *settings: Any) -> Tensor:
        return _maximum_over(x, pool_windows(x.shape[-axes:], plain(x, *settings).shape[-axes:], *settings[:4]))

    @decomposes(getattr(aten, f"adaptive_max_pool{axes}d").default, when=has_no_indices)
    def adaptive(x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
        pairs = list(zip(x.shape[-axes:], per_axis(sizes, axes), strict=True))
        if all(length % size == 0 for length, size in pairs):
            x = plain(x, [length // size for length, size in pairs])
        else:
            x = _maximum_over(x, adaptive_windows(*zip(*pairs, strict=True)))
        return x, x

    with_indices = getattr(aten, f"max_pool{axes}d_with_indices").default
    decomposes(with_indices, when=has_no_indices)(lambda *given: (plain(*given),) * 2)
    if axes < 3:
        decomposes(plain)(dilated)


for _axes in (1, 2, 3):
    _max_pools(_axes)
