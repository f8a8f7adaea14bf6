"""The last steps before observers become Q/DQ nodes. They run inside torchao's own convert_pt2e."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from edgequant._capture import constant_value
from edgequant._numerics import QParams
from edgequant._quantize.groups import grouped
from edgequant._quantize.parameters import activation_parameters, least_weight_scales
from edgequant._quantize.plan import Group, Plan
from edgequant._quantize.planner import make_plan
from edgequant._quantize.selection import Selection
from edgequant._targets import load_target
from edgequant._torch import allow_removal
from edgequant._transform import canonicalize
from edgequant._transform.folds import has_statistics
from edgequant._transform.modes import to_inference

from . import norms
from .observers import Tap, observer_in
from .view import View

_decomposed = torch.ops.quantized_decomposed


class Finisher(ObserverBase):
    """The first node of a prepared graph. It does nothing until convert_pt2e, which calls `convert` on an observer."""

    _is_impure = True  # Or torch.fx would remove it as dead code.

    def __init__(self, target: str, selection: Selection) -> None:
        super().__init__(torch.float32)
        self.target, self.selection = target, selection
        self.register_buffer("nothing", torch.zeros(()), persistent=False)  # An observer must have an operand.

    def attach(self, module: fx.GraphModule) -> None:
        module.add_submodule("edgequant_finisher", self)
        with module.graph.inserting_before(next(iter(module.graph.nodes))):
            module.graph.call_module("edgequant_finisher", (module.graph.get_attr("edgequant_finisher.nothing"),))

    def forward(self, nothing: torch.Tensor) -> None:
        pass

    def calculate_qparams(self) -> Any:
        raise NotImplementedError("It observes nothing.")

    def convert(self, module: fx.GraphModule, own_node: fx.Node) -> None:
        if unseen := uncalibrated(module):
            warnings.warn(unseen, stacklevel=2)
        graph = module.graph
        graph.erase_node(own_node)
        for node in list(graph.nodes):
            if node.op == "call_module" and node.args:
                node.meta["val"] = node.all_input_nodes[0].meta["val"]
            elif node.op == "call_module":  # Those for training alone.
                allow_removal(module.get_submodule(node.target))
        to_inference(graph)
        for norm in [node for node in graph.nodes if has_statistics(node)]:
            norms.fold(norm)
        canonicalize(module, keep=lambda _: True)  # What was computed from parameters is now constant.
        one_node_a_tensor(graph)
        view = View.of(module)
        seen = {view.seen[node]: tap.seen for node, tap in _taps(graph.nodes).items() if tap.seen}
        _settle(view, grouped(make_plan(view.graph, load_target(self.target), self.selection), view.graph, seen))
        _forget_dynamic_specs(graph)


def uncalibrated(module: torch.nn.Module) -> str | None:
    """What to tell someone who converts a model that has seen no data."""
    taps = [tap for tap in module.modules() if isinstance(tap, Tap) and not tap.is_weight]
    if taps and not any(tap.calls.any() for tap in taps):
        return "The prepared model has not been run, so its ranges are unknown. Call it on samples before converting."
    return None


def one_node_a_tensor(graph: fx.Graph) -> None:
    """torchao deletes a stored tensor when one of the nodes that fetch it is folded away, though others remain."""
    first: dict[Any, fx.Node] = {}
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        if first.setdefault(node.target, node) is not node:
            node.replace_all_uses_with(first[node.target])
            graph.erase_node(node)


def _taps(nodes: Iterable[Any]) -> dict[fx.Node, Tap]:
    called = {node: node.graph.owning_module.get_submodule(node.target) for node in nodes if node.op == "call_module"}
    return {node: tap for node, tap in called.items() if isinstance(tap, Tap)}


def _settle(view: View, plan: Plan) -> None:
    """Give the taps the parameters that eq.compile would: shared ranges are split, and too fine scales are raised."""
    taps: dict[Group, list[Tap]] = {group: [] for group in plan.groups}
    homes = {tap: group for node, group in plan.results.items() for tap in _taps(view.source[node].users).values()}
    for tap, group in homes.items():
        taps[group].append(tap)
    for edge, group in plan.edges.items():
        for tap in _taps(view.operands(*edge)).values():
            taps[group].append(tap)
            homes.setdefault(tap, group)
    observed = {group: _parameters(group, found) for group, found in taps.items()}
    chosen = activation_parameters(plan, lambda group: observed[group].real_range)
    for group, q in chosen.items():
        if q.scale < 1.01 * observed[group].scale or not taps[group] or taps[group][0].is_fixed:
            chosen[group] = observed[group]
    for tap, group in homes.items():
        tap.settled = torch.tensor([chosen[group].scale]), torch.tensor([chosen[group].zero_point])
    for edge, group in plan.edges.items():
        for operand, tap in _taps(view.operands(*edge)).items():
            if homes[tap] is not group:
                _requantize(operand, view.source[edge[1]], chosen[group])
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
    scale, zero_point = tap.observer.calculate_qparams(members) if tap.seen else tap.calculate_qparams()
    return QParams(float(scale), int(zero_point), group.grid.dtype, tap.quant_min, tap.quant_max)


def _requantize(operand: fx.Node, reader: fx.Node, q: QParams) -> None:
    value, settings = operand, (q.scale, q.zero_point, q.qmin, q.qmax, getattr(torch, q.dtype))
    with reader.graph.inserting_before(reader):
        for op in (_decomposed.quantize_per_tensor.default, _decomposed.dequantize_per_tensor.default):
            value = reader.graph.call_function(op, (value, *settings))
    reader.replace_input_with(operand, value)


def _observe_afresh(tap: Tap, weight: torch.Tensor) -> None:
    """The last step of training changed the weight after it was observed."""
    observer = observer_in(tap.observer)
    if isinstance(tap.observer, FakeQuantizeBase) and hasattr(tap.observer, "toggle_qparam_learning"):
        return  # Its scales were learnt, not observed.
    if hasattr(observer, "min_val") and not hasattr(observer, "histogram"):
        observer.reset_min_max_vals()
    tap.rule(weight)
    observer(weight)


def _forget_dynamic_specs(graph: fx.Graph) -> None:
    """torchao looks for a dynamic spec's nodes from the operand that was annotated, which may be gone by now."""
    for node in graph.nodes:
        if annotation := node.meta.get(Q_ANNOTATION_KEY):
            static = {
                x: spec for x, spec in annotation.input_qspec_map.items() if not getattr(spec, "is_dynamic", False)
            }
            node.meta[Q_ANNOTATION_KEY] = replace(annotation, input_qspec_map=static)
