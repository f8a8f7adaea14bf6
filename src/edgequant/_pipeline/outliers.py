"""16 bits for those tensors of a transformer that 8 cannot hold.

A trained transformer keeps values in a few channels and tokens that are hundreds of times the others. Where they are
differs from model to model, so it is measured: each tensor's rounding is followed to the outputs.
"""

from collections import defaultdict
from collections.abc import Mapping

from torch import fx

from edgequant._capture.marks import COMPOSITE, widen
from edgequant._errors import Error
from edgequant._ops import size_of
from edgequant._quantize.groups import grouped
from edgequant._quantize.parameters import activation_parameters
from edgequant._quantize.plan import Group, Layer, Plan
from edgequant._recover.equalization import equalize
from edgequant._verify.sensitivity import rounding_errors

from .observations import Observed

_REASON = "outliers leave the other values too few steps"
_SIGNS = ("layer_norm", "rms_norm", "matmul", "scaled_dot_product_attention")  # Of a transformer, where they are wide.
_ENOUGH_DB = 30.0  # From what stays at 8 bits, before recovery.
_PRODUCTS_A_VALUE = 64  # So many 16-bit multiplications of a layer take as long as one value of another operator.


def widen_outliers(module: fx.GraphModule, plan: Plan, observed: Observed, seed: int) -> bool:
    """Mark the operators whose tensors remove the most error for their time, until little is left. Whether any were."""
    if not any(
        step.widened and step.precision and step.node.meta.get(COMPOSITE, step.operator) in _SIGNS for step in plan
    ):
        return False
    try:
        errors = _errors(module, plan := grouped(plan, module.graph, observed.ranges.observed), observed, seed)
    except Error:  # No gradient passes. The ranking will say so, and the report what the file keeps.
        return False
    around: dict[Group, set[fx.Node]] = defaultdict(set)
    for node, group in [*plan.results.items(), *((reader, group) for (_, reader), group in plan.edges.items())]:
        if node in plan.steps and not plan.steps[node].widened:
            around[group].add(node)
    for step in plan:  # A layer keeps to the activation that it absorbs.
        for nodes in around.values() if step.fused_into else ():
            if step.fused_into and not nodes.isdisjoint(pair := {step.node, step.fused_into}):
                nodes |= pair
    wide: set[fx.Node] = set()
    while sum(errors.values()) > 10 ** (-_ENOUGH_DB / 10):
        wide |= around[max(errors, key=lambda group: errors[group] / _time(plan, around[group] - wide))]
        errors = {group: error for group, error in errors.items() if around[group] - wide}
    widen(wide, _REASON, weighted=True)
    return bool(wide)


def _errors(module: fx.GraphModule, plan: Plan, observed: Observed, seed: int) -> Mapping[Group, float]:
    """Of each group of 8-bit tensors, once scale has been moved to the weights wherever that can be done."""
    ranges, copies = observed.ranges, {node: node for node in module.graph.nodes}
    if observed.evidence:
        module, copies = equalize(module, plan, observed.evidence.channels)
    chosen = activation_parameters(plan, ranges.of)
    roundings = dict.fromkeys([*plan.results.items(), *((node, group) for (node, _), group in plan.edges.items())])
    tables = {plan.results.get(step.node) for step in plan if step.op.table}  # 16 bits would double their flash.
    errors = dict.fromkeys((group for group in plan.groups if group.grid.dtype == "int8" and group not in tables), 0.0)
    asked = [(node, group) for node, group in roundings if group in errors and node in ranges.observed]
    runs = [run.inputs for run in observed.seen]
    found = rounding_errors(module, [(copies[node], chosen[group]) for node, group in asked], runs, seed)
    for (node, group), error in zip(asked, found, strict=True):
        if not (node in plan.steps and plan.steps[node].op.moves and plan.results.get(node) is group):
            errors[group] += error
    return errors


def _time(plan: Plan, nodes: set[fx.Node]) -> float:
    def each(node: fx.Node) -> float:
        step = plan.steps[node]
        if isinstance(step, Layer):
            return (
                size_of(step.call.weight)
                / step.call.weight.meta["val"].shape[step.call.roles.channel_axis]
                / _PRODUCTS_A_VALUE
            )
        return 0.0 if step.op.moves else 1.0

    return 1 + sum(size_of(node) * each(node) for node in nodes)
