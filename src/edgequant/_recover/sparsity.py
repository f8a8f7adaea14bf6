"""Weights with two zeros in every four input channels that give nearly what the whole ones do."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .metric import Metric

GROUP, _KEPT = 4, 2
_ROUNDS, _CHOOSING, _PULL = 16, 10, 0.5


def greatest_of_each_group(sizes: Tensor) -> Tensor:
    groups = sizes.unflatten(-1, (-1, GROUP))
    return torch.zeros_like(groups, dtype=torch.bool).scatter_(-1, groups.topk(_KEPT).indices, True).flatten(-2)


def sparse(weight: Tensor, metrics: Sequence[Metric], choose: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """For [1, columns, outputs]: the nearest weight by the metrics under a mask that `choose` gives, and that mask.

    It alternates between a free weight and a masked one, and pulls them together (ADMM; Boža, 2024).
    """
    size, solvers = torch.empty_like(weight[:, :, :1]), []
    for metric in metrics:
        moments = metric.factor @ metric.factor.mT
        size[:, metric.columns] = norms = moments.diagonal(dim1=1, dim2=2).sqrt()[..., None]
        moments = moments / norms / norms.mT
        moments.diagonal(dim1=1, dim2=2).add_(_PULL)
        solvers.append(torch.cholesky_inverse(torch.linalg.cholesky(moments)) * _PULL)
    wanted = weight * size
    free, gap = wanted.clone(), torch.zeros_like(wanted)
    for done in range(_ROUNDS):
        if done < _CHOOSING:
            mask = choose(free + gap)
        masked = (free + gap) * mask
        gap += free - masked
        for metric, solver in zip(metrics, solvers, strict=True):
            free[:, metric.columns] = wanted[:, metric.columns] + solver @ (masked - gap - wanted)[:, metric.columns]
    return (free + gap) * mask / size, mask
