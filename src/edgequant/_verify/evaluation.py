"""A build against its float model on the user's own data, a run at a time."""

import inspect
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from edgequant._build.build import Build, manifest_of, run_arrays
from edgequant._build.manifest import Decoder, Manifest
from edgequant._build.stream import step_arrays
from edgequant._data import files
from edgequant._data.labels import class_indices
from edgequant._data.models import outputs_of, runnable
from edgequant._data.samples import LabelledSamples
from edgequant._data.tensors import tensors_of
from edgequant._data.texts import texts_in
from edgequant._errors import Error, users_code
from edgequant._progress import Advance, step
from edgequant._report import Report
from edgequant._report.evaluation import Change, Evaluation

from .played_model import example_for, float_steps
from .quality import sqnr_db
from .text import TextScore

Pairs = Iterator[
    tuple[Sequence[np.ndarray], Sequence[np.ndarray]]
]  # For each call, the model's outputs and the file's.


def evaluate(
    build: Build, model: nn.Module | ExportedProgram, data: Any, name: str, labels: Any, classes: Sequence[str] | None
) -> Evaluation:
    manifest, module, report = manifest_of(build), runnable(model), build.report
    if manifest.decoder:
        if labels is not None or classes is not None:
            raise Error("Each token is labelled by the next, so a decoder takes no labels or classes.")
        return _on_text(build, manifest.decoder, module, data, name)
    if isinstance(data, str | os.PathLike):
        data = files.read_samples(data, files.Input.all_of(manifest), pixels=manifest.pixels)
    is_asked = labels is not None or classes is not None
    if labels is None and isinstance(data, files.Samples):
        labels = data.labels()
    samples = _samples(manifest, module, data, model if isinstance(model, ExportedProgram) else None)
    scored = _scored_output(build, has_labels=labels is not None or samples.has_labels)
    shape = () if scored is None else manifest.stream_outputs[scored].model_shape
    if is_asked and labels is None and not samples.has_labels:
        raise Error("Classes are named, but the data has no labels. Put each class in a folder, or give the labels.")
    if is_asked and labels is not None:
        _truth(labels, classes, shape, is_asked)  # What is known already is checked before the work.

    with step(f"Evaluating {name}", samples.total) as advance:
        decibels, in_float, in_file = _compare(
            build, (_steps if manifest.state else _runs)(build, module, samples), scored, advance
        )

    labels = samples.labels if labels is None else labels
    truth, note = _truth(labels, classes, shape, is_asked) if len(labels) or is_asked else (None, "")
    if truth is not None and len(truth) != samples.rows:
        raise Error(f"There are {samples.rows} samples and {len(truth)} labels. Give each sample one.")
    notes = [*samples.binding.notes, note]
    flash_kib, sram_kib, cycles, source_of_costs = _costs(report)
    sources: Sequence[Any] = data.names() if isinstance(data, files.Samples) else range(samples.rows)
    return Evaluation(
        name=name,
        samples=samples.rows,
        sqnr_db=decibels,
        agreement=float(np.mean(in_float == in_file)) if shape else None,
        accuracy=float(np.mean(in_file == truth)) if truth else None,
        float_accuracy=float(np.mean(in_float == truth)) if truth else None,
        flash_kib=flash_kib,
        sram_kib=sram_kib,
        cycles=cycles,
        changed=tuple(
            Change(sources[row], int(in_float[row]), int(in_file[row]), truth[row] if truth else None)
            for row in np.flatnonzero(in_float != in_file)
        ),
        notes=tuple(filter(None, (*notes, source_of_costs))),
    )


def _on_text(build: Build, decoder: Decoder, module: nn.Module, data: Any, name: str) -> Evaluation:
    def both(ids: torch.Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with users_code("The float model"):
            exact = tensors_of(outputs_of(module, ((ids,), {"use_cache": False})))[0]
        return ids.numpy(), exact.numpy(), run_arrays(build, (ids,), {})[0]

    with step(f"Evaluating {name}"):
        score = TextScore(map(both, texts_in(data, module, decoder, None)))
    agreement, in_float, in_file = score.hits.mean(1).tolist()
    figures = score.hits.shape[1], score.quality(name).sqnr_db, agreement, in_file, in_float
    return Evaluation(name, *figures, *_costs(build.report)[:3], (), (), score.perplexity, score.float_perplexity)


def _costs(report: Report) -> tuple[float | None, float | None, int | None, str]:
    """Flash, RAM and cycles, and a note of where they are from."""
    if npu := report.npu:
        note = "Costs on Ethos-U are Vela's estimates, and answers are those of the file before Vela."
        return npu.flash_kib, npu.sram_kib + npu.dram_kib, npu.cycles, note
    arena_kib = report.arena_bytes and report.arena_bytes / 1024
    if core := report.core:
        note = f"On {core.name}, the figure for cycles counts instructions in QEMU, and RAM is the arena alone."
        return core.flash_bytes / 1024, arena_kib, core.instructions, note
    name, size = next(iter(report.file_bytes.items()))
    return None if name.endswith(".c") else size / 1024, arena_kib, None, ""  # Source text is not what is flashed.


def _truth(
    labels: Sequence[Any], classes: Sequence[str] | None, shape: tuple[int, ...], is_asked: bool
) -> tuple[list[int] | None, str]:
    """What merely came with the data may be no classes at all, and then gives a note and not an error."""
    try:
        if not (shape and len(labels)):
            raise Error("Top-1 needs labels, and an output that gives each sample a class or a score for each class.")
        return class_indices(labels, classes, shape[1] if shape[1:] else None)
    except Error as error:
        if is_asked:
            raise
        return None, f"The labels were not used. {error}"


def _samples(manifest: Manifest, module: nn.Module, data: Any, program: ExportedProgram | None) -> LabelledSamples:
    """In the build's shapes. Where its inputs are forward's own arguments, they leave nothing to guess."""
    if manifest.state:
        example = example_for(manifest, module)
        state = [pair.input for pair in manifest.state if pair.input < len(tensors_of(example))]
        return LabelledSamples(module, data, None if program else example, program, any_shape=False, state=state)
    inputs, any_shape = files.Input.all_of(manifest), any(port.dynamic_axes for port in manifest.inputs)
    example = {each.name: torch.ones(each.shape, dtype=getattr(torch, each.dtype)) for each in inputs}
    try:
        inspect.signature(module.forward).bind(**example)
    except TypeError:
        example = {}
    samples = LabelledSamples(module, data, None if program else example or None, program, any_shape=any_shape)
    ports, tensors = (
        (*manifest.inputs, *manifest.stream_outputs),
        samples.binding.tensors + tensors_of(samples.binding.result),
    )
    built, given = [list(port.model_shape) for port in ports], [list(tensor.shape) for tensor in tensors]
    if len(built) != len(given) or (built != given and not any_shape):
        raise Error(
            f"The build's inputs and outputs have the shapes {built}, and the model's have {given} on this data. "
            "Give the model that was compiled, and data as for its calibration."
        )
    return samples


def _scored_output(build: Build, *, has_labels: bool) -> int | None:
    """The first that has a row of class scores for each sample, or with labels one that has a class."""
    manifest, qualities = manifest_of(build), () if manifest_of(build).joins else build.report.outputs
    for index, port in enumerate(manifest.stream_outputs):
        shape, is_plain = port.model_shape, files.Input.of(port).dtype != "float32"
        holds_scores = len(shape) > 1 and shape[1] > 1 and set(shape[2:]) <= {1} and not is_plain
        is_wanted = has_labels or qualities[index].top1_agreement is not None if qualities else True
        if (
            shape[:1] == manifest.stream_inputs[0].model_shape[:1]
            and is_wanted
            and (holds_scores or (is_plain and len(shape) == 1))
        ):
            return index
    return None


def _runs(build: Build, module: nn.Module, samples: LabelledSamples) -> Pairs:
    manifest = manifest_of(build)
    names, any_shape = [port.name for port in manifest.inputs], any(port.dynamic_axes for port in manifest.inputs)
    batch = math.prod(manifest.inputs[0].model_shape[:1])
    for chunk in samples.stream(1, names, any_shape=any_shape, masks=range(len(names))):
        tensors = tuple(tensor[0] for tensor in chunk)
        got = run_arrays(build, tensors, {})
        with users_code("The float model"):
            exact = [y.double().numpy() for y in tensors_of(outputs_of(module, samples.binding.arguments(tensors)))]
        if (repeats := samples.count * batch - samples.rows) > 0 and not any_shape:  # They fill the last run.
            exact, got = ([y[:-repeats] if y.shape[:1] == (batch,) else y for y in side] for side in (exact, got))
        yield exact, got


def _steps(build: Build, module: nn.Module, samples: LabelledSamples) -> Pairs:
    """The model and the file each go on from a state of their own."""
    inputs = files.Input.all_of(manifest_of(build))
    for frames in samples.streams({x.name: torch.zeros(x.shape, dtype=getattr(torch, x.dtype)) for x in inputs}):
        stream = build.stream()
        for exact, *given in zip(float_steps(build, module, samples.binding, frames), *frames, strict=True):
            yield [y.double().numpy() for y in exact], list(step_arrays(stream, given, {}).values())


def _compare(build: Build, calls: Pairs, scored: int | None, advance: Advance) -> tuple[float, np.ndarray, np.ndarray]:
    """The worst output's SQNR, and each sample's class from the float model and from the file."""
    powers = np.zeros((len(manifest_of(build).stream_outputs), 2))  # Of each output's signal, and of its noise.
    answers: list[tuple[int, int]] = []
    for exact, got in calls:
        powers += [(np.square(a).sum(), np.square(a - b).sum()) for a, b in zip(exact, got, strict=True)]
        if scored is not None:
            answers += zip(
                *((y.argmax(1) if y.ndim > 1 else y).ravel() for y in (exact[scored], got[scored])), strict=True
            )
        advance(1)
    in_float, in_file = np.reshape(answers, (-1, 2)).T
    return min(sqnr_db(signal[None], (signal - noise)[None]) for signal, noise in np.sqrt(powers)), in_float, in_file
