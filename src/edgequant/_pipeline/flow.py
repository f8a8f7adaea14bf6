"""The steps, in their order. Compiling takes them all; a search repeats `solve`; placing and lowering take a part.

Options -> capture -> Plan -> calibrate -> recover -> Q/DQ graph -> back ends: emit, verify -> measure
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram

from edgequant._backends.job import Job
from edgequant._backends.table import backend
from edgequant._build.manifest import Decoder
from edgequant._capture import Captured
from edgequant._capture.decoder import decoder_of, from_any_place
from edgequant._capture.state import undeclared_state_notes
from edgequant._data.models import runnable
from edgequant._data.samples import Samples
from edgequant._data.texts import texts_in, tokenizer_of
from edgequant._errors import Error
from edgequant._quantize.insertion import insert_qdq
from edgequant._quantize.parameters import round_to_nearest
from edgequant._quantize.plan import Plan
from edgequant._quantize.planner import make_plan
from edgequant._quantize.widening import widening_notes
from edgequant._recover import Fit
from edgequant._recover.lessons import Course
from edgequant._report import Goal, Placement, Tried
from edgequant._transform.joined_outputs import widen_joined_outputs
from edgequant._verify.quality import Run
from edgequant._verify.sensitivity import Sensitivity, affordable_runs, estimate

from .budget import require_room
from .candidate import Candidate, Measured
from .fitting import fit
from .float_graph import float_graph
from .observations import Observed, observe
from .options import Options
from .outliers import widen_outliers
from .quantized_graph import precisions_in, quantized_graph
from .roles import FITTED, HELD_OUT, VALIDATION
from .streams import windows
from .training import on_own_data
from .training_data import reading

Model = nn.Module | ExportedProgram
_RANKED_TOKENS = 16  # Of a text. Ranking holds every tensor several times over.
_ANY_RANGE = (-4.0, 4.0)  # Placement goes by shapes, types and weights, and not by the activations' ranges.


@dataclass(frozen=True)
class Problem:
    """A captured model with its observed data. It can be solved for any selection, and for any lower effort."""

    options: Options
    captured: Captured
    plan: Plan
    observed: Observed
    notes: tuple[str, ...]
    course: Course | None  # That of the options' training.

    def but(self, **changes: Any) -> "Problem":
        options = replace(self.options, **changes)
        return replace(
            self, options=options, plan=_plan(options, self.captured) if "selection" in changes else self.plan
        )


@dataclass(frozen=True)
class Solution:
    problem: Problem
    fitted: Fit
    candidate: Candidate
    goals: tuple[Goal, ...] = ()  # Those of a budget.
    tried: tuple[Tried, ...] = ()

    @cached_property
    def measured(self) -> Measured:
        """The report's figures."""
        observed = self.problem.observed
        if not (observed.streams.stretches(HELD_OUT) if observed.streams else observed.held_out):
            return self._measure([VALIDATION, FITTED], "calibration samples, which also set the ranges")
        return self._measure([HELD_OUT], "held-out calibration samples", [VALIDATION, FITTED])

    def validated(self) -> Measured:
        """The figures that a search may choose by."""
        return self._measure([VALIDATION], "validation samples", [FITTED])

    def _measure(self, judged: Sequence[int], which: str, others: Sequence[int] = ()) -> Measured:
        observed = self.problem.observed
        if streams := observed.streams:
            first, rest = streams.stretches(*judged), streams.stretches(*others)
            return self.candidate.measure_streams(first or rest, which, rest if first else ())
        if self.problem.captured.decoder:
            return self.candidate.measure_text(observed.runs(*judged), which)
        return self.candidate.measure(observed.runs(*judged), which, observed.runs(*others))

    def sensitivity(self) -> Sensitivity:
        module, observed, state = self.fitted.module, self.problem.observed, self.problem.captured.state
        runs, steps = observed.seen, 1
        if observed.streams:
            stretches = observed.streams.stretches(VALIDATION, FITTED)
            runs, steps = windows(module, state, stretches, 2 * affordable_runs(module.graph))
        inputs = [run.inputs for run in runs]
        if self.problem.captured.decoder:
            inputs = [(ids[:, :_RANKED_TOKENS], start) for ids, start in inputs]
        return estimate(module, self.candidate.job.simulation, inputs, self.problem.options.seed, state, steps)


def pose(options: Options, model: Model, calibration: Any, example: Any) -> Problem:
    """All that needs the user's model or data."""
    options.require_packages()
    captured, samples = _capture(options, model, calibration, example)
    notes = (*samples.binding.notes, *captured.notes, *undeclared_state_notes(captured))
    if isinstance(model, nn.Module) and any(part.training for part in model.modules()):
        notes += ("The model is in training mode. It was compiled as in eval mode, and left as it was.",)
    if options.recipe:
        options = replace(options, selection=options.recipe.applied_to(captured.module.graph, options.selection))
    plan = _plan(options, captured)
    if options.budget:
        require_room(options.budget, plan)
    options.thinning.cuts(captured.module.graph)  # A recipe's faults show before the work.
    read = options.training and reading(options, model, captured, samples)
    observed = observe(options, captured, plan, samples)
    course = on_own_data(options.training, read, captured, observed.held_out) if options.training and read else None
    if widen_joined_outputs(captured.module.graph, observed.ranges.observed):
        plan = _plan(options, captured)
    if widen_outliers(captured.module, plan, observed, options.seed):
        plan = _plan(options, captured)
    return Problem(options, captured, plan, observed, notes, course)


def solve(problem: Problem, formats: Sequence[str] | None = None) -> Solution:
    """Verified files, in all of the target's formats or in the first few."""
    options = problem.options
    fitted = fit(options, problem.captured, problem.plan, problem.observed, problem.course)
    simulation = insert_qdq(fitted.module, fitted.plan, fitted.parameters)
    runs = [*problem.observed.seen, *problem.observed.held_out]
    candidate = Candidate(_job(options, problem.captured, simulation, fitted.plan, runs))
    candidate.draft.notes += (*problem.notes, *widening_notes(fitted.plan, options.selection), *fitted.notes)
    candidate.write(formats)
    return Solution(problem, fitted, candidate)


def lower(options: Options, quantized: Model, example: Any) -> Candidate:
    options.require_packages()
    captured, run = quantized_graph(quantized, example, options.target)
    if options.io is None:
        is_dynamic = any(precision.dynamic for precision in precisions_in(captured.module.graph))
        options = replace(options, io="float" if is_dynamic else "integer")
    candidate = Candidate(_job(options, captured, captured.module, None, [run]))
    candidate.write()
    return candidate


def place(options: Options, model: Model, example: tuple[Any, ...]) -> tuple[Placement, ...]:
    """From the model and its input shapes alone. What the target cannot take is the Error that compiling would give."""
    captured, _ = _capture(options, model, [example], example)
    plan = _plan(options, captured)
    simulation = insert_qdq(captured.module, plan, round_to_nearest(plan, lambda _: _ANY_RANGE))
    return backend(options.target.formats[0]).place(_job(options, captured, simulation, plan, ()))


def _capture(options: Options, model: Model, calibration: Any, example: Any) -> tuple[Captured, Samples]:
    module, program = runnable(model), model if isinstance(model, ExportedProgram) else None
    if options.context:
        return _capture_decoder(options, module, decoder_of(module, options.context), calibration, example)
    any_shape, state = options.any_shape, options.state
    samples = Samples(module, calibration, example, program, any_shape=any_shape, pixels=options.pixels, state=state)
    return float_graph(program or module, samples.binding, options, is_stream=samples.are_streams), samples


def _capture_decoder(
    options: Options, model: nn.Module, decoder: Decoder, data: Any, example: Any
) -> tuple[Captured, Samples]:
    if example is not None:
        raise Error("A decoder's file takes any number of tokens up to its context, so leave out example_inputs.")
    start, texts = torch.zeros(1, dtype=torch.int64), texts_in(data, model, decoder)
    module, example = from_any_place(model, decoder), (torch.ones(1, 2, dtype=torch.int64), start)
    samples = Samples(module, ((ids, start) for ids in texts), example, None, any_shape=True)
    shapes = {"input_ids": {1: Dim.DYNAMIC(max=decoder.context)}}
    captured = float_graph(module, samples.binding, replace(options, dynamic_shapes=shapes))
    tokenizer = tokenizer_of(model).backend_tokenizer.to_str().encode() if isinstance(data, str | PathLike) else None
    return replace(captured, decoder=decoder, tokenizer=tokenizer), samples


def _plan(options: Options, captured: Captured) -> Plan:
    return make_plan(captured.module.graph, options.target, options.selection)


def _job(
    options: Options, captured: Captured, simulation: fx.GraphModule, plan: Plan | None, runs: Sequence[Run]
) -> Job:
    assert options.io
    interface = options.io, options.layout, options.name
    return Job(simulation, captured, plan, runs, options.target, *interface, options.effort)
