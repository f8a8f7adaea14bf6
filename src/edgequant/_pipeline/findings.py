"""What the figures mean: warnings, and what to try."""

from collections.abc import Iterator, Sequence

import numpy as np

from edgequant._report.report import Layer, OutputQuality
from edgequant._targets import Precision, Target
from edgequant._verify.quality import Run

from .options import Options

_COLLAPSED_DB, _COLLAPSED_AGREEMENT = 6.0, 0.6
_LOW_DB, _GOOD_DB = 12.0, 40.0
SIXTEEN_BITS = "or use 16 bits ('a16w8') if the target has them"
_FEWEST_SAMPLES = 16
_WORTH_NAMING = 0.1  # A layer's share of the error.


def accuracy_warnings(outputs: Sequence[OutputQuality]) -> Iterator[str]:
    for output in outputs:
        agreement = output.top1_agreement
        figures = f"SQNR {output.sqnr_db:.1f} dB" + ("" if agreement is None else f", top-1 agreement {agreement:.0%}")
        if output.sqnr_db < _COLLAPSED_DB or (agreement is not None and agreement < _COLLAPSED_AGREEMENT):
            yield f"Accuracy has collapsed at the output {output.name!r}: {figures}. Do not deploy this build."
        elif output.sqnr_db < _LOW_DB:
            yield f"Accuracy is low at the output {output.name!r}: {figures}. Score the build on labelled data."
        if part := output.drowned:
            yield (
                f"The output {output.name!r} joins parts of very different range. The slice {part.where} is "
                f"{part.times_smaller:,.0f} times smaller than the rest and keeps {part.sqnr_db:.1f} dB, though the "
                f"whole has {output.sqnr_db:.1f} dB. Return the parts as separate outputs, {SIXTEEN_BITS}."
            )


def calibration_warnings(count: int, runs: Sequence[Run], names: Sequence[str]) -> Iterator[str]:
    """`count` runs were read, and `runs` are those that were kept."""
    first = runs[0].inputs
    samples = count * max(len(array) if array.ndim > 1 else 1 for array in first)
    if samples < _FEWEST_SAMPLES:
        yield (
            f"The calibration data is too little: {samples} sample{'s' * (samples != 1)}. The build will fit "
            "other inputs worse than the figures here say. Pass about a hundred real samples."
        )
    constant = [_is_constant([run.inputs[index] for run in runs]) for index in range(len(first))]
    for name, array, is_constant in zip(names, first, constant, strict=True):
        if is_constant and (array.dtype.kind == "f" or all(constant)):  # A mask may well be the same throughout.
            yield (
                f"The calibration data for the input {name!r} is constant: it is the same in every sample that was "
                "compared. The build fits those values alone, so pass real, varied samples."
            )


def _is_constant(arrays: Sequence[np.ndarray]) -> bool:
    if len(arrays) == 1:
        return arrays[0].size > 1 and bool((arrays[0] == arrays[0].flat[0]).all())
    return all(np.array_equal(arrays[0], other) for other in arrays[1:])


def advice(options: Options, outputs: Sequence[OutputQuality], layers: Sequence[Layer]) -> Iterator[str]:
    if options.effort == "fast":
        yield "effort='default' recovers accuracy, and ranks the layers by their share of the error."
    if options.budget or all(output.sqnr_db >= _GOOD_DB for output in outputs):
        return
    for layer in sorted(layers, key=lambda layer: -layer.error)[:3]:
        if layer.error >= _WORTH_NAMING and layer.module and (remedy := _remedy(layer, options.target)):
            yield remedy
    if options.effort == "default" and sum(layer.weight_error for layer in layers) > 0.5:
        yield "Most of the error is from weights, whose rounding effort='best' learns."


def _remedy(layer: Layer, target: Target) -> str | None:
    now = Precision.parse(layer.precision) if layer.precision in target.precisions else None
    if now is None:
        return None
    is_weights = layer.weight_error > layer.activation_error
    source = "weights" if is_weights else "activations"
    cause = f"The layer {layer.module!r} gives {layer.error:.0%} of the error, most from {source}"
    finer = str(Precision(now.activation_bits, 8, now.dynamic) if is_weights else Precision(16, now.weight_bits))
    if finer == layer.precision or finer not in target.precisions:
        return None if target.vela else f"{cause}, and can take no more bits: try overrides={{{layer.module!r}: None}}."
    others = "" if is_weights else ", and the same for its activation and the layers that read it"
    return f"{cause}: try overrides={{{layer.module!r}: {finer!r}}}{others}."
