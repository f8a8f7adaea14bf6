"""Runs that stand for the samples too rare to be in the calibration data.

Where the size of samples has a long tail, as loudness has, the few largest hold most of the signal, and they will be
clipped. No choice of a hundred shows that. So the tail is extended as a log-normal one, and real runs are scaled to it.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import fx

from edgequant._capture import run_stacked

from .quality import Run

# The largest of a thousand samples, the next 3 and the next 8: the share of all that each is, and that are larger.
_STRATA = ((0.001, 0.0005), (0.003, 0.0022), (0.008, 0.007))
# A normal tail falls faster than a log-normal one, and has a slope below this. A longer one is extended with its
# slope a quarter steeper, which is how well that is known, and to the giant that decides one set of 400 in 250.
_LONG_SLOPE, _STEEPER, _UNLUCKY = 0.6, 1.25, (0.0025, 0.00001)
_FEWEST_RUNS = 12
_BEYOND = 1.25  # Ranges have about so much to spare, or clip little there.


class Rare(NamedTuple):
    run: Run
    share: float  # Of all samples, for which it stands.


def sizes_of(runs: Sequence[Run]) -> tuple[np.ndarray, list[int]]:
    """Each run's peak over the typical run's, in whichever input that is greatest; and the inputs whose peaks vary."""
    peaks = np.array([[np.abs(x).max(initial=0) * (x.dtype.kind == "f") for x in run.inputs] for run in runs], float)
    typical = np.median(peaks, 0)
    varying = np.flatnonzero((typical > 0) & np.isfinite(peaks).all(0) & (peaks.max(0) > typical))
    return (peaks[:, varying] / typical[varying]).max(1, initial=0), varying.tolist()


def rare_runs(module: fx.GraphModule, runs: Sequence[Run], each: int) -> list[Rare]:
    """`each` for every stratum that lies beyond the runs, with the float graph's outputs. Often there is none."""
    (sizes, scalable), normal = sizes_of(runs), NormalDist()
    if len(runs) < _FEWEST_RUNS or not scalable:
        return []
    largest = np.argsort(-sizes)[: max(len(runs) // 4, 6)]
    scores = [normal.inv_cdf(1 - (rank + 0.5) / len(runs)) for rank in range(len(largest))]
    slope, start = np.polyfit(scores, np.log(sizes[largest]), 1)
    found = []
    strata, stretch = ((*_STRATA, _UNLUCKY), _STEEPER) if slope > _LONG_SLOPE else (_STRATA, 1.0)
    for share, larger in strata:
        size = np.exp(start + slope * (np.mean(scores) + stretch * (normal.inv_cdf(1 - larger) - np.mean(scores))))
        for index in largest[:each] if size > _BEYOND * sizes.max() else ():
            factor = np.float32(size / sizes[index])
            inputs = [torch.tensor(x * factor if n in scalable else x)[None] for n, x in enumerate(runs[index].inputs)]
            run = Run.of(inputs, run_stacked(module, inputs), 0)
            if all(np.isfinite(output).all() for output in run.outputs):
                found.append(Rare(run, share / each))
    return found
