"""How near a file's outputs are to the float model's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgequant._build.calls import Runner
from edgequant._build.manifest import PortSpec
from edgequant._ir import Port
from edgequant._report.report import OutputQuality, SliceQuality

_BEST_DB = 200.0  # Stands for no error at all: JSON has no infinity.
# A slice is drowned if its values are so many times smaller than the rest's, and its SQNR is both poor and far lower.
DROWNED_RATIO, DROWNED_DB, _DROWNED_GAP_DB = 16.0, 20.0, 12.0
DEAD_RATIO = 1e6  # What is smaller still is a float's rounding, and no signal.
# Joined parts lie in a few stretches of some length, with varied values. Channels that happen to be quiet do not.
_MOST_STRETCHES, _LEAST_SHARE, _FEWEST_VALUES = 3, 0.1, 8


@dataclass(frozen=True)
class Run:
    """One call of the model: its inputs, and the outputs that the file should give."""

    inputs: tuple[np.ndarray, ...]
    outputs: tuple[np.ndarray, ...]


def sqnr_db(exact: np.ndarray, got: np.ndarray) -> float:
    exact = exact.astype(np.float64)
    signal, noise = np.square(exact).sum(), np.square(exact - got).sum()
    if noise == 0 or signal == 0:
        return _BEST_DB if noise == 0 else -_BEST_DB
    return float(np.clip(10 * np.log10(signal / noise), -_BEST_DB, _BEST_DB))


def port_spec(port: Port, example: np.ndarray) -> PortSpec:
    """A tensor that the model itself has as integers is passed through as it is."""
    spec = PortSpec.of(port)
    return spec if example.dtype.kind == "f" else replace(spec, scale=None, zero_point=None)


def encoded(ports: Sequence[PortSpec], run: Run) -> list[np.ndarray]:
    return [port.encode(values) for port, values in zip(ports, run.inputs, strict=True)]


def measure(
    runner: Runner, inputs: Sequence[PortSpec], outputs: Sequence[PortSpec], runs: Sequence[Run]
) -> tuple[OutputQuality, ...]:
    results = [runner(encoded(inputs, run)) for run in runs]
    return tuple(
        quality(port.name, [run.outputs[index] for run in runs], [port.decode(result[index]) for result in results])
        for index, port in enumerate(outputs)
    )


def quality(name: str, exact: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> OutputQuality:
    """From one array a run on each side. Scores are taken to be floats of shape [batch, classes]."""
    shape, agreement = exact[0].shape, None
    if exact[0].dtype.kind == "f" and len(shape) >= 2 and shape[1] > 1 and set(shape[2:]) <= {1}:
        agreement = float(np.mean(np.concatenate(exact).argmax(1) == np.concatenate(got).argmax(1)))
    whole = sqnr_db(*(np.concatenate([a.ravel() for a in side]) for side in (exact, got)))
    alike = exact[0].dtype.kind == "f" and exact[0].size and all(array.shape == shape for array in exact)
    return OutputQuality(name, whole, agreement, _drowned(np.stack(exact), np.stack(got), whole) if alike else None)


def _drowned(exact: np.ndarray, got: np.ndarray, whole_db: float) -> SliceQuality | None:
    """The worst slice that the tensor's one scale is too coarse for. The first axis of both is the runs'."""
    axes, sizes, found = range(1, exact.ndim), np.abs(exact), []
    for axis in axes:
        peaks = sizes.max(tuple(other for other in range(exact.ndim) if other != axis))
        small = peaks * DROWNED_RATIO < peaks.max()
        stretches = np.flatnonzero(np.diff(small, prepend=False, append=False)).reshape(-1, 2)
        if not 0 < len(stretches) <= _MOST_STRETCHES or np.allclose(exact.sum(axis), 1, atol=1e-3):
            continue  # Probabilities that sum to one are small where a class is rare, which does no harm.
        for start, stop in stretches[np.diff(stretches)[:, 0] >= _LEAST_SHARE * len(peaks)]:
            part = (*[slice(None)] * axis, slice(start, stop))
            decibels, peak = sqnr_db(exact[part], got[part]), peaks[start:stop].max()
            if peak * DEAD_RATIO < peaks.max():
                continue
            if decibels < min(DROWNED_DB, whole_db - _DROWNED_GAP_DB) and len(np.unique(exact[part])) >= _FEWEST_VALUES:
                where = ", ".join([*":" * (axis - 1), f"{start}:{stop}"])
                found.append(SliceQuality(f"[{where}]", decibels, float(peaks.max()) / float(peak)))
    return min(found, key=lambda part: part.sqnr_db, default=None)
