"""Pools and resizes that no kernel computes as torch does."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from edgequant._ops import Unsupported
from edgequant._ops.windows import per_axis
from edgequant._torch import aten

from .registry import decomposes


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


for _name, _axes in (("linear1d", 1), ("bilinear2d", 2), ("bicubic2d", 2)):
    _separable(getattr(aten, f"upsample_{_name}").vec, _axes)
_separable(aten._upsample_bilinear2d_aa.vec, 2)
_separable(aten._upsample_bicubic2d_aa.vec, 2)
_separable(aten.adaptive_avg_pool1d.default, 1)
_separable(aten.adaptive_avg_pool2d.default, 2)


def _nearest(overload: Any, axes: int) -> None:
    @decomposes(overload)
    def pick(x: Tensor, *rest: Any) -> Tensor:
        width = x.shape[-1]
        places = overload(torch.arange(x.shape[-axes:].numel()).double().reshape(1, 1, *x.shape[-axes:]), *rest).long()
        if axes == 2:
            x = x.index_select(-2, places[0, 0, :, 0] // width)
        return x.index_select(-1, places.reshape(-1, places.shape[-1])[0] % width)


for _axes in (1, 2):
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


def _maximum_over(x: Tensor, axis: int, taps: list[list[int]]) -> Tensor:
    """`taps` has, for each position in the window, the index that each result reads."""
    parts = [x.index_select(axis, torch.tensor(indices)) for indices in taps]
    for part in parts[1:]:
        parts[0] = torch.maximum(parts[0], part)
    return parts[0]


def _dilated_max_pool(overload: Any, axes: int) -> None:
    @decomposes(overload)
    def pool(x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Tensor:
        result = overload(x, kernel, stride, padding, dilation, ceil).shape
        kernel, stride, padding, dilation = (per_axis(v, axes) for v in (kernel, stride or kernel, padding, dilation))
        for axis in range(-axes, 0):
            starts = [i * stride[axis] - padding[axis] for i in range(result[axis])]
            spans = [range(start, start + kernel[axis] * dilation[axis], dilation[axis]) for start in starts]
            x = _maximum_over(x, axis, _taps([[i for i in span if 0 <= i < x.shape[axis]] for span in spans]))
        return x


def _taps(windows: list[Any]) -> list[list[int]]:
    """A window shorter than the longest reads its last index again."""
    if not all(windows):
        raise Unsupported("one of its windows holds only padding")
    return [[window[min(tap, len(window) - 1)] for window in windows] for tap in range(max(map(len, windows)))]


_dilated_max_pool(aten.max_pool1d.default, 1)
_dilated_max_pool(aten.max_pool2d.default, 2)


def _no_indices(node: Any) -> bool:
    return all(user.args[1] == 0 or not user.users for user in node.users)


@decomposes(aten.adaptive_max_pool1d.default, aten.adaptive_max_pool2d.default, when=_no_indices)
def adaptive_max_pool(x: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    lengths = x.shape[-len(sizes) :]
    if all(length % size == 0 for length, size in zip(lengths, sizes, strict=True)):
        kernel = [length // size for length, size in zip(lengths, sizes, strict=True)]
        x = (F.max_pool1d if len(sizes) == 1 else F.max_pool2d)(x, kernel)
        return x, x
    for axis in range(-len(sizes), 0):
        n, size = lengths[axis], sizes[axis]
        x = _maximum_over(x, axis, _taps([range(i * n // size, -(-(i + 1) * n // size)) for i in range(size)]))
    return x, x


decomposes(aten.max_pool2d_with_indices.default, when=_no_indices)(lambda *given: (aten.max_pool2d(*given),) * 2)
decomposes(aten.max_pool1d_with_indices.default, when=_no_indices)(lambda *given: (aten.max_pool1d(*given),) * 2)
