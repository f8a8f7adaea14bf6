"""What a student is shown, and how far its answers are from the right ones."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from edgequant._capture import constant_value
from edgequant._ops import is_float, size_of
from edgequant._quantize.plan import Plan

from .answers import judged_nodes
from .augmentation import augmented
from .evidence import Chunk
from .fit import Fit
from .ranks import Ranks
from .simulation import Simulator, Values, varying
from .student import Student

_TEMPERATURE, _FAR = 2.0, 1e15
_PROBES = 12
_MOST_RUNS, _BATCH_VALUES = 32, 100 << 20


class Lesson(NamedTuple):
    """Stacked runs of one shape, with what the user's loss is to get beside their outputs."""

    inputs: Chunk
    labels: Tensor | None = None


@dataclass(frozen=True)
class Course:
    """`batches` draws so many runs at a time, without end. `loss` takes the outputs and labels, or the float ones."""

    batches: Callable[[int, torch.Generator], Iterator[Sequence[Lesson]]]
    held_out: Sequence[Lesson]
    steps: int
    loss: Callable[[list[Tensor], Any], Tensor] | None = None
    pace: float = 1.0


class Lessons:
    """Without a loss of the user's, the student learns the float model's outputs, on augmented inputs."""

    def __init__(self, fit: Fit, course: Course, device: torch.device) -> None:
        self._course, self._device, graph = course, device, fit.module.graph
        self._nodes, self._inputs = varying(graph), graph.find_nodes(op="placeholder")
        self._teacher, self._judged = Simulator(Plan(), {}, {}, device), judged_nodes(graph)
        results: Any = graph.output_node().args[0]
        self._outputs: list[fx.Node] = list(results) if course.loss else [node for node, _ in self._judged]
        self._kept = [node for node in dict.fromkeys(self._outputs) if node in self._nodes]
        traced = sum(map(size_of, self._inputs)) or 1
        larger = max(sum(x[0].numel() for x in course.held_out[0].inputs) / traced, 1)  # With dynamic shapes.
        values = larger * sum(size_of(node) for node in self._nodes if is_float(node))
        self.runs = min(max(int(_BATCH_VALUES / max(values, 1)), 1), _MOST_RUNS)

    def given(self, chunk: Chunk) -> Values:
        return {node: x.to(self._device) for node, x in zip(self._inputs, chunk, strict=True)}

    def loss(self, student: torch.nn.Module, batch: Sequence[Lesson], generator: torch.Generator | None) -> Tensor:
        """With a generator it is for a step, and without one for a verdict."""
        is_varied = self._course.loss is None
        given = [self.given(augmented(x.inputs, generator) if generator and is_varied else x.inputs) for x in batch]
        got = [dict(zip(self._kept, values, strict=True)) for values in student(given, self._kept)]
        with torch.no_grad():
            exact = self._teacher.run(self._nodes, given, self._kept) if batch[0].labels is None else given
        return torch.stack(list(map(self._of, batch, got, exact))).mean()

    @torch.enable_grad()
    def curvatures(
        self, student: Student, batches: Iterator[Sequence[Lesson]], generator: torch.Generator, ranks: Ranks
    ) -> dict[Tensor, Tensor]:
        """Of the loss along each weight, from its gradients along random directions of the outputs."""
        weights: list[Tensor] = [weight.steps for weight in dict.fromkeys(student.weights.values())]
        totals = [torch.zeros_like(steps) for steps in weights]
        for batch in itertools.islice(batches, _PROBES):
            got = dict(zip(self._kept, student([self.given(batch[0].inputs)], self._kept)[0], strict=True))
            probe = torch.stack(
                [(got[y] * _direction(got[y].detach(), axis, generator)).sum() for y, axis in self._judged]
            )
            for total, slope in zip(
                totals, torch.autograd.grad(probe.sum(), weights, materialize_grads=True), strict=True
            ):
                total.add_(slope.square().nan_to_num(0, 0, 0), alpha=1 / _PROBES)
        return dict(zip(weights, map(ranks.mean, totals), strict=True))

    def _of(self, lesson: Lesson, got: Values, exact: Values) -> Tensor:
        if self._course.loss is None:
            terms = (_distance(got[node], exact[node], axis) for node, axis in self._judged)
            return sum(terms, torch.zeros((), device=self._device))

        def outputs(values: Values) -> list[Tensor]:
            count = len(lesson.inputs[0])
            return [values[y] if y in values else torch.stack([constant_value(y)] * count) for y in self._outputs]

        return self._course.loss(
            outputs(got), outputs(exact) if lesson.labels is None else lesson.labels.to(self._device)
        )

    @torch.no_grad()
    def held_out_loss(self, student: Student, ranks: Ranks) -> float:
        totals = [(len(each.inputs[0]), float(self.loss(student, [each], None))) for each in self._course.held_out]
        totals = [pair for pairs in ranks.from_all(totals) for pair in pairs]
        return sum(count * loss for count, loss in totals) / sum(count for count, _ in totals)


def _distance(got: Tensor, exact: Tensor, axis: int | None) -> Tensor:
    """Between the probabilities, for scores that a softmax takes along the axis. Else the noise over the signal."""
    if axis is not None:
        got, exact = ((scores / _TEMPERATURE).log_softmax(axis).clamp(min=-_FAR) for scores in (got, exact))
        return (exact.exp() * (exact - got)).sum(axis).mean()
    got, exact = (torch.where(exact.abs() < _FAR, each, 0) for each in (got, exact))  # Not a mask's fills.
    return (got - exact).square().sum() / exact.square().sum().clamp(min=1e-30)


def _direction(values: Tensor, axis: int | None, generator: torch.Generator) -> Tensor:
    """A random one, whose covariance is the curvature of `_distance`."""
    signs = (torch.randint(2, values.shape, generator=generator) * 2 - 1).to(values.device)
    if axis is None:
        return signs * (values.abs() < _FAR) * (2 / torch.where(values.abs() < _FAR, values, 0).square().sum()).sqrt()
    odds = (values / _TEMPERATURE).softmax(axis)
    spread = odds.sqrt() * signs
    return (spread - odds * spread.sum(axis, keepdim=True)) / (
        _TEMPERATURE * math.sqrt(odds.numel() / odds.shape[axis])
    )


def drawn_from(runs: Sequence[Lesson], count: int, generator: torch.Generator) -> Iterator[list[Lesson]]:
    """Each of some single runs once, in random batches. The last is filled up from the first."""
    order = torch.randperm(len(runs), generator=generator).tolist()
    for start in range(0, len(runs), count := min(count, len(runs))):
        yield stacked([runs[index] for index in (order + order)[start : start + count]])


def stacked(runs: Sequence[Lesson]) -> list[Lesson]:
    """One lesson for each shape."""
    alike: dict[tuple[torch.Size, ...], list[Lesson]] = {}
    for run in runs:
        alike.setdefault(tuple(x.shape for x in run.inputs), []).append(run)
    return [
        Lesson(
            tuple(map(torch.cat, zip(*(run.inputs for run in same), strict=True))),
            None if same[0].labels is None else torch.cat([run.labels for run in same if run.labels is not None]),
        )
        for same in alike.values()
    ]
