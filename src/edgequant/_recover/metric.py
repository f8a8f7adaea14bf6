"""How much a change to a weight changes its result, for the inputs that it gets."""

from dataclasses import dataclass

import torch

_STRIP = 384
_DAMPING, _DAMPING_A_COLUMN = 0.003, 0.25  # The latter counts by columns over rows: few rows say little.


@dataclass(frozen=True)
class Metric:
    """For some columns of a weight: a change e costs |factor.T @ e[columns]|^2, with `factor` lower triangular."""

    columns: torch.Tensor  # The strongest input comes last, and so is rounded first.
    factor: torch.Tensor

    def solve(self, right: torch.Tensor) -> torch.Tensor:
        half = torch.linalg.solve_triangular(self.factor, right, upper=False)
        return torch.linalg.solve_triangular(self.factor.mT, half, upper=True)


def metrics(x: torch.Tensor, taps: int, widest: int) -> list[tuple[Metric, torch.Tensor]]:
    """From [groups, rows, columns] inputs: a metric for each part of the columns, with that part of the inputs.

    The work grows with the square of a part's width, so a wide layer is split, between its channels.
    """
    columns = torch.arange(x.shape[2], device=x.device).reshape(taps, -1)
    power = x[:, :: x.shape[1] // 512 | 1].square().sum((0, 1))
    found = []
    for part in columns.chunk(-(-x.shape[2] // widest), 1):
        ordered = part.flatten()[power[part.flatten()].argsort()]
        inputs = x.gather(2, ordered.expand(*x.shape[:2], -1))
        found.append((Metric(ordered, _factor(inputs)), inputs))
    return found


def _factor(x: torch.Tensor) -> torch.Tensor:
    groups, rows, columns = x.shape
    moments = x.new_empty(groups, columns, columns)
    for start in range(0, columns, _STRIP):  # They are symmetric, so half of the products are enough.
        stop = start + _STRIP
        moments[:, start:stop, start:] = strip = x[:, :, start:stop].mT @ x[:, :, start:] / rows
        moments[:, stop:, start:stop] = strip[:, :, _STRIP:].mT
    power = moments.diagonal(dim1=1, dim2=2)
    typical = power.mean(1, keepdim=True)
    ridge = torch.where(typical > 1e-30, (power + typical) / 2, 1.0)  # A dead group is rounded to nearest.
    power += ridge * (_DAMPING + _DAMPING_A_COLUMN * columns / rows)
    factor, failed = torch.linalg.cholesky_ex(moments)
    return torch.where(failed[:, None, None] > 0, torch.diag_embed(power.sqrt()), factor) if failed.any() else factor
