"""What is trained on: the user's data, or at the best effort the calibration samples."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from edgequant._build.calls import nest
from edgequant._capture import Captured
from edgequant._data.draws import one_in
from edgequant._errors import Error, users_code
from edgequant._recover.evidence import Chunk, Pool
from edgequant._recover.lessons import Course, Lesson, drawn_from, stacked
from edgequant._verify.quality import Run

from .arguments import whole_number

Reading = Callable[[], Iterator[Lesson]]  # One pass over the data, a run at a time.
_BEST_STEPS = 300
_ONE_HELD_OUT_IN, _MOST_HELD_OUT, _AT_ONCE = 10, 256, 8
_BUFFER_BYTES = 512 << 20


@dataclass(frozen=True)
class Training:
    """Tune the quantized model on `data`, which is read as calibration data is. docs/training.md has the rest.

    It learns the float model's outputs, unless `loss` takes its own and the data's labels, and gives what to lower.
    `pace` multiplies every learning rate.
    """

    data: Any
    steps: int = 500
    _: KW_ONLY
    loss: Callable[[Any, Any], Any] | None = None
    pace: float = 1.0

    def __post_init__(self) -> None:
        whole_number("Training: steps", self.steps, 1)
        if self.loss is not None and not callable(self.loss):
            raise Error(f"Training: loss must be a function of the outputs and the labels, not {self.loss!r:.80}.")
        if isinstance(self.pace, bool) or not isinstance(self.pace, Real) or not 0 < self.pace < math.inf:
            raise Error(f"Training: pace must be a number above 0, not {self.pace!r:.80}.")


def on_calibration(pool: Pool) -> Course:
    runs = [run for chunk in pool.fitted for run in _runs_of(chunk)]
    return Course(_batches(runs, iter(()), None), list(map(Lesson, pool.validation)), _BEST_STEPS)


def on_own_data(training: Training, read: Reading, captured: Captured, reported: Sequence[Run]) -> Course:
    """The runs that give the report's figures are passed over, in case the data has them too."""
    barred = {_key(run.inputs) for run in reported}

    def again() -> Iterator[Lesson]:
        return (run for run in read() if _key([x[0] for x in run.inputs]) not in barred)

    runs, picks = again(), one_in(_ONE_HELD_OUT_IN, random.Random(0))
    first: list[Lesson] = []
    held_out: list[Lesson] = []
    for run in _buffer(runs):
        (held_out if next(picks) and len(held_out) < _MOST_HELD_OUT else first).append(run)
    if not (first and held_out):
        raise Error("The training data is too little to hold some out. Pass some hundreds of samples.")
    barred |= {_key([x[0] for x in run.inputs]) for run in held_out}
    judged = [each for at in range(0, len(held_out), _AT_ONCE) for each in stacked(held_out[at : at + _AT_ONCE])]
    batches = _batches(first, runs, None if isinstance(training.data, Iterator) else again)
    course = Course(batches, judged, training.steps, pace=training.pace)
    return replace(course, loss=_on_stacks(training.loss, captured)) if training.loss else course


def _key(inputs: Sequence[Any]) -> int:
    return hash(tuple(np.asarray(x).tobytes() for x in inputs))


def _runs_of(chunk: Chunk) -> list[Lesson]:
    return [Lesson(inputs) for inputs in zip(*(x.split(1) for x in chunk), strict=True)]


def _buffer(runs: Iterator[Lesson]) -> list[Lesson]:
    found, size = [], 0
    while size < _BUFFER_BYTES and (run := next(runs, None)):
        found.append(run)
        size += sum(x.nbytes + 1024 for x in run.inputs)
    return found


def _batches(first: list[Lesson], rest: Iterator[Lesson], again: Reading | None) -> Any:
    """Data that does not fit in memory is gone through a buffer at a time, and read again if it can be."""
    following = list(itertools.islice(rest, 1))
    passes = itertools.chain([following, rest], iter(again, None) if again and following else ())
    later = itertools.chain.from_iterable(passes)

    def batches(count: int, generator: torch.Generator) -> Iterator[Sequence[Lesson]]:
        runs = first
        while True:
            yield from drawn_from(runs, count, generator)
            runs = _buffer(later) or runs

    return batches


def _on_stacks(
    loss: Callable[[Any, Any], Any], captured: Captured
) -> Callable[[list[torch.Tensor], Any], torch.Tensor]:
    """The user's function sees one large batch, in the structure that forward returns."""

    def batch(outputs: list[torch.Tensor]) -> Any:
        return nest(captured.results, [y.flatten(0, 1) if y.ndim > 1 else y for y in outputs])

    def stacked_loss(outputs: list[torch.Tensor], wanted: Any) -> torch.Tensor:
        with users_code("The training's loss"):
            value = loss(batch(outputs), batch(wanted) if isinstance(wanted, list) else wanted)
        if not (isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_floating_point()):
            raise Error(f"Training: loss must give one float in a tensor, and gave {value!r:.80}.")
        if torch.is_grad_enabled() and not value.requires_grad:
            raise Error("Training: the loss has no gradient, so nothing could be learned from it.")
        return value.reshape(())

    return stacked_loss
