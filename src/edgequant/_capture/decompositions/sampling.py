"""Reading an image at places, or with a kernel, that depend on the input."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._ops import Unsupported, read
from edgequant._ops.windows import per_axis
from edgequant._torch import aten

from .registry import decomposes

_BILINEAR, _NEAREST = range(2)
_ZEROS, _BORDER = range(2)


@decomposes(
    aten.grid_sampler.default, aten.grid_sampler_2d.default, wide="a place between pixels needs more than 8 bits"
)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    """The image gets a frame of zeros, and places beyond that are brought onto it."""
    if x.ndim != 4 or mode not in (_BILINEAR, _NEAREST) or padding not in (_ZEROS, _BORDER):
        raise Unsupported("it samples only images, bilinear or nearest, with padding of zeros or the border")
    batch, channels, height, width = x.shape
    sizes, frame = torch.tensor([float(width), float(height)]), float(padding == _ZEROS)
    places = grid * ((sizes - int(corners)) / 2) + (sizes - 1) / 2
    places = torch.minimum(places.clamp(min=-frame), sizes - 1 + frame)
    whole = places.floor() if mode == _BILINEAR else places.round()
    columns, rows = torch.minimum(whole.long().clamp(min=-1), sizes.long()).unbind(-1)
    pixels = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 2, 1, 2))
    stride = pixels.shape[2]
    first = (torch.arange(batch) * pixels.shape[1] * stride + stride + 1)[:, None, None] + rows * stride + columns

    def at(offset: int) -> Tensor:
        return pixels.flatten(0, 2).index_select(0, (first + offset).flatten()).reshape(*first.shape, channels)

    if mode == _NEAREST:
        return at(0).permute(0, 3, 1, 2)
    across, down = (places - whole).chunk(2, -1)
    return at(0).lerp(at(1), across).lerp(at(stride).lerp(at(stride + 1), across), down).permute(0, 3, 1, 2)


def _is_computed(node: fx.Node) -> bool:
    return (call := read(node)) is not None and not call.is_stored


_CONVS = aten.conv1d.default, aten.conv2d.default, aten.conv1d.padding, aten.conv2d.padding


@decomposes(*_CONVS, when=_is_computed, needs="matmul")
def computed_conv(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """Each group's kernels times its patches."""
    if x.ndim < weight.ndim:
        return computed_conv(x[None], weight, bias, *geometry)[0]
    stride, padding, dilation, groups = geometry
    kernel, axes = weight.shape[2:], weight.ndim - 2
    shape = (F.conv1d, F.conv2d)[axes - 1](x, weight, None, *geometry).shape
    stride, dilation = per_axis(stride, axes), per_axis(dilation, axes)
    if isinstance(padding, str):
        totals = [step * (size - 1) * (padding == "same") for size, step in zip(kernel, dilation, strict=True)]
    else:
        totals = [2 * width for width in per_axis(padding, axes)]
    x = (
        F.pad(x, [side for total in reversed(totals) for side in (total // 2, total - total // 2)])
        if any(totals)
        else x
    )
    unit = (1,) * (2 - axes)
    patches = F.unfold(x.reshape(*x.shape[:2], *unit, *x.shape[2:]), unit + kernel, unit + dilation, 0, unit + stride)
    kernels = weight.reshape(1, groups, -1, math.prod(weight.shape[1:]))
    result = (kernels @ patches.reshape(len(x), groups, kernels.shape[-1], -1)).reshape(shape)
    return result if bias is None else result + bias.reshape(-1, *[1] * axes)
