"""An input has one scale, at which a feature far smaller than the others may be lost."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import fx

from edgequant._capture import run_stacked
from edgequant._numerics import QParams

from .quality import Run, sqnr_db

_FEWEST_STEPS = 4  # In a feature's standard deviation. Fewer leave it under 23 dB.
_FAR_SMALLER = 8
_HARMLESS_DB = 25.0
_RUNS, _SHOWN = 32, 8


def lost_features(
    module: fx.GraphModule, inputs: Sequence[tuple[str, QParams | None]], runs: Sequence[Run], *, has_16_bits: bool
) -> Iterator[str]:
    """A warning for each input, of a name and parameters, whose faint features' rounding alone spoils an output."""
    if len({tuple(array.shape for array in run.inputs) for run in runs}) > 1:
        return
    for index, (name, q) in enumerate(inputs):
        if q is None or not (found := _faint(np.stack([run.inputs[index] for run in runs]), q.scale)):
            continue
        axis, faint = found
        if (decibels := _after_rounding(module, runs[:_RUNS], index, axis, faint, q)) < _HARMLESS_DB:
            shown = ", ".join(map(str, faint[:_SHOWN])) + (f" and {len(faint) - _SHOWN} more" if faint[_SHOWN:] else "")
            yield (
                f"The input {name!r} holds features of very different range, and has one step for all, {q.scale:.3g}. "
                f"Those at {shown} on axis {axis} vary by under {_FEWEST_STEPS} steps and are lost, which alone leaves "
                f"{decibels:.1f} dB. Standardize each feature before the model, in the data and in the firmware"
                + (", or use precision='a16w8'." if has_16_bits and q.dtype != "int16" else ".")
            )


def _faint(stacked: np.ndarray, step: float) -> tuple[int, list[int]] | None:
    """The axis along which the greatest share of slices is faint, and those slices."""
    found = []
    for axis in range(1, stacked.ndim):
        slices = np.moveaxis(stacked, axis, 0).reshape(stacked.shape[axis], -1)
        if np.isfinite(slices).all():
            spreads, loudest = slices.std(1), np.sqrt(np.square(slices).mean(1).max())
            is_faint = (np.ptp(slices, 1) > 0) & (spreads < min(_FEWEST_STEPS * step, loudest / _FAR_SMALLER))
            found += [(is_faint.mean(), axis - 1, np.flatnonzero(is_faint).tolist())] * bool(is_faint.any())
    return max(found)[1:] if found else None


def _after_rounding(
    module: fx.GraphModule, runs: Sequence[Run], index: int, axis: int, faint: list[int], q: QParams
) -> float:
    """The worst output's SQNR about its mean, in the float model with just those features rounded."""
    results = []
    for run in runs:
        arrays = [array.copy() for array in run.inputs]
        features = np.moveaxis(arrays[index], axis, 0)
        features[faint] = q.dequantize(q.quantize(features[faint]))
        results.append([y[0].numpy() for y in run_stacked(module, [torch.from_numpy(x)[None] for x in arrays])])
    outputs = zip(zip(*(run.outputs for run in runs), strict=True), zip(*results, strict=True), strict=True)
    pairs = [(np.stack(exact), np.stack(got)) for exact, got in outputs if exact[0].dtype.kind == "f"]
    return min(
        (sqnr_db(exact - exact.mean(0), got - exact.mean(0)) for exact, got in pairs if np.ptp(exact, 0).any()),
        default=np.inf,
    )
