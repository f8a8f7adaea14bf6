"""The final parameters of a prepared graph, by the same policy as eq.compile's."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torchao.quantization.pt2e import FakeQuantizeBase

from edgequant._capture import constant_value
from edgequant._numerics import QParams
from edgequant._ops import is_constant
from edgequant._quantize.clipping import clippable, least_error_range
from edgequant._quantize.groups import grouped
from edgequant._quantize.parameters import activation_parameters, least_weight_scales
from edgequant._quantize.plan import Group, Plan

from .dialect import Dialect
from .observers import RangeObserver, Tap, observer_in
from .view import View

_decomposed = torch.ops.quantized_decomposed


def settle(view: View, plan: Plan, dialect: Dialect) -> None:
    """Split far too wide shared ranges, clip rare extremes, raise too fine scales, and tell the taps."""
    seen = {view.seen[node]: tap.seen for node, tap in _taps(view.seen).items() if tap.seen}
    plan = grouped(plan, view.graph, seen)
    chosen = _settle_activations(view, plan)
    _settle_weights(view, plan, chosen)
    wanted = {edge: chosen[group] for edge, group in plan.edges.items()}
    for step in plan:
        if step.call and (result := plan.result_of(step)):
            edges = [(operand, step.node) for operand in step.call.inputs]
            asked = dialect.reads_at(step, plan, [wanted.get(edge) for edge in edges], chosen[result])
            wanted |= {edge: q for edge, q in zip(edges, asked, strict=True) if q}
    for (producer, consumer), q in wanted.items():
        for operand in view.operands(producer, consumer):
            if not ((tap := _taps([operand]).get(operand)) and _parameters_of(tap, q.dtype) == q):
                _round(operand, view.source[consumer], q, afresh=bool(tap) and is_constant(producer))


def _taps(nodes: Iterable[Any]) -> dict[fx.Node, Tap]:
    called = {node: node.graph.owning_module.get_submodule(node.target) for node in nodes if node.op == "call_module"}
    return {node: tap for node, tap in called.items() if isinstance(tap, Tap)}


def _settle_activations(view: View, plan: Plan) -> dict[Group, QParams]:
    taps: dict[Group, list[Tap]] = {group: [] for group in plan.groups}
    homes = {tap: group for node, group in plan.results.items() for tap in _taps(view.source[node].users).values()}
    for tap, group in homes.items():
        taps[group].append(tap)
    for edge, group in plan.edges.items():
        for tap in _taps(view.operands(*edge)).values():
            taps[group].append(tap)
            homes.setdefault(tap, group)
    observed = {group: _parameters(group, found) for group, found in taps.items()}
    for group in clippable(plan, view.graph.output_node()):
        if (observer := _sole_observer(group, taps)) is not None:
            # Plain squared error, by which ExecuTorch's observers choose too.
            clipped = group.grid.covering(*least_error_range(observer.kept, group.grid, observed[group].real_range, 1))
            observed[group] = clipped if clipped.scale >= observer.eps else observed[group]
    chosen = activation_parameters(plan, lambda group: observed[group].real_range)
    for group, q in chosen.items():
        if q.scale < 1.01 * observed[group].scale or not taps[group] or taps[group][0].is_fixed:
            chosen[group] = observed[group]
    for tap, group in homes.items():
        tap.settled = torch.tensor([chosen[group].scale]), torch.tensor([chosen[group].zero_point])
    return chosen


def _sole_observer(group: Group, taps: Mapping[Group, list[Tap]]) -> RangeObserver | None:
    """Ours, if it calibrated this group and kept no values of another."""
    observer = taps[group][0].observer if taps[group] else None
    others = (tap.observer for other, found in taps.items() if other is not group for tap in found)
    return observer if isinstance(observer, RangeObserver) and observer.kept and observer not in others else None


def _settle_weights(view: View, plan: Plan, chosen: Mapping[Group, QParams]) -> None:
    for step in plan.weighted():
        assert step.call and step.call.weight
        weight, bias = constant_value(step.call.weight), constant_value(step.call.bias) if step.call.bias else None
        for tap in _taps(view.operands(step.call.weight, step.node)).values():
            _observe_afresh(tap, weight)
            scales, zeros = tap.calculate_qparams()
            least = least_weight_scales(step, plan, chosen, bias).to(scales.device)
            tap.settled = scales.maximum(least if len(scales.flatten()) > 1 else least.max()), zeros


def _parameters(group: Group, taps: list[Tap]) -> QParams:
    if not taps:  # An input that nothing reads.
        return group.grid.covering(0, 0)
    tap = taps[0]
    members = [each.member for each in taps if each.observer is tap.observer and each.seen]
    return _parameters_of(tap, group.grid.dtype, tap.observer.calculate_qparams(members) if tap.seen else None)


def _parameters_of(tap: Tap, dtype: str, numbers: Any = None) -> QParams:
    scale, zero_point = numbers or tap.calculate_qparams()
    return QParams(float(scale), int(zero_point), dtype, tap.quant_min, tap.quant_max)


def _round(operand: fx.Node, reader: fx.Node, q: QParams, *, afresh: bool) -> None:
    """Give one reader its own Q/DQ pair: after the operand, or `afresh` in the place of its tap."""
    value, settings = operand.args[0] if afresh else operand, (q.scale, q.zero_point, q.qmin, q.qmax)
    with reader.graph.inserting_before(reader):
        for op in (_decomposed.quantize_per_tensor.default, _decomposed.dequantize_per_tensor.default):
            value = reader.graph.call_function(op, (value, *settings, getattr(torch, q.dtype)))
    reader.replace_input_with(operand, value)  # type: ignore[arg-type]


def _observe_afresh(tap: Tap, weight: torch.Tensor) -> None:
    """The last step of training changed the weight after it was observed."""
    observer = observer_in(tap.observer)
    if isinstance(tap.observer, FakeQuantizeBase) and hasattr(tap.observer, "toggle_qparam_learning"):
        return  # Its scales were learnt, not observed.
    if hasattr(observer, "min_val") and not hasattr(observer, "histogram"):
        observer.reset_min_max_vals()
    tap.rule(weight)
    observer(weight)
