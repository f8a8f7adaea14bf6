"""Adding to a build's report where its error comes from, what is wrong, and what to try."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
from torch import fx

from edgequant._build.build import Build, manifest_of, with_report
from edgequant._quantize.parameters import QuantizedWeight
from edgequant._quantize.plan import Plan, Step
from edgequant._report import Layer, Port, Report
from edgequant._report.text import named
from edgequant._verify.joins import smallest_parts
from edgequant._verify.quality import DEAD_RATIO, DROWNED_DB, DROWNED_RATIO
from edgequant._verify.sensitivity import Sensitivity

from .findings import SIXTEEN_BITS, accuracy_warnings, advice, calibration_warnings
from .observations import Fit, Observed
from .problem import Problem
from .recipe import write_recipe

Row = tuple[str, str, str]  # A module, a precision and its reason.
_BYTES_A_CHANNEL = 10  # Its bias and its scale.
log = logging.getLogger("edgequant")


def concluded(build: Build) -> Build:
    """What any build's report gets, however it was quantized. Warnings are logged too, since a script may not look."""
    manifest, report = manifest_of(build), build.report
    ports = tuple(
        Port(side, port.name, port.dtype, port.shape, port.permutation, port.scale, port.zero_point)
        for side, ports in (("input", manifest.inputs), ("output", manifest.outputs))
        for port in ports
    )
    warnings = tuple(dict.fromkeys((*accuracy_warnings(report), *report.warnings)))
    for warning in warnings:
        log.warning("edgequant: %s", warning)
    return with_report(build, replace(report, interface=ports, warnings=warnings))


def diagnosed(build: Build, problem: Problem, observed: Observed, fitted: Fit, errors: Sensitivity | None) -> Build:
    report = build.report
    uses_data = bool(fitted.plan.groups) or problem.effort != "fast"  # Dynamic activations need no ranges.
    warnings = (
        *report.warnings,
        *(calibration_warnings(observed.count, observed.runs, problem.captured.input_names) if uses_data else ()),
        *_drowned_parts(report, fitted, observed),
    )
    layers = _layers(fitted, errors or Sensitivity({}, {}), compressed=report.npu is not None)
    report = replace(report, layers=layers, warnings=warnings, recipe=write_recipe(problem))
    return concluded(with_report(build, replace(report, advice=tuple(advice(report, problem.target)))))


def stored_bytes(weight: QuantizedWeight, step: Step, *, compressed: bool) -> int:
    """An NPU's compiler codes weights at about their entropy. Other files hold a byte each, or pack groups."""
    assert step.precision
    bits = float(step.precision.weight_bits if step.precision.group_size else 8)
    if compressed:
        values = weight.values.flatten().numpy(force=True)
        shares = np.bincount(values[:: len(values) // 20011 + 1].view(np.uint8))
        shares = shares[shares > 0] / shares.sum()
        bits = float(-(shares * np.log2(shares)).sum())
    each = 2 if step.precision.group_size else _BYTES_A_CHANNEL
    return round(weight.values.numel() * bits / 8) + each * weight.scales.numel()


def _owners(plan: Plan) -> dict[str, Step]:
    """By node name, the step that answers for it: an absorbed activation's is its layer, an input's its reader."""
    owners = {step.node.name: step for step in plan}
    owners |= {step.fused_into.name: step for step in plan if step.fused_into}
    for step in plan:
        for operand in step.node.all_input_nodes:
            owners.setdefault(operand.name, step)
    return owners


def _layers(fitted: Fit, errors: Sensitivity, *, compressed: bool) -> tuple[Layer, ...]:
    def row(step: Step) -> Row:
        return step.module, str(step.precision or "float"), step.reason

    owners, operators = _owners(fitted.plan), defaultdict(list)
    flash: Counter[Row] = Counter()
    weights: dict[Row, float] = defaultdict(float)
    activations: dict[Row, float] = defaultdict(float)
    for step in fitted.plan:
        operators[row(owners[step.node.name])].append(step.operator)
        if weight := fitted.parameters.weights.get(step.node):
            flash[row(step)] += stored_bytes(weight, step, compressed=compressed)
    total = errors.total or 1.0
    for shares, found in ((weights, errors.weights), (activations, errors.activations)):
        for name in filter(owners.__contains__, found):
            shares[row(owners[name])] += found[name] / total
    return tuple(
        Layer(key[0], ", ".join(dict.fromkeys(names)), key[1], key[2], flash[key], weights[key], activations[key])
        for key, names in operators.items()
    )


def _drowned_parts(report: Report, fitted: Fit, observed: Observed) -> Iterator[str]:
    """Inside the model. An output that was found drowned on the file itself has its warning already."""
    plan, end = fitted.plan, fitted.module.graph.output_node()
    results = zip(cast(list[fx.Node], end.args[0]), report.outputs, strict=False)
    told = {plan.edges.get((node, end)) for node, output in results if output.drowned}
    for part in smallest_parts(fitted.module, plan, fitted.parameters, [run.inputs for run in observed.runs]):
        is_drowned = part.sqnr_db < DROWNED_DB and DROWNED_RATIO < part.times_smaller < DEAD_RATIO
        if is_drowned and plan.results[part.step.node] not in told:
            yield (
                f"The concatenation in {named(part.step.module)} joins parts of very different range. Its part "
                f"{part.index} is {part.times_smaller:,.0f} times smaller than the whole and keeps "
                f"{part.sqnr_db:.1f} dB. Keep the parts separate or scale them alike, {SIXTEEN_BITS}."
            )
