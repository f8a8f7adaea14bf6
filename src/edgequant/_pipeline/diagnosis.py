"""Where a build's error comes from and its flash goes, layer by layer."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
from torch import fx

from edgequant._quantize.parameters import QuantizedWeight
from edgequant._quantize.plan import Plan, Step
from edgequant._recover import Fit
from edgequant._report import Layer, OutputQuality
from edgequant._report.text import named
from edgequant._verify.joins import smallest_parts
from edgequant._verify.quality import Run
from edgequant._verify.sensitivity import Sensitivity
from edgequant._verify.slices import DEAD_RATIO, DROWNED_DB, DROWNED_RATIO

from .findings import SIXTEEN_BITS

Row = tuple[str, str, str]  # A module, a precision and its reason.
_BYTES_A_CHANNEL = 10  # Its bias and its scale.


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


def layers_of(fitted: Fit, errors: Sensitivity, *, compressed: bool) -> tuple[Layer, ...]:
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


def drowned_parts(
    outputs: Sequence[OutputQuality], names: Sequence[str], fitted: Fit, runs: Sequence[Run]
) -> Iterator[str]:
    """Inside the model. An output that was found drowned on the file itself has its warning already."""
    plan, end = fitted.plan, fitted.module.graph.output_node()
    results = dict(zip(names, cast(list[fx.Node], end.args[0]), strict=True))
    told = {plan.edges.get((results[output.name], end)) for output in outputs if output.drowned}
    for part in smallest_parts(fitted.module, plan, fitted.parameters, [run.inputs for run in runs]):
        is_drowned = part.sqnr_db < DROWNED_DB and DROWNED_RATIO < part.times_smaller < DEAD_RATIO
        if is_drowned and plan.results[part.step.node] not in told:
            yield (
                f"The concatenation in {named(part.step.module)} joins parts of very different range. Its part "
                f"{part.index} is {part.times_smaller:,.0f} times smaller than the whole and keeps "
                f"{part.sqnr_db:.1f} dB. Keep the parts separate or scale them alike, {SIXTEEN_BITS}."
            )
