"""Norms and their relatives. Squares and inverse roots span too much for 8 bits, so most are wide."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgequant._ops import Unsupported
from edgequant._torch import aten

from .registry import decomposes

Axes = Sequence[int] | int | None
_WIDE_TOKEN = 128


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int] | None = None) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape or weight.shape)
    return x if bias is None else x + bias.reshape(shape or bias.shape)


def _channels(x: Tensor) -> list[int]:
    return [-1, *[1] * (x.ndim - 2)]


def _unit_power(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    """x / sqrt(mean(x * x) + eps), after a rough first division whose own error cancels.

    One token can be a hundred times another, and 16 bits cannot hold the squares of both. Nor can they if one
    channel of a wide token is hundreds of times its mean, so there the peak has a part in the first divisor.
    """
    size = (sizes := x.abs()).mean(tuple(axes), keepdim=True)
    if list(axes) == [-1] and x.shape[-1] >= _WIDE_TOKEN:
        size = size + sizes.amax(-1, keepdim=True) * (2 / math.sqrt(x.shape[-1]))
    root = (size + max(math.sqrt(eps), 1e-9)).rsqrt()
    gain = root * root
    rough, slack = x * gain, gain * math.sqrt(eps)
    return rough * ((rough * rough).mean(tuple(axes), keepdim=True) + slack * slack).rsqrt()


def _standardize(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    return _unit_power(x - x.mean(tuple(axes), keepdim=True), axes, eps)


@decomposes(aten.batch_norm.default, when=lambda node: node.args[3] is None, wide=True, inference_only=True)
def batch_norm_without_statistics(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
    return _affine(_standardize(x, (0, *range(2, x.ndim)), rest[4]), weight, bias, _channels(x))


@decomposes(aten.batch_norm.default, always=True, inference_only=True)
def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Tensor:
    if training:
        raise Unsupported("it uses the statistics of each batch; call model.eval() before exporting")
    scale = (variance + rest[1]).rsqrt() * (1 if weight is None else weight)
    return _affine(x, scale, (0 if bias is None else bias) - mean * scale, _channels(x))


@decomposes(aten._native_batch_norm_legit_no_training.default, always=True, inference_only=True)
def functional_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> tuple:
    return batch_norm(x, weight, bias, mean, variance, False, *rest), mean, variance


@decomposes(aten._native_batch_norm_legit_functional.default, always=True, inference_only=True)
def updating_batch_norm(*given: Any) -> tuple:
    return batch_norm(*given), *given[3:5] * 2


@decomposes(aten.layer_norm.default, wide=True)
def layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float, *_: Any) -> Tensor:
    return _affine(_standardize(x, range(-len(shape), 0), eps), weight, bias)


@decomposes(aten.rms_norm.default, wide=True)
def rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    return _affine(
        _unit_power(x, range(-len(shape), 0), torch.finfo(x.dtype).eps if eps is None else eps), weight, None
    )


@decomposes(aten.group_norm.default, wide=True)
def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, *_: Any) -> Tensor:
    # Channels stay apart from positions, so that channels-last data need not move.
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, -1)
    return _affine(_standardize(grouped, (2, 3), eps).reshape(x.shape), weight, bias, _channels(x))


@decomposes(aten.instance_norm.default, wide=True)
def instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, *rest: Any) -> Tensor:
    if not own:
        return batch_norm(x, weight, bias, mean, variance, False, *rest)
    return _affine(_standardize(x, range(2, x.ndim), rest[1]), weight, bias, _channels(x))


@decomposes(aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim, wide=True)
def vector_norm(x: Tensor, order: float | None, axes: Any, keep: bool, *_: Any) -> Tensor:
    axes = axes or list(range(x.ndim))
    if order == math.inf:
        return x.abs().amax(axes, keep)
    if order == 1:
        return x.abs().sum(axes, keep)
    if order not in (2, None):
        raise Unsupported("only the 1, 2 and infinity norms are supported")
    return (x * x).sum(axes, keep).sqrt()


@decomposes(aten.var.correction, wide=True)
def variance(x: Tensor, axes: Any, correction: float | None, keep: bool) -> Tensor:
    axes = axes or list(range(x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    centred = x - x.mean(axes, keepdim=True)
    return (centred * centred).mean(axes, keep) * (count / (count - (1 if correction is None else correction)))


decomposes(aten.std.correction, wide=True)(lambda *given: variance(*given).sqrt())
decomposes(aten.var_mean.correction, wide=True)(
    lambda x, axes, c, keep: (variance(x, axes, c, keep), x.mean(axes, keep))
)
decomposes(aten.std_mean.correction, wide=True)(
    lambda x, axes, c, keep: (variance(x, axes, c, keep).sqrt(), x.mean(axes, keep))
)


@decomposes(aten.cosine_similarity.default, wide=True)
def cosine_similarity(a: Tensor, b: Tensor, axis: int, eps: float) -> Tensor:
    a, b = (x / x.norm(2, axis, True).clamp(min=eps) for x in torch.broadcast_tensors(a, b))
    return (a * b).sum(axis)


@decomposes(aten.cdist.default, wide=True)
def distances(a: Tensor, b: Tensor, order: float, *_: Any) -> Tensor:
    return vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, [-1], False)


@decomposes(aten.logsumexp.default, wide=True)
def logsumexp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    top = x.amax(axes, keepdim=True)
    result = top + (x - top).exp().sum(axes, keepdim=True).log()
    return result if keep else result.squeeze(axes)


@decomposes(aten.log_softmax.int, aten._log_softmax.default, wide=True)
def log_softmax(x: Tensor, axis: int, *_: Any) -> Tensor:
    below_top = x - x.amax(axis, keepdim=True)
    return below_top - below_top.exp().sum(axis, keepdim=True).log()
