"""Spellings that both of ExecuTorch's partitioners need.

ExecuTorch breaks many operators into several after they are quantized, with no Q/DQ pair between the parts, and then
leaves those to the CPU. Here such an operator is broken up first.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._capture.edits import replace_with
from edgequant._ops import Call, arguments, shape_of
from edgequant._torch import aten

_LARGEST = torch.finfo(torch.float32).max


def as_relu_or_hardtanh(call: Call) -> list[fx.Node]:
    """The only clamps that a partitioner fuses."""
    low, high = call.attrs["clamp"]
    if call.node.target in (aten.relu.default, aten.hardtanh.default):
        return []
    if (low, high) == (0, math.inf):
        return replace_with(call.node, aten.relu.default, *call.inputs)
    return replace_with(call.node, aten.hardtanh.default, *call.inputs, max(low, -_LARGEST), min(high, _LARGEST))


def as_linear(call: Call) -> list[fx.Node]:
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight.t().contiguous(), None if bias is None else bias.flatten())

    if call.node.target is aten.linear.default:
        return []
    return replace_with(call.node, linear, *call.inputs, call.weight, call.bias)


def same_as_padding(call: Call) -> list[fx.Node]:
    """A convolution with padding="same", whose far sides may get one more, or one without a batch axis."""
    x, weight, bias, stride, padding, dilation, groups = arguments(call.node)
    sides = call.attrs["padding"]
    convolve = F.conv1d if len(sides) == 1 else F.conv2d
    unbatched = x.meta["val"].ndim == len(sides) + 1

    def convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.unsqueeze(0) if unbatched else x
        is_even = all(before == after for before, after in sides)
        x = x if is_even else F.pad(x, [width for pair in reversed(sides) for width in pair])
        y = convolve(x, weight, bias, stride, [before * is_even for before, _ in sides], dilation, groups)
        return y.squeeze(0) if unbatched else y

    return replace_with(call.node, convolution, x, weight, bias) if unbatched or isinstance(padding, str) else []


def pooled_image(call: Call, pool: Callable[[Tensor], Tensor]) -> list[fx.Node]:
    """Any global pool, from one that takes an image with a batch axis and keeps all its axes."""
    (x,), shape, axes = call.inputs, shape_of(call.node), len(call.attrs["axes"])

    def pooled(x: Tensor) -> Tensor:
        image = x.unsqueeze(-2) if axes == 1 else x
        y = pool(image if image.ndim == 4 else image.unsqueeze(0))
        return y if len(shape) == 4 else y.reshape(-1, *shape[1:])

    return replace_with(call.node, pooled, x)


def without_cuts(call: Call) -> list[fx.Node]:
    """A pad's negative width becomes a slice."""
    widths = call.attrs["widths"]
    if min(map(min, widths)) >= 0:
        return []
    kept = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)
    added = [max(width, 0) for sides in reversed(widths) for width in sides]
    return replace_with(call.node, lambda x: F.pad(x[kept], added, value=call.attrs["value"]), *call.inputs)
