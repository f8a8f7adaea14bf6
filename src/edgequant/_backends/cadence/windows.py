"""Convolutions in terms of simpler ones, for integers and floats alike."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Sides = Sequence[tuple[int, int]]


def padded(x: Tensor, sides: Sides, fill: float) -> Tensor:
    """Along the last axes. A negative width cuts."""
    return F.pad(x, [width for pair in reversed(sides) for width in pair], value=fill) if any(map(any, sides)) else x


def untransposed(
    x: Tensor, weight: Tensor, stride: Sequence[int], crops: Sides, dilation: Sequence[int], groups: int, fill: int = 0
) -> tuple[Tensor, Tensor, Sides]:
    """The input, weight and padding with which a convolution of stride 1 gives what a transposed one does."""
    for axis, step in enumerate(stride, x.ndim - len(stride)):
        if step > 1:
            gaps = [(0, step - 1), *[(0, 0)] * (x.ndim - axis - 1)]
            x = padded(x.unsqueeze(axis + 1), gaps, fill).flatten(axis, axis + 1)
    reaches = (step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True))
    sides = [
        (reach - before, reach - after - (step - 1))
        for reach, (before, after), step in zip(reaches, crops, stride, strict=True)
    ]
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return x, weight.flip(list(range(2, weight.ndim))), sides


def by_products(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    sides: Sides,
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """A float convolution, which no library registers, as one matrix product for each position of its kernel."""
    x, kernel = padded(x, sides, 0.0), weight.shape[2:]
    lengths = x.shape[-len(kernel) :]
    sizes = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(lengths, kernel, stride, dilation, strict=True)]
    total = None
    for index, position in enumerate(itertools.product(*map(range, kernel))):
        cuts = (
            slice(at * d, at * d + (n - 1) * s + 1, s)
            for at, n, s, d in zip(position, sizes, stride, dilation, strict=True)
        )
        region: Any = ..., *cuts
        window = x[region].reshape(-1, groups, weight.shape[1], torch.Size(sizes).numel())
        product = weight.flatten(2)[:, :, index].unflatten(0, (groups, -1)) @ window
        total = product if total is None else total + product
    assert total is not None
    y = total.reshape(*x.shape[: -len(kernel) - 1], -1, *sizes)
    return y if bias is None else y + bias.reshape(-1, *[1] * len(kernel))
