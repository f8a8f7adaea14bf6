"""Matrix products and reductions in their rarer spellings, and attention."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._ops import is_float
from edgequant._torch import aten

from .registry import decomposes


@decomposes(aten.linear.default)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = x @ (weight if weight.ndim == 1 else weight.t())
    return product if bias is None else product + bias


@decomposes(aten.addmm.default, always=True)
@decomposes(aten.baddbmm.default)
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    return (a @ b) * alpha + bias * beta if beta else (a @ b) * alpha


@decomposes(aten.matmul.default, aten.mv.default, aten.dot.default)
def product_with_a_vector(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b.unsqueeze(-1)).squeeze(-1) if b.ndim == 1 else (a.unsqueeze(0) @ b).squeeze(-2)


@decomposes(aten.convolution.default, always=True)
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = geometry
    if transposed:
        function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[weight.ndim - 3]
        return function(x, weight, bias, stride, padding, extra, groups, dilation)
    return (F.conv1d, F.conv2d, F.conv3d)[weight.ndim - 3](x, weight, bias, stride, padding, dilation, groups)


@decomposes(aten.bilinear.default)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear((a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


def _by_halves(join: Callable[[Tensor, Tensor], Tensor], x: Tensor, axes: Any = None, keep: bool = False) -> Tensor:
    """For reductions that no runtime has, as of plain integers: halves are joined until one entry is left."""
    axes = axes or list(range(x.ndim))
    for axis in axes:
        while (size := x.shape[axis]) > 1:
            low, high, *odd = x.split(size // 2, axis)
            x = torch.cat([join(low, high), *odd], axis)
    return x if keep else x.squeeze(axes)


def _converts(node: fx.Node) -> bool:
    return is_float(node) and node.kwargs.get("dtype") is not None


decomposes(aten.mean.dim, aten.mean.default, when=_converts, always=True)(lambda x, *rest: x.float().mean(*rest[:-1]))
decomposes(aten.sum.dim_IntList, aten.sum.default, when=_converts, always=True)(
    lambda x, *rest: x.float().sum(*rest[:-1])
)
decomposes(aten.prod.default)(lambda x, _: _by_halves(torch.mul, x.flatten()))


@decomposes(aten.sum.dim_IntList, aten.sum.default)
def integer_sum(x: Tensor, *given: Any) -> Tensor:
    return _by_halves(torch.add, x.long(), *given[:-1]).to(given[-1] or torch.int64)


decomposes(aten.amax.default, aten.max.default)(lambda x, *rest: _by_halves(torch.maximum, x.long(), *rest).to(x.dtype))
decomposes(aten.amin.default, aten.min.default)(lambda x, *rest: _by_halves(torch.minimum, x.long(), *rest).to(x.dtype))
decomposes(aten.prod.dim_int)(lambda x, axis, keep, _: _by_halves(torch.mul, x, [axis], keep))


@decomposes(aten.cumsum.default)
def cumsum(x: Tensor, axis: int, dtype: torch.dtype | None) -> Tensor:
    """Each step adds the sums so far, shifted twice as far as in the step before."""
    x, shift = x if x.is_floating_point() else x.long(), 1
    while shift < x.shape[axis]:
        earlier = x.narrow(axis, 0, x.shape[axis] - shift)
        x, shift = x + torch.cat([torch.zeros_like(x.narrow(axis, 0, shift)), earlier], axis), shift * 2
    return x.to(dtype or x.dtype)


@decomposes(aten.scaled_dot_product_attention.default, needs="matmul")
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool, *options: Any
) -> Tensor:
    scale, grouped = options
    if grouped:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = scores.softmax(-1)
    return (F.dropout(weights, dropout) if dropout else weights) @ value
