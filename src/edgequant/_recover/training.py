"""The one learning loop: the whole quantized model is tuned, and its best state on held-out samples is kept."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from edgequant._progress import step

from .fit import Fit
from .lessons import Course, Lessons
from .ranks import Ranks
from .student import Student

_LEAST_HOLD = 0.3
_ASTRAY, _MORE_CAUTION = 1.1, 8.0  # So much worse than at the start, it goes back to its best and holds harder.
_CHECKS, _WARM_UP = 10, 20
# For a weight, in steps; for a scale's logarithm; and for a bias, in its own unit.
_STEP_RATE, _SCALE_RATE, _BIAS_RATE = 0.03, 3e-3, 1e-3


def train(fit: Fit, course: Course, device: torch.device, seed: int, ranks: Ranks) -> tuple[Fit, float, float]:
    """The best fit, with the held-out loss at the start and at the best."""
    with torch.inference_mode(False):
        fit, generator = ranks.that_of_the_first(fit), torch.Generator().manual_seed(seed + ranks.own)
        lessons = Lessons(fit, course, device)
        batches = course.batches(lessons.runs, generator)
        student = Student(fit, lessons.given(course.held_out[0].inputs), device)
        first = least = lessons.held_out_loss(student, ranks)
        if not (student.weights and (course.loss or first > 0) and math.isfinite(first)):
            return fit, first, least
        curvatures = {} if course.loss else lessons.curvatures(student, batches, generator, ranks)
        shared, best, caution = ranks.in_step(student), copy.deepcopy(student.state_dict()), 1.0
        optimizer = torch.optim.Adam(_rates(student, course.pace), betas=(0.9, 0.99), eps=1e-12)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: min((done + 1) / _WARM_UP, 1) * (1 + math.cos(math.pi * done / course.steps)) / 2
        )
        with step("Training", course.steps) as advance:
            for done, batch in zip(range(1, course.steps + 1), batches, strict=False):
                optimizer.zero_grad()
                with torch.enable_grad():
                    lessons.loss(shared, batch, generator).backward()
                _hold(curvatures, caution * max(done / course.steps, _LEAST_HOLD))
                if all(each.grad is None or each.grad.isfinite().all() for each in student.parameters()):
                    optimizer.step()
                schedule.step()
                student.keep_in_range()
                if done * _CHECKS % course.steps < _CHECKS:
                    if (found := lessons.held_out_loss(student, ranks)) < least:
                        least, fit, best = found, student.frozen(), copy.deepcopy(student.state_dict())
                    elif curvatures and not found < _ASTRAY * first:
                        student.load_state_dict(best)
                        caution *= _MORE_CAUTION
                advance(1)
    return fit, first, least


def _hold(curvatures: Mapping[Tensor, Tensor], strength: float) -> None:
    """Pull each weight back to its integer. At a strength of 1, it flips only where the gradient pays for a step.

    Else any steady gradient would flip it, and flip it back, which undoes what rounding with feedback had won.
    """
    for steps, curvature in curvatures.items():
        if steps.grad is not None:
            steps.grad.addcmul_(curvature, steps.detach() - steps.detach().round(), value=strength)


def _rates(student: Student, pace: float) -> list[dict[str, Any]]:
    weights = list(dict.fromkeys(student.weights.values()))
    return [
        {"params": [weight.steps for weight in weights], "lr": pace * _STEP_RATE},
        {"params": [weight.stretch for weight in weights], "lr": pace * _SCALE_RATE},
        {"params": [bias.shift for bias in student.biases.values()], "lr": pace * _BIAS_RATE},
    ]
