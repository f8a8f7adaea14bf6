"""Calibration data in any of its forms, as a stream of runs in the shapes to deploy."""

import itertools
import os
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils.data import Dataset, IterableDataset

from edgequant._build.pixels import Pixels
from edgequant._errors import Error

from . import files
from .arguments import Binding, bind, fits
from .labels import labels_in
from .streams import Frames, bind_buffered, bind_example, streams_in
from .tensors import as_type, plain, require_finite, tensors_of

Runs = tuple[torch.Tensor, ...]  # One tensor an input, each with a leading axis of runs.


class Samples:
    """Reads the first item at once, to learn how items feed the model. The rest is read once, as it is asked for.

    For a model with `state`, which names inputs, or with a buffer that it writes, the items are streams.
    """

    def __init__(
        self,
        model: nn.Module,
        calibration: Any,
        example: Any,
        program: ExportedProgram | None,
        *,
        any_shape: bool = False,
        pixels: Pixels | None = None,
        state: Collection[str | int] = (),
    ) -> None:
        if state and example is None and program is None:
            raise Error("state needs example_inputs: one step's arguments, with the state that a stream starts from.")
        if isinstance(calibration, str | os.PathLike):
            inputs = files.inputs_of(program or model, calibration, example_inputs=example)
            calibration = files.read_samples(calibration, files.Input.without(state, inputs), pixels=pixels)
        notes = calibration.notes if isinstance(calibration, files.Samples) else ()
        is_sample = isinstance(calibration, Dataset) and not isinstance(calibration, IterableDataset)
        failure: Error | None = None
        for items in _readings(calibration):
            try:
                first = next(items)
            except StopIteration:
                raise Error("The calibration data is empty. Pass about a hundred real samples.") from None
            try:
                step = bind_example(model, example, program) if state else bind_buffered(model, first, example, program)
                binding = step or bind(model, first, example, program, any_shape=any_shape, is_sample=is_sample)
            except Error as error:
                failure = failure or error
                continue
            self.binding: Binding = replace(binding, notes=(*notes, *binding.notes))
            self._items: Iterator[Any] = itertools.chain([first], items)
            self.count, self.are_streams = 0, step is not None
            if step and isinstance(calibration, files.Samples):
                self._items = calibration.streams()
            elif step and isinstance(first, _Stacks) and len(first) != len(step.tensors) - len(state):
                self._items = iter(first)
            self.total = _total(calibration, self.binding)
            return
        assert failure
        raise failure

    def stream(
        self, size: int, names: Iterable[str], *, any_shape: bool = False, masks: Container[int] = ()
    ) -> Iterator[Runs]:
        """At most `size` runs at a time. With `any_shape`, for dynamic shapes, each run keeps its own shape.

        The inputs at the positions `masks` may hold infinity.
        """
        examples, names = self.binding.tensors, list(names)
        if any_shape:
            chunks: Iterator[Runs] = (
                run for item in self._items for run in _runs_of(self.binding.feed(item), examples)
            )
        else:
            chunks = _regrouped(
                (self._rows(item, index, names) for index, item in enumerate(self._items)), size, examples
            )
        for chunk in chunks:
            chunk = tuple(as_type(t, e.dtype, name) for t, e, name in zip(chunk, examples, names, strict=True))
            for index, (tensor, name) in enumerate(zip(chunk, names, strict=True)):
                require_finite(tensor.clamp(-1, 1) if index in masks else tensor, name, self.count)
            self.count += len(chunk[0])
            yield chunk

    def streams(self, examples: Mapping[str, torch.Tensor]) -> Iterator[Frames]:
        """For the inputs that are not state. A file is one stream."""
        for frames in streams_in(self._items, examples):
            self.count += len(frames[0])
            yield frames

    def _rows(self, item: Any, index: int, names: list[str]) -> Runs:
        """The item's tensors, with each example's first axis as their first."""
        tensors, examples = self.binding.feed(item), self.binding.tensors
        if len(tensors) != len(examples):
            raise Error(f"Calibration item {index} has {len(tensors)} inputs, but the first had {len(examples)}.")
        rows = []
        for tensor, example, name in zip(tensors, examples, names, strict=True):
            if not fits(tensor.shape, example.shape):
                raise Error(
                    f"Calibration item {index} gives input {name!r} the shape {list(tensor.shape)}, which is not a "
                    f"batch for {list(example.shape)}. Give every sample the shape to deploy."
                )
            rows.append(tensor.reshape(-1, *example.shape[1:]))
        if len({len(r) / _batch(e) for r, e in zip(rows, examples, strict=True)}) > 1:
            shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in zip(names, tensors, strict=True))
            raise Error(f"Calibration item {index} has a different number of samples for each input: {shapes}.")
        return tuple(rows)


class LabelledSamples(Samples):
    """As they are read, it counts the samples in `rows` and keeps the `labels` that come with them."""

    def __init__(self, *args: Any, any_shape: bool, state: Collection[int] = ()) -> None:
        super().__init__(*args, any_shape=any_shape, state=state)
        self.rows, self.labels, self._any_shape = 0, list[Any](), any_shape
        self._shown = [tensor for index, tensor in enumerate(self.binding.tensors) if index not in state]
        first = next(self._items)
        self.has_labels = self._described(first)[1] is not None
        self._items = map(self._noted, itertools.chain([first], self._items))

    def _described(self, item: Any) -> tuple[int, list[Any] | None]:
        if self.are_streams:  # A row is a step.
            inputs = tensors_of(item := plain(item))[: len(self._shown)]
            rows = inputs[0].numel() // self._shown[0].shape[1:].numel()
            return rows, labels_in(item, (inputs, {}), rows)
        tensor, example = self.binding.feed(item)[0], self.binding.tensors[0]
        if self._any_shape:
            rows = len(tensor) if tensor.ndim == example.ndim > 0 else 1
        else:
            rows = max(tensor.numel() // example.shape[1:].numel(), 1)
        return rows, labels_in(item := plain(item), self.binding.pick(item), rows)

    def _noted(self, item: Any) -> Any:
        rows, labels = self._described(item)
        self.rows += rows
        self.labels += labels or ()
        return item


def _batch(example: torch.Tensor) -> int:
    return len(example) if example.ndim else 1


def _runs_of(tensors: Runs, examples: Runs) -> Iterator[Runs]:
    """An item of any shape, cut into batches of the example's size if it holds several."""
    if len(tensors) != len(examples):
        raise Error(f"A calibration item has {len(tensors)} inputs, but the first had {len(examples)}.")
    tensors = tuple(t[None] if t.ndim < e.ndim else t for t, e in zip(tensors, examples, strict=True))
    count = _batch(tensors[0]) // _batch(examples[0])
    if count > 1 and all(_batch(t) == count * _batch(e) for t, e in zip(tensors, examples, strict=True)):
        yield from zip(*(t.unflatten(0, (count, -1)).split(1) for t in tensors), strict=True)
    else:
        yield tuple(t[None] for t in tensors)


def _regrouped(pieces: Iterator[Runs], size: int, examples: Runs) -> Iterator[Runs]:
    """Rows, in pieces of any length, as chunks of whole runs. Rows too few for a last run are made up by repeats."""
    waiting: list[Runs] = []

    def chunk(runs: int) -> Runs:
        joined = (torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*waiting, strict=True))
        return tuple(
            (t if len(t) == runs * _batch(e) else t[torch.arange(runs * _batch(e)) % len(t)]).reshape(runs, *e.shape)
            for t, e in zip(joined, examples, strict=True)
        )

    unit, held = _batch(examples[0]), 0
    for piece in pieces:
        while len(piece[0]):
            taken = min(size * unit - held, len(piece[0]))
            cuts = [len(t) * taken // len(piece[0]) for t in piece]
            # Copied, since a loader may refill the same buffer for its next batch.
            waiting.append(tuple(t[:cut].to("cpu", copy=True) for t, cut in zip(piece, cuts, strict=True)))
            piece, held = tuple(t[cut:] for t, cut in zip(piece, cuts, strict=True)), held + taken
            if held == size * unit:
                yield chunk(size)
                waiting, held = [], 0
    if held:
        yield chunk(-(-held // unit))


def _readings(calibration: Any) -> Iterator[Iterator[Any]]:
    """The ways to see the data as items. A tuple may hold one stack an input, or be a sequence of batches."""
    if isinstance(calibration, Mapping) or hasattr(calibration, "shape"):
        yield iter([calibration])
    elif isinstance(calibration, tuple) and calibration and all(hasattr(part, "shape") for part in calibration):
        if len(calibration) <= 8:
            yield iter([_Stacks(calibration)])
        yield iter(calibration)
    elif isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__"):
        yield iter(calibration)
    else:
        raise Error(f"The calibration data must be a tensor, an array or an iterable of batches, not {calibration!r}.")


class _Stacks(tuple):
    """A tuple that may instead be several batches, so only what is plainly a label may be dropped from it."""

    ambiguous = True


def _total(calibration: Any, binding: Binding) -> int | None:
    """The number of runs, where it can be known without reading the data."""
    if hasattr(calibration, "shape"):
        return -(-tensors_of(calibration)[0].numel() // binding.tensors[0].numel())
    return -(-calibration.count // _batch(binding.tensors[0])) if isinstance(calibration, files.Samples) else None
