"""The last step: a Build, with the report on it."""

import logging
from collections.abc import Iterator
from typing import Any

from edgequant._backends.table import backend, open_runtime
from edgequant._build.build import Build
from edgequant._build.manifest import Manifest
from edgequant._errors import Error
from edgequant._quantize.layered import Layered
from edgequant._report import Port, Report
from edgequant._verify.features import lost_features
from edgequant._verify.sensitivity import Sensitivity

from .advice import advice
from .candidate import Candidate, Measured
from .diagnosis import drowned_parts, layers_of
from .findings import accuracy_warnings, calibration_warnings
from .flow import Solution
from .quantized_graph import precisions_in
from .recipe import write_recipe
from .roles import FITTED, HELD_OUT, VALIDATION
from .state_findings import growth_warnings, states_of, without_state

log = logging.getLogger("edgequant")


def compiled_build(solution: Solution) -> Build:
    """With its diagnosis. Ranking the layers takes too long for the fast effort."""
    problem, fitted, candidate = solution.problem, solution.fitted, solution.candidate
    options, observed, draft = problem.options, problem.observed, candidate.draft
    errors = Sensitivity({}, {})
    if options.effort != "fast":
        try:
            errors = solution.sensitivity()
        except Error as error:  # The files are sound without it.
            draft.notes.append(str(error))
    if fitted.plan.groups or options.effort != "fast":  # Dynamic activations need no ranges.
        draft.warnings += calibration_warnings(observed.samples, *without_state(problem.captured, candidate.job.runs))
    if observed.streams:
        draft.warnings += growth_warnings(problem.captured, observed.streams.stretches(FITTED, VALIDATION, HELD_OUT))
    draft.warnings += drowned_parts(solution.measured.outputs, problem.captured.output_names, fitted, observed.seen)
    draft.warnings += _lost_features(solution)
    layers = layers_of(fitted, errors, compressed=draft.npu is not None)
    how = f"at effort {options.effort}, seed {options.seed}" + ", with training" * bool(options.training)
    return _announced(
        build_of(
            candidate,
            precision_of(solution),
            solution.measured,
            layers=layers,
            goals=solution.goals,
            candidates=solution.tried,
            advice=tuple(advice(options, fitted.plan, solution.measured.outputs, layers)),
            recipe=write_recipe(
                problem.captured.module.graph, options.target, options.selection, options.thinning, how
            ),
        )
    )


def _lost_features(solution: Solution) -> Iterator[str]:
    problem, fitted = solution.problem, solution.fitted
    groups = map(fitted.plan.results.get, fitted.module.graph.find_nodes(op="placeholder"))
    parameters = (fitted.parameters.activations[group] if group else None for group in groups)
    inputs = list(zip(problem.captured.input_names, parameters, strict=True))
    has_16_bits = "a16w8" in problem.options.target.precisions
    return lost_features(problem.captured.module, inputs, problem.observed.seen, has_16_bits=has_16_bits)


def lowered_build(candidate: Candidate) -> Build:
    precision = ", ".join(sorted(map(str, precisions_in(candidate.job.simulation.graph)))) or "no weights"
    measured = candidate.measure(candidate.job.runs, "example, against the Q/DQ graph and not the float model")
    return _announced(build_of(candidate, precision, measured))


def build_of(candidate: Candidate, precision: str, measured: Measured, **diagnosis: Any) -> Build:
    job, draft, host = candidate.job, candidate.draft, candidate.host
    for name in draft.formats:
        backend(name).package(job, draft)
    findings = draft.findings()
    report = Report(
        job.target.name,
        precision,
        job.effort,
        measured_in=host.runtime if host else None,
        measured_on=measured.on,
        outputs=measured.outputs,
        interface=tuple(
            Port(side, port.name, port.dtype, port.shape, port.permutation, port.scale, port.zero_point)
            for side, ports in (("input", draft.inputs), ("output", draft.outputs))
            for port in ports
        ),
        state=states_of(job.captured, draft.inputs),
        warnings=(*accuracy_warnings(measured.outputs), *findings.pop("warnings")),
        **findings,
        **diagnosis,
    )
    for pair, initial in draft.initial_state(job).items():
        if job.captured.state[pair].any():
            draft.files[pair.role] = f"{pair.role}.bin", initial
    if job.captured.tokenizer:
        draft.files["tokenizer"] = "tokenizer.json", job.captured.tokenizer
    names = {role: name for role, (name, _) in draft.files.items()}
    interface = draft.inputs, draft.outputs, job.captured.results, job.captured.pixels, tuple(job.captured.state)
    manifest = Manifest(
        job.target.name, job.target.runtime, names, *interface, job.captured.decoder, job.captured.joins
    )
    return Build(manifest, {role: contents for role, (_, contents) in draft.files.items()}, report, open_runtime)


def precision_of(solution: Solution) -> str:
    selection = solution.problem.options.selection
    if isinstance(selection, Layered) and set(selection.layers.values()) - {selection.default}:
        used = {step.precision for step in solution.fitted.plan.weighted() if step.precision}
        names = [str(each) for each in sorted(used, key=lambda each: (each.activation_bits, each.weight_bits))]
        return f"mixed {names[0]} to {names[-1]}" if len(names) > 2 else " and ".join(names) or "no weights"
    return str(selection.default)


def _announced(build: Build) -> Build:
    """Warnings are logged too, since a script may not look at the report."""
    for warning in build.report.warnings:
        log.warning("edgequant: %s", warning)
    return build
