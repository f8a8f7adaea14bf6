"""Parts of an output that its one scale is too coarse for."""

import numpy as np

from edgequant._report.report import SliceQuality

from .quality import sqnr_db

# A part is drowned if its values are so many times smaller than the rest's, and its SQNR is both poor and far lower.
DROWNED_RATIO, DROWNED_DB, _DROWNED_GAP_DB = 16.0, 20.0, 12.0
DEAD_RATIO = 1e6  # What is smaller still is a float's rounding, and no signal.
# Among many, a few channels are quiet by chance. On a short axis each is a quantity of its own, and must not be lost.
_LEAST_SHARE, _SHORT_AXIS, _LOST_DB = 0.1, 32, 6.0
_FEWEST_VALUES, _MOST_SHOWN = 8, 8


def drowned_slice(exact: np.ndarray, got: np.ndarray, whole_db: float) -> SliceQuality | None:
    """The worst, along any axis. The first axis of both arrays is the runs'."""
    sizes, found = np.abs(exact), []
    for axis in range(1, exact.ndim):
        others = tuple(other for other in range(exact.ndim) if other != axis)
        peaks = sizes.max(others)
        small = np.flatnonzero((peaks * DROWNED_RATIO < peaks.max()) & (peaks * DEAD_RATIO > peaks.max()))
        small = small[(sizes.take(small, axis) > 0).mean(others) > 0.5]  # Not a ReLU that seldom fires.
        is_large_share = len(small) >= _LEAST_SHARE * len(peaks)
        if not (len(small) and (is_large_share or len(peaks) <= _SHORT_AXIS)):
            continue
        part = exact.take(small, axis)
        decibels, is_varied = sqnr_db(part, got.take(small, axis)), len(np.unique(part)) >= _FEWEST_VALUES
        if is_varied and decibels < min(DROWNED_DB if is_large_share else _LOST_DB, whole_db - _DROWNED_GAP_DB):
            where = ", ".join([*":" * (axis - 1), _spelled(small.tolist(), len(peaks))])
            found.append(SliceQuality(f"[{where}]", decibels, float(peaks.max() / peaks[small].max())))
    return min(found, key=lambda part: part.sqnr_db, default=None)


def _spelled(indices: list[int], size: int) -> str:
    """As an index in Python."""
    first, last, steps = indices[0], indices[-1], set(np.diff(indices).tolist())
    if steps <= {1}:
        return f"{first}:{last + 1}"
    if len(steps) == 1:
        return f"{first}:{last + 1 if last + min(steps) < size else ''}:{min(steps)}"
    return f"[{', '.join(map(str, indices[:_MOST_SHOWN]))}{', ...' * (len(indices) > _MOST_SHOWN)}]"
