"""Reading a Training's data as the calibration data was read, with its labels if a loss wants them."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from edgequant._build.pixel_bytes import to_bytes
from edgequant._capture import Captured
from edgequant._data.models import runnable
from edgequant._data.samples import Samples
from edgequant._data.tensors import plain, tensors_of
from edgequant._data.texts import texts_in
from edgequant._errors import Error
from edgequant._recover.lessons import Lesson

from .options import Options
from .training import Reading


class _WithLabels(Samples):
    """`waiting` has the rows of the first tensor in each item that the model does not take."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.waiting: list[torch.Tensor] = []
        self._items = map(self._noted, self._items)

    def _noted(self, item: Any) -> Any:
        fed = set(map(id, tensors_of(self.binding.pick(item := plain(item)))))
        given, example = self.binding.feed(item)[0], self.binding.tensors[0]
        rows = len(given) if given.ndim == example.ndim else 1
        parts = item.values() if isinstance(item, dict) else item if isinstance(item, tuple | list) else ()
        labels = (part for part in parts if isinstance(part, torch.Tensor | np.generic | int | float))
        if (found := next((part for part in labels if id(part) not in fed), None)) is not None:
            found = torch.as_tensor(found)
            if given.ndim == example.ndim and found.shape[:1] != (rows,):
                raise Error(f"The training data has {rows} samples with labels of shape {list(found.shape)}.")
            self.waiting += found if given.ndim == example.ndim else [found]
        return item


def reading(options: Options, model: nn.Module | ExportedProgram, captured: Captured, calibration: Samples) -> Reading:
    """The first item is tried at once."""
    training, module, example = options.training, runnable(model), calibration.binding
    assert training
    if captured.state:
        raise Error("Training takes no model with state. effort='best' tunes one on its calibration streams.")
    if captured.joins and training.loss:
        raise Error("A loss takes the model's own outputs, so leave out split_outputs, or the loss.")

    def read() -> Iterator[Lesson]:
        if captured.decoder:
            texts = texts_in(training.data, module, captured.decoder, None)
            return (Lesson((ids[None], torch.zeros(1, 1, dtype=torch.int64))) for ids in texts)
        program = model if isinstance(model, ExportedProgram) else None
        given = None if program else example.kwargs if example.kwargs and not example.args else example.args
        kind = _WithLabels if training.loss else Samples
        try:
            samples = kind(module, training.data, given, program, any_shape=options.any_shape, pixels=options.pixels)
        except Error as error:
            raise Error(f"The training data is read as calibration data is. {error}") from error
        return _lessons(samples, captured, options.any_shape)

    passes = itertools.chain([read()], iter(read, None))
    return lambda: next(passes)


def _lessons(samples: Samples, captured: Captured, any_shape: bool) -> Iterator[Lesson]:
    masks = range(len(captured.input_names))
    for inputs in samples.stream(1, captured.input_names, any_shape=any_shape, masks=masks):
        if (pixels := captured.pixels) and pixels.raw:
            inputs = (torch.from_numpy(to_bytes(inputs[0].numpy(), pixels, inputs[0].shape[1:])),)
        if isinstance(samples, _WithLabels) and samples.waiting:
            rows = inputs[0].shape[1]
            labels, samples.waiting = samples.waiting[:rows], samples.waiting[rows:]
            yield Lesson(inputs, torch.stack([labels[row % len(labels)] for row in range(rows)]))
        else:
            yield Lesson(inputs)
