"""What to try for less error, in words that can be pasted into the next call."""

from collections.abc import Iterator, Sequence

from edgequant._quantize.plan import Plan
from edgequant._report import Layer, OutputQuality
from edgequant._report.text import named
from edgequant._targets import Precision, Target

from .options import Options

_GOOD_DB = 40.0
_WORTH_NAMING = 0.1  # A layer's share of the error.
_MOST_OVERRIDES = 6


def advice(options: Options, plan: Plan, outputs: Sequence[OutputQuality], layers: Sequence[Layer]) -> Iterator[str]:
    if options.effort == "fast":
        yield "effort='default' recovers accuracy, and ranks the layers by their share of the error."
    if any(output.drowned for output in outputs) and not options.split_outputs:
        yield "split_outputs=True (--split-outputs) gives each part of a concatenated output its own scale."
    if options.budget or all(output.sqnr_db >= _GOOD_DB for output in outputs):
        return
    worst = sorted((layer for layer in layers if layer.error >= _WORTH_NAMING), key=lambda layer: -layer.error)[:3]
    yield from filter(None, (_remedy(layer, plan, options.target) for layer in worst))
    from_weights = sum(layer.weight_error for layer in layers)
    if options.effort == "default" and from_weights > 0.5:
        yield "Most of the error is from weights, whose rounding effort='best' learns."
    default = options.selection.default
    if not worst and 0 < from_weights <= 0.5 and default and _wider(default, options.target):
        yield f"The error is spread over many layers' activations: try precision={_wider(default, options.target)!r}."


def _remedy(layer: Layer, plan: Plan, target: Target) -> str | None:
    if layer.precision not in target.precisions:
        return None
    now, is_weights = Precision.parse(layer.precision), layer.weight_error > layer.activation_error
    place = f"The layer {layer.module!r}" if layer.module else f"The code in {named(layer.module)} ({layer.operators})"
    cause = f"{place} gives {layer.error:.0%} of the error, most from {'weights' if is_weights else 'activations'}"
    finer = str(Precision(now.activation_bits, 8, now.dynamic)) if is_weights else _wider(now, target)
    if finer is None or finer == layer.precision or finer not in target.precisions:
        if not layer.module:
            return f"{cause}, and can take no more bits: scale its operands alike, or move it out of the model."
        floated = f"overrides={{{layer.module!r}: None}}"
        return f"{cause}, and can take no more bits: try {floated}{', which runs on the CPU' * bool(target.npu)}."
    modules = [layer.module] if is_weights else _around(layer.module, plan)
    if "" in modules or len(modules) > _MOST_OVERRIDES:  # No override selects forward's own operators alone.
        return f"{cause}: try precision={finer!r}."
    return f"{cause}: try overrides={dict.fromkeys(modules, finer)!r}."


def _wider(precision: Precision, target: Target) -> str | None:
    name = f"a16w{precision.weight_bits}"
    return name if name in target.precisions and name != str(precision) and not precision.dynamic else None


def _around(module: str, plan: Plan) -> list[str]:
    """A tensor has 16 bits only if all that write and read it do. A model's input counts with its reader."""
    steps = [step for step in plan if step.module == module]
    given = [x for step in steps for x in step.node.all_input_nodes if x.op == "placeholder"]
    groups = {*map(plan.result_of, steps), *map(plan.results.get, given)} - {None}
    readers = {reader for (_, reader), group in plan.edges.items() if group in groups}
    touching = [step for step in plan if step in steps or step.node in readers or plan.result_of(step) in groups]
    absorbed = [plan.steps[step.fused_into] for step in touching if step.fused_into]
    return list(dict.fromkeys(step.module for step in (*touching, *absorbed)))
