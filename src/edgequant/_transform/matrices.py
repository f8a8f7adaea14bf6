"""Every weighted operator as one matrix product for each of its groups."""

import math

import torch

from edgequant._ops import Weighted, shape_of


def to_matrix(call: Weighted, weight: torch.Tensor) -> torch.Tensor:
    """[groups, outputs, taps, input channels], from the call's own arrangement."""
    grouped = weight.reshape(call.groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
    return grouped.permute(0, 2, 3, 1) if call.roles.channel_axis else grouped.transpose(2, 3)


def from_matrix(call: Weighted, matrix: torch.Tensor) -> torch.Tensor:
    """The way back. The taps and the input channels may be one axis."""
    shape = shape_of(call.weight)
    matrix = matrix.reshape(*matrix.shape[:2], math.prod(shape[2:]), -1)
    grouped = matrix.permute(0, 3, 1, 2) if call.roles.channel_axis else matrix.transpose(2, 3)
    return grouped.reshape(shape).contiguous()


def positions(call: Weighted, values: torch.Tensor) -> torch.Tensor:
    """A call's stacked input or result as [samples, *places, channels]."""
    return values.reshape(-1, *values.shape[call.axis :]).movedim(1, -1)


def patches(call: Weighted, x: torch.Tensor, result_shape: torch.Size, rows: torch.Tensor) -> torch.Tensor:
    """[rows, taps, channels]: what the weight meets at some positions of the result, which `rows` number in order.

    `x` and the result are arranged by `positions`.
    """
    kernel, sizes = shape_of(call.weight)[2:], x.shape[1:-1]
    index = (rows // math.prod(result_shape[1:-1]))[:, None]
    inside = torch.ones_like(index, dtype=torch.bool)
    for axis, (taps, size) in enumerate(zip(kernel, sizes, strict=True)):
        place = (rows // math.prod(result_shape[axis + 2 : -1]) % result_shape[axis + 1])[:, None]
        stride, before = call.attrs["stride"][axis], call.attrs["padding"][axis][0]
        offsets = torch.arange(taps, device=rows.device) * call.attrs["dilation"][axis] - before
        if call.roles.channel_axis:  # A transposed convolution.
            source, exists = (place - offsets) // stride, (place - offsets) % stride == 0
        else:
            source, exists = place * stride + offsets, True
        exists = (source >= 0) & (source < size) & exists
        index = (index[:, :, None] * size + source.clamp(0, size - 1)[:, None]).flatten(1)
        inside = (inside[:, :, None] & exists[:, None]).flatten(1)
    found = x.reshape(-1, x.shape[-1]).index_select(0, index.flatten())
    return found.index_fill_(0, inside.logical_not().flatten().nonzero()[:, 0], 0).unflatten(0, index.shape)
