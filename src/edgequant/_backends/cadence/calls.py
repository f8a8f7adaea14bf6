"""Integer convolutions, products and pools, each in a form that one library registers and gets right."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgequant._numerics import QParams
from edgequant._numerics.fixed_point import fixed_point

from .forms import portable_max_pool
from .library import Fault, Library
from .windows import Sides, padded, untransposed

cadence: Any = torch.ops.cadence


def multiplier(ratio: float) -> tuple[int, int]:
    """Positive. The kernels negate it, and then divide by 1 << 31, which overflows to a negative number."""
    return fixed_point(float(np.float32(ratio)))


@dataclass(frozen=True)
class Convolution:
    """With the parameters of its input, weight and result."""

    library: Library
    x: QParams
    w: QParams
    y: QParams

    def plain(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        stride: Sequence[int],
        padding: Sides,
        dilation: Sequence[int],
        groups: int,
    ) -> Tensor:
        if x.ndim < weight.ndim:
            return self.plain(x[None], weight, bias, stride, padding, dilation, groups).squeeze(0)
        if weight.ndim == 3 and not self.library.has(cadence.quantized_conv1d_ncl.per_tensor):
            geometry = (1, *stride), ((0, 0), *padding), (1, *dilation), groups
            return self.plain(x.unsqueeze(2), weight.unsqueeze(2), bias, *geometry).squeeze(2)
        even = [max(min(sides), 0) for sides in padding]
        rest = [(before - both, after - both) for (before, after), both in zip(padding, even, strict=True)]
        x, settings = padded(x, rest, self.x.zero_point), (list(stride), even, list(dilation))
        if weight.ndim == 4 and 1 < groups < x.shape[1] and Fault.GROUPED_CONV in self.library.faults:
            parts = zip(x.chunk(groups, 1), weight.chunk(groups), bias.chunk(groups), strict=True)
            return torch.cat([self._kernel(*part, *settings, 1) for part in parts], 1)
        return self._kernel(x, weight, bias, *settings, groups)

    def transposed(self, x: Tensor, weight: Tensor, bias: Tensor, **attrs: Any) -> Tensor:
        stride, dilation, groups = attrs["stride"], attrs["dilation"], attrs["groups"]
        x, weight, sides = untransposed(x, weight, stride, attrs["padding"], dilation, groups, self.x.zero_point)
        return self.plain(x, weight, bias, [1] * len(stride), sides, dilation, groups)

    def of_ones(self, x: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sides) -> Tensor:
        """Every plane is a sample of one channel, so one window of ones serves them all."""
        planes, ones = x.reshape(-1, 1, *x.shape[-len(kernel) :]), torch.ones(1, 1, *kernel, dtype=torch.int8)
        return self.plain(planes, ones, torch.zeros(1, dtype=torch.int32), stride, padding, [1] * len(kernel), 1)

    def _kernel(self, x: Tensor, *given: Any) -> Tensor:
        sum_scale, y = self.x.scale * self.w.scale, self.y
        numbers: list[Any] = [self.w.zero_point, sum_scale, *multiplier(sum_scale / y.scale)]
        kernel = (cadence.quantized_conv1d_ncl if x.ndim == 3 else cadence.quantized_conv2d_nchw).per_tensor
        if not self.library.has(kernel):  # The other overload takes these numbers as tensors.
            kernel, types = kernel.overloadpacket.default, (torch.int32, torch.float32, torch.int32, torch.int32)
            numbers = [torch.full((1,), number, dtype=dtype) for number, dtype in zip(numbers, types, strict=True)]
        return kernel(x, *given, self.x.zero_point, *numbers[:2], y.scale, y.zero_point, *numbers[2:])


def matmul(a: Tensor, b: Tensor, given: Sequence[QParams], y: QParams, library: Library) -> Tensor:
    """The kernels step through both batches together, so each operand gets the whole of it."""
    (rows, depth), columns, (left, right) = a.shape[-2:], b.shape[-1], given
    if Fault.WIDE_MATMUL in library.faults and columns > rows * depth:
        return matmul(b.mT, a.mT, (right, left), y, library).mT
    batch, turns = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), Fault.PLAIN_MATMUL in library.faults
    a, b = (x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (a, b.mT if turns else b))
    bias, result = torch.zeros(columns, dtype=torch.int32), multiplier(left.scale * right.scale / y.scale)
    return cadence.quantized_matmul.default(a, left.zero_point, b, right.zero_point, bias, *result, y.zero_point, turns)


def pool_planes(library: Library, planes: Tensor, *geometry: Any) -> Tensor:
    if library.has(kernel := cadence.quantized_max_pool2d_nchw.default):
        return kernel(planes, *geometry, [1, 1], False)
    if library.has(kernel := cadence.quantized_max_pool2d_nhwc.default):  # A plane is an image of one channel.
        return kernel(planes.reshape(*planes.shape[1:], 1), *geometry, [1, 1], False)
    return portable_max_pool(planes, *geometry)
