"""What the report says of one output, from its values in float and in the file."""

import math
from collections.abc import Sequence

import numpy as np

from edgequant._report import OutputQuality

from .quality import decibels
from .rare_runs import Rare
from .slices import drowned_slice

Arrays = Sequence[np.ndarray]  # One a run.
_RESAMPLES, _OUTSIDE = 1000, 2.5  # The percentage that an interval leaves out at each end.
_UNSEEN_DB = 3.0  # Over the root of the count: resampling a few runs cannot show what they all lack.


def quality(
    name: str, exact: Arrays, got: Arrays, judged: int = 0, rare: Sequence[Rare] = (), starts: Sequence[int] = ()
) -> OutputQuality:
    """The first `judged` runs give the figures, or all if that is 0. The last are those of `rare`.

    The runs between were fitted on, and so can only flatter: where they are worse, the judged ones were lucky.
    The steps of a stream are not independent: with `starts`, the runs from each of those on count as one.
    """
    powers = np.array([_powers(*pair) for pair in zip(exact, got, strict=True)])
    count = len(powers) - len(rare)
    (powers, rare_powers), exact, got = np.split(powers, [count]), exact[:count], got[:count]
    sets = {judged or count, count}
    intervals = sorted(
        pooled_interval(np.add.reduceat(powers[:size], [at for at in starts or range(size) if at < size]))
        for size in sets
    )
    figure, _, high = intervals[0]
    low = min(low for _, low, _ in intervals)

    def with_rare(level: float) -> float:
        signal, (rare_signal, rare_noise) = powers[:, 0].mean(), np.array([each.share for each in rare]) @ rare_powers
        return min(level, float(decibels(signal + rare_signal, signal / 10 ** (level / 10) + rare_noise)))

    agreement = agreement_interval = varying = drowned = None
    is_alike = all(array.shape == exact[0].shape for array in exact)
    if _are_scores(exact):
        agrees = [a.argmax(1) == b.argmax(1) for a, b in zip(exact, got, strict=True)]
        agreement, *ends = min(share_interval(np.concatenate(agrees[:size]).ravel()) for size in sets)
        agreement_interval = ends[0], ends[1]
    typical = float(decibels(*np.median(powers, 0)))
    if is_alike and exact[0].dtype.kind == "f" and exact[0].size:
        values, stored = np.stack(exact), np.stack(got)
        if count > 1:
            mean = values.mean(0, float)
            varying = float(decibels(sum(np.square(each - mean).sum() for each in values), powers[:, 1].sum()))
        if values.min() >= 0 and values.max() <= 1:  # A probability is small where its class is rare, to no harm.
            typical = max(typical, figure)
        else:
            drowned = drowned_slice(values, stored, float(decibels(*powers.sum(0))))
    return OutputQuality(
        name,
        figure,
        agreement,
        drowned,
        sqnr_interval=(with_rare(low), high),
        agreement_interval=agreement_interval,
        typical_db=typical,
        varying_db=varying,
        with_rare_db=with_rare(figure) if rare else None,
        is_constant=is_alike and count > 1 and all(np.array_equal(exact[0], other) for other in exact),
    )


def share_interval(hits: np.ndarray) -> tuple[float, float, float]:
    """The share that is true, and Wilson's 95% interval for it, which is not empty where all are."""
    share, weight = float(hits.mean()), 1.96**2 / len(hits)
    middle, half = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
    return share, max((middle - half) / (1 + weight), 0.0), min((middle + half) / (1 + weight), 1.0)


def _powers(exact: np.ndarray, got: np.ndarray) -> tuple[float, float]:
    """Of the signal and of the noise. A mask's infinities, where the file has them too, count for nothing."""
    exact = exact.astype(np.float64)
    counts = np.isfinite(exact) | (exact != got)
    return np.square(exact[counts]).sum(), np.square(exact[counts] - got[counts]).sum()


def pooled_interval(powers: np.ndarray) -> tuple[float, float, float]:
    """The SQNR of runs pooled, and its bootstrap interval."""
    count, figure = len(powers), float(decibels(*powers.sum(0)))
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    low, high = np.percentile(decibels(*(draws @ powers).T), [_OUTSIDE, 100 - _OUTSIDE])
    margin = _UNSEEN_DB / math.sqrt(count) if powers[:, 1].any() else 0.0
    return figure, min(float(low), figure) - margin, max(float(high), figure) + margin


def _are_scores(exact: Arrays) -> bool:
    """Floats of shape [batch, classes], among which one stands out. Features are rectified, saturated or normalized."""
    shape = exact[0].shape
    if exact[0].dtype.kind != "f" or len(shape) < 2 or shape[1] < 2 or any(size != 1 for size in shape[2:]):
        return False
    if any(array.shape[1:] != shape[1:] for array in exact):
        return False
    rows = np.concatenate(exact, dtype=np.float64).reshape(-1, shape[1])
    if np.allclose(rows.sum(1), 1, atol=1e-3):
        return True
    second, best = np.sort(rows, 1)[:, -2:].T
    norms = np.linalg.norm(rows, axis=1)
    is_normalized = len(rows) > 1 and np.ptp(norms) < 1e-3 * norms.max()
    return bool(np.median(best - second - rows.std(1) / 20) > 0 and (rows == 0).mean() < 0.1 and not is_normalized)
