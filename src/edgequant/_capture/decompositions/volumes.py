"""Convolutions and pools with three spatial axes, in terms of those with two."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from edgequant._ops.windows import per_axis
from edgequant._torch import aten

from .registry import decomposes

Pool = Callable[[Tensor], Tensor]


@decomposes(aten.conv3d.default, aten.conv3d.padding)
def conv3d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, *rest: Any) -> Tensor:
    """The planes that a window spans become channels, and its places along the depth become the batch."""
    if x.ndim == 4:
        return conv3d(x[None], weight, bias, stride, padding, *rest)[0]
    stride, dilation, groups = per_axis(stride, 3), per_axis(rest[0], 3), rest[1]
    reach = (weight.shape[2] - 1) * dilation[0]
    if isinstance(padding, str):
        ends = (reach // 2, reach - reach // 2) if padding == "same" else (0, 0)
    else:
        depth, *padding = per_axis(padding, 3)
        ends = depth, depth
    x = F.pad(x, (0, 0, 0, 0, *ends)) if any(ends) else x
    planes = _planes(x, reach, stride[0], dilation[0])
    result = F.conv2d(planes, weight.flatten(1, 2), bias, stride[1:], padding, dilation[1:], groups)
    return result.unflatten(0, (len(x), -1)).transpose(1, 2)


@decomposes(aten.conv_transpose3d.input)
def conv_transpose3d(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """Likewise, once planes of zeros stand between those of the input."""
    if x.ndim == 4:
        return conv_transpose3d(x[None], weight, bias, *geometry)[0]
    stride, padding, extra, dilation = (per_axis(each, 3) for each in (*geometry[:3], geometry[4]))
    reach = (weight.shape[2] - 1) * dilation[0]
    if stride[0] > 1:
        spread = F.pad(x.reshape(-1, x.shape[2], 1, x.shape[3:].numel()), (0, 0, 0, stride[0] - 1))
        x = spread.reshape(*x.shape[:2], -1, *x.shape[3:])
    x = F.pad(x, (0, 0, 0, 0, reach - padding[0], reach - padding[0] + extra[0] - stride[0] + 1))
    planar = stride[1:], padding[1:], extra[1:], geometry[3], dilation[1:]
    stacked = weight.flip(2).transpose(1, 2).flatten(0, 1)
    result = F.conv_transpose2d(_planes(x, reach, 1, dilation[0]), stacked, bias, *planar)
    return result.unflatten(0, (len(x), -1)).transpose(1, 2)


def _planes(x: Tensor, reach: int, stride: int, dilation: int) -> Tensor:
    taps = [x[:, :, at : x.shape[2] - reach + at : stride] for at in range(0, reach + 1, dilation)]
    return torch.stack([tap.transpose(1, 2).flatten(0, 1) for tap in taps], 2).flatten(1, 2)


def _in_turn(x: Tensor, of_planes: Pool, along_depth: Pool) -> Tensor:
    planes = of_planes(x.reshape(1, -1, *x.shape[-2:]))
    pooled = along_depth(planes.reshape(1, -1, x.shape[-3], planes.shape[-2:].numel()))
    return pooled.reshape(*x.shape[:-3], -1, *planes.shape[-2:])


def _windowed(x: Tensor, pool: Callable[..., Tensor], *settings: Any) -> Tensor:
    """`settings` are the kernel, the stride, the padding and any dilation."""
    settings = tuple(per_axis(setting or settings[0], 3) for setting in settings)
    planes = [setting[1:] for setting in settings]
    depth = [(setting[0], idle) for setting, idle in zip(settings, (1, 1, 0, 1), strict=False)]
    return _in_turn(x, lambda y: pool(y, *planes), lambda y: pool(y, *depth))


@decomposes(aten.max_pool3d.default)
def max_pool3d(x: Tensor, *settings: Any) -> Tensor:
    return _windowed(x, lambda *given: aten.max_pool2d(*given, settings[-1]), *settings[:-1])


@decomposes(aten.avg_pool3d.default)
def avg_pool3d(x: Tensor, kernel: Any, stride: Any, padding: Any, ceil: bool, counts: bool, divisor: Any) -> Tensor:
    pooled = _windowed(x, lambda *given: aten.avg_pool2d(*given, ceil, counts, divisor and 1), kernel, stride, padding)
    return pooled / divisor if divisor else pooled


@decomposes(aten.adaptive_avg_pool3d.default, when=lambda node: set(node.args[1]) != {1})
def adaptive_avg_pool3d(x: Tensor, sizes: list[int]) -> Tensor:
    pool = aten.adaptive_avg_pool2d.default
    return _in_turn(x, lambda y: pool(y, sizes[1:]), lambda y: pool(y, [sizes[0], y.shape[-1]]))
