"""Losses as outputs, such as an autoencoder's score for an anomaly."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from edgequant._ops import Unsupported
from edgequant._torch import aten

from .registry import decomposes

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, how: int, weight: Tensor | None = None) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses if how == _NONE else losses.mean() if how == _MEAN else losses.sum()


def _huber(x: Tensor, y: Tensor, edge: float) -> Tensor:
    size = (x - y).abs()
    inner = size.clamp(max=edge)
    return inner * (size - inner * 0.5)


decomposes(aten.mse_loss.default, wide=True)(lambda x, y, how: _reduced((x - y) ** 2, how))
decomposes(aten.huber_loss.default, wide=True)(lambda x, y, how, edge: _reduced(_huber(x, y, edge), how))
decomposes(aten.smooth_l1_loss.default, wide=True)(
    lambda x, y, how, edge: _reduced(_huber(x, y, edge) / edge if edge else (x - y).abs(), how)
)


@decomposes(aten.binary_cross_entropy.default, wide=True)
def binary_cross_entropy(p: Tensor, y: Tensor, weight: Tensor | None, how: int) -> Tensor:
    hit, miss = (each.clamp(min=1e-38).log() for each in (p, 1 - p))
    return _reduced((y - 1) * miss - y * hit, how, weight)


@decomposes(aten.binary_cross_entropy_with_logits.default, wide=True)
def binary_cross_entropy_with_logits(x: Tensor, y: Tensor, weight: Any, positive: Any, how: int) -> Tensor:
    return _reduced((1 - y) * x - F.logsigmoid(x) * (1 if positive is None else 1 + (positive - 1) * y), how, weight)


@decomposes(aten.nll_loss_nd.default, wide=True)
def nll_loss(x: Tensor, classes: Tensor, weight: Tensor | None, how: int, ignored: int) -> Tensor:
    counts, axis = classes != ignored, min(x.ndim - 1, 1)
    classes = torch.where(counts, classes, 0)
    shares = counts.float() if weight is None else torch.where(counts, weight[classes], 0.0)
    losses = -x.gather(axis, classes.unsqueeze(axis)).squeeze(axis) * shares
    return losses.sum() / shares.sum() if how == _MEAN else _reduced(losses, how)


@decomposes(aten.cross_entropy_loss.default, wide=True)
def cross_entropy(x: Tensor, y: Tensor, weight: Tensor | None, how: int, ignored: int, smoothing: float) -> Tensor:
    if smoothing or (weight is not None and y.is_floating_point()):
        raise Unsupported("it smooths its labels, or weighs soft ones")
    odds = x.log_softmax(axis := min(x.ndim - 1, 1))
    return _reduced(-(odds * y).sum(axis), how) if y.is_floating_point() else nll_loss(odds, y, weight, how, ignored)
