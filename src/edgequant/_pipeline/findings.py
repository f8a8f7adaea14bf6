"""What the figures mean: warnings that say what is wrong, where, and what to do."""

from collections.abc import Iterator, Sequence

import numpy as np

from edgequant._report import OutputQuality
from edgequant._report.text import counted
from edgequant._verify.quality import Run
from edgequant._verify.rare_runs import sizes_of

from .roles import FEWEST_SAMPLES

SIXTEEN_BITS = "or use 16 bits ('a16w8') if the target has them"
_COLLAPSED_DB, _COLLAPSED_AGREEMENT, _LOW_DB = 6.0, 0.6, 12.0
_RARE_LOSS_DB = 6.0
_WORSE_PERPLEXITY = 1.3
_OUTLIER = 20.0  # Times the typical sample's size. One in the ranges leaves the others under 4 of their 8 bits.
_MOST_COMPARED = 48
_ALIKE = 1e-4  # Samples that differ by less of their size are one sample.


def accuracy_warnings(outputs: Sequence[OutputQuality]) -> Iterator[str]:
    for output in outputs:
        if output.is_constant:
            yield (
                f"The output {output.name!r} is the same for every calibration sample, in the float model too, so its "
                "figures say nothing. Check that the weights are loaded, and that the samples are prepared as in "
                "training."
            )
        elif fault := _fault(output):
            yield fault
        if output.grows_worse:
            first, *_, last = output.over_time_db
            yield (
                f"The error of the output {output.name!r} grows with time: it keeps {first:.1f} dB in the first "
                f"quarter of the streams and {last:.1f} dB in the last, and will keep less in longer ones. Reset the "
                f"state from time to time, let it decay in the model, {SIXTEEN_BITS}."
            )
        if part := output.drowned:
            yield (
                f"The output {output.name!r} joins parts of very different range. The slice {part.where} is "
                f"{part.times_smaller:,.0f} times smaller than the rest and keeps {part.sqnr_db:.1f} dB, though the "
                f"whole has {output.sqnr_db:.1f} dB. Give each part an output of its own with split_outputs=True, "
                f"{SIXTEEN_BITS}."
            )
    at_risk = [(rare, each) for each in outputs if (rare := each.with_rare_db) and rare < each.sqnr_db - _RARE_LOSS_DB]
    for rare, output in at_risk[:1]:
        yield (
            "The samples' size has a long tail, so larger ones than any of them are to be expected, and will be "
            f"clipped. With those, the output {output.name!r} may keep as little as {rare:.0f} dB, not "
            f"{output.sqnr_db:.0f}. Calibrate on more samples, the largest among them, or limit the input's range."
        )


def _fault(output: OutputQuality) -> str | None:
    """The gravest."""
    if output.perplexity and output.float_perplexity:  # A text's next token is often a close call, so this tells more.
        if (ratio := output.perplexity / output.float_perplexity) < _WORSE_PERPLEXITY:
            return None
        return f"Perplexity is {ratio:.1f} times the float model's. Use more effort, or 8-bit weights ('dynamic')."
    name, agreement, typical, varying = repr(output.name), output.top1_agreement, output.typical_db, output.varying_db
    figures = f"SQNR {output.sqnr_db:.1f} dB" + ("" if agreement is None else f", top-1 agreement {agreement:.0%}")
    if output.sqnr_db < _COLLAPSED_DB or (agreement is not None and agreement < _COLLAPSED_AGREEMENT):
        return f"Accuracy has collapsed at the output {name}: {figures}. Do not deploy this build."
    if typical is not None and typical < min(_LOW_DB, output.sqnr_db - 6):
        return (
            f"The typical sample keeps only {typical:.1f} dB at the output {name}: a few large ones give it "
            f"{figures}. Remove them if they are faults, compress the signal's range, {SIXTEEN_BITS}."
        )
    if output.sqnr_db < _LOW_DB:
        return f"Accuracy is low at the output {name}: {figures}. Score the build on labelled data."
    if varying is not None and varying < _COLLAPSED_DB:
        return (
            f"The output {name} varies little around its mean, and that variation keeps only {varying:.1f} dB, though "
            f"the whole has {output.sqnr_db:.1f} dB. Subtract the mean in the model and add it in firmware, "
            f"{SIXTEEN_BITS}."
        )
    return None


def calibration_warnings(samples: int, runs: Sequence[Run], names: Sequence[str]) -> Iterator[str]:
    """So many `samples` were read, and `runs` are those that were kept."""
    if samples < FEWEST_SAMPLES:
        yield (
            f"The calibration data is too little: {counted(samples, 'sample')}, so none was held out. The build will "
            "fit other inputs worse than the figures here say. Pass about a hundred real samples."
        )
    compared = runs[:_MOST_COMPARED]
    inputs = list(zip(*(run.inputs for run in compared), strict=True))
    distinct = [_distinct(arrays) for arrays in inputs]
    is_constant = [
        count == 1 and (len(runs) > 1 or _is_flat(each[0])) for count, each in zip(distinct, inputs, strict=True)
    ]
    for name, arrays, constant in zip(names, inputs, is_constant, strict=True):
        if constant and (arrays[0].dtype.kind == "f" or all(is_constant)):  # A mask may well be the same throughout.
            yield (
                f"The calibration data for the input {name!r} is constant: it is the same in every sample that was "
                "compared. The build fits those values alone, so pass real, varied samples."
            )
    if 1 < max(distinct) < min(FEWEST_SAMPLES, len(compared) / 2) and any(each[0].dtype.kind == "f" for each in inputs):
        yield (
            f"The calibration data repeats itself: {len(compared)} samples that were compared hold only "
            f"{max(distinct)} different ones. The build and its figures fit those alone, so pass real, varied samples."
        )
    sizes, _ = sizes_of(runs)
    if sizes.max() > _OUTLIER * max(np.percentile(sizes, 90, method="lower"), 1):
        largest = runs[int(sizes.argmax())]
        yield (
            f"Calibration sample {largest.number} is {sizes.max():,.0f} times as large as the typical one. If that is "
            "a fault, remove it: the ranges and the figures follow the largest samples."
        )


def _distinct(arrays: Sequence[np.ndarray]) -> int:
    if len({array.shape for array in arrays}) > 1:
        return len(arrays)
    rows = np.stack(arrays).reshape(len(arrays), -1).astype(np.float64).clip(-1e30, 1e30)
    rows = rows[:, ((rows != rows[0]).any(0)) | (np.abs(rows[0]) < 1e4)]  # A mask's fills would hide the rest.
    products = rows @ rows.T
    norms = products.diagonal()
    is_near = norms + norms[:, None] - 2 * products <= _ALIKE**2 * norms
    return int((~np.tril(is_near, -1).any(1)).sum())


def _is_flat(array: np.ndarray) -> bool:
    return array.size > 1 and bool((array == array.flat[0]).all())
