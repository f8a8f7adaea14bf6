"""The Plan, translated into torchao's annotations."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    FixedQParamsQuantizationSpec,
    QuantizationAnnotation,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from edgequant._capture import FLOAT
from edgequant._errors import Error
from edgequant._numerics import integer_range
from edgequant._ops import Weighted, read, shape_of
from edgequant._quantize.fills import harmless_fills
from edgequant._quantize.plan import Configured, Edge, Group, Layer, Plan, Step
from edgequant._quantize.ranges import RangeRule, place_of
from edgequant._quantize.selection import Selection
from edgequant._transform.modes import is_dropout

from . import norms
from .configs import fake_quantizing, least_scale, on_axis, weight_spec
from .dialect import Dialect, tag
from .observers import PER_CHANNEL, Peak, RangeObserver, Tap, observer_in
from .view import View

Slot = fx.Node | Edge  # What torchao observes: a node's result, or what one consumer reads of it.


class Annotator:
    """The plan is of the view's nodes, and slots are of the module's."""

    def __init__(self, view: View, plan: Plan, selection: Selection, dialect: Dialect, training: bool) -> None:
        self.view, self.plan, self.selection, self.dialect, self.training = view, plan, selection, dialect, training
        self.slots: dict[Group, dict[Slot, fx.Node]] = defaultdict(dict)  # Each slot, with whose value it holds.
        self.weights: dict[Edge, Step] = {}

    def annotate(self) -> None:
        for step in self.plan:
            self._mark(step)
        asked: dict[Group, list[Any]] = defaultdict(list)
        for node in self.view.graph.nodes:
            for operand in node.all_input_nodes:
                if group := self.plan.edges.get((operand, node)):
                    self.slots[group] |= dict.fromkeys(self._edge_slots(operand, node), operand)
                    asked[group] += self._asked(node, reads=True)
            if group := self.plan.results.get(node):
                self.slots[group][self.view.result(node)] = node
                asked[group] += self._asked(node, reads=False)
        for group, slots in self.slots.items():
            first, *others = slots
            _set(first, self._activation_spec(group, asked[group]))
            for slot in others:
                _set(slot, SharedQuantizationSpec(first))
        for step in self.plan.weighted():
            self._annotate_weights(step)

    def tap(self, observers: dict[Slot, Any]) -> None:
        """Give each tensor its own way into the observer that torchao made for its group."""
        fills = harmless_fills(self.view.graph)
        for group, slots in self.slots.items():
            shared, values = observers[next(iter(slots))], list(dict.fromkeys(slots.values()))
            if isinstance(ranges := observer_in(shared), RangeObserver):
                ranges.expect(len(values))
            own = {
                value: Tap(shared, RangeRule.of(value, self.plan, fills), index if value in group.members else None)
                for index, value in enumerate(values)
            }
            observers.update({slot: own[value] for slot, value in slots.items()})
        for edge, step in self.weights.items():
            observers[edge] = Tap(observers[edge], RangeRule(place_of(step), "weight"))
        for layer in {self.view.source[step.node] for step in self.weights.values()}:
            for operand, spec in _annotation(layer).input_qspec_map.items():
                if isinstance(spec, DerivedQuantizationSpec):
                    observers[operand, layer].obs_or_fqs = [observers[source] for source in spec.derived_from]

    def watch_fused_functions(self, module: fx.GraphModule) -> None:
        for step in self.plan:
            if step.fused_into and (call := self.plan.steps[step.fused_into].call) and call.op.flat_beyond:
                function = self.view.source[call.node]
                module.add_submodule(name := f"edgequant_peak_{function.name}", Peak())
                with module.graph.inserting_before(function):
                    function.update_arg(0, module.graph.call_module(name, function.args[:1]))

    def _mark(self, step: Step) -> None:
        node = self.view.source[step.node]
        if Q_ANNOTATION_KEY in node.meta:  # By a quantizer of the user's.
            return
        if step.precision is None:
            node.meta[FLOAT] = True
        else:
            tag(node, self.dialect.tags)
        # torchao refuses an annotated node that has tensors or lists among its keywords.
        if not any(isinstance(value, fx.Node | list | tuple) for value in node.kwargs.values()):
            _annotation(node)

    def _edge_slots(self, producer: fx.Node, consumer: fx.Node) -> list[Slot]:
        """Dropout scales values up, so its result is not rounded again: that would clip it or widen the range."""
        is_rounded = self.plan.results.get(producer) is self.plan.edges[producer, consumer]
        operands = self.view.operands(producer, consumer)
        return [(x, self.view.source[consumer]) for x in operands if not (is_rounded and is_dropout(x))]

    def _asked(self, node: fx.Node, *, reads: bool) -> list[tuple[bool, Any]]:
        """The spec that a node's config has for what it reads or gives, and whether that was set for IO."""
        is_io = node not in self.plan.steps
        precision: Any = self.selection.io if is_io else self.plan.steps[node].precision
        if not isinstance(precision, Configured):  # An input or output that follows its neighbours.
            return []
        is_input = reads != is_io
        return [(is_io, precision.config.input_activation if is_input else precision.config.output_activation)]

    def _activation_spec(self, group: Group, asked: list[tuple[bool, Any]]) -> Any:
        """Where tensors with different observers share parameters, the IO's serves, or else the first one's."""
        specs = [spec for _, spec in sorted(asked, key=lambda entry: not entry[0])]
        specs = specs or [self._followed(group).config.output_activation]
        fixed = {spec for spec in specs if isinstance(spec, FixedQParamsQuantizationSpec)}
        grid, q = group.grid, group.fixed
        dtype, scheme = (
            getattr(torch, grid.dtype),
            torch.per_tensor_symmetric if grid.symmetric else torch.per_tensor_affine,
        )
        choices = {(spec.scale, spec.zero_point) for spec in (*fixed, q) if spec}
        if len(choices) > 1:
            raise Error(
                f"{group.members[0].name} is given fixed parameters that differ, by the configs or the target: "
                f"{sorted(choices)}. Use a QuantizationSpec with an observer instead."
            )
        if q:
            return FixedQParamsQuantizationSpec(dtype, q.scale, q.zero_point, q.qmin, q.qmax, torch.per_tensor_affine)
        spec = replace(
            next(iter(fixed), specs[0]), dtype=dtype, quant_min=grid.qmin, quant_max=grid.qmax, qscheme=scheme
        )
        return fake_quantizing(spec) if self.training else spec

    def _followed(self, group: Group) -> Any:
        """The precision of an input or output that no quantized operator touches."""
        near = [node for member in group.members for node in (member, *member.users) if node in self.plan.steps]
        chosen = [precision for node in near if (precision := self.selection.choose(node)[0])]
        return max(chosen, key=lambda precision: precision.activation_bits, default=self.selection.default)

    def _annotate_weights(self, step: Layer) -> None:
        assert step.call and isinstance(step.precision, Configured)
        node, config = self.view.source[step.node], step.precision.config
        if config.weight is None:
            raise Error(
                f"The config of {place_of(step)} has no weight spec. Give it one, or pass None to leave it float."
            )
        roles: Any = step.call.roles
        spec = replace(
            config.weight, quant_min=step.precision.weight_limits[0], quant_max=step.precision.weight_limits[1]
        )
        if spec.qscheme in PER_CHANNEL and not self.dialect.has_channel_scales(step):
            spec = weight_spec(False, *step.precision.weight_limits, least_scale(spec))
        spec = on_axis(fake_quantizing(spec) if self.training else spec, roles.channel_axis)
        call, norm = read(node), self.view.result(step.node)
        assert call
        edge: Any = (node.args[roles.weight], node)
        if isinstance(call, Weighted) and norm is not node:
            edge = norms.scale_weight(call, norm)
        _set(edge, spec)
        self.weights[edge] = step
        if step.precision.dynamic:
            if not step.op.table:
                _set((call.inputs[0], node), config.input_activation)
        elif not call.bias or self.dialect.float_bias or getattr(config.bias, "dtype", None) == torch.float32:
            return
        elif callable(config.bias) and norm is node and not is_dropout(call.inputs[0]):
            _set((call.bias, node), config.bias(node))
        else:
            slots = self.slots[self.plan.edges[step.call.inputs[0], step.node]]
            source = next(slot for slot, value in slots.items() if value is step.call.inputs[0])
            _set((call.bias, node), _bias_spec([source, edge], shape_of(call.bias), spec.qscheme in PER_CHANNEL))


def _annotation(node: fx.Node) -> QuantizationAnnotation:
    # The Plan has settled all sharing, so torchao is to add none.
    return node.meta.setdefault(Q_ANNOTATION_KEY, QuantizationAnnotation(allow_implicit_sharing=False, _annotated=True))


def _set(slot: Slot, spec: Any) -> None:
    if isinstance(slot, fx.Node):
        _annotation(slot).output_qspec = spec
    else:
        _annotation(slot[1]).input_qspec_map[slot[0]] = spec


def _bias_spec(sources: list[Slot], shape: tuple[int, ...], per_channel: bool) -> DerivedQuantizationSpec:
    scheme = torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric
    derive = partial(_bias_parameters, shape[-1] if per_channel else 1)
    axis = len(shape) - 1 if per_channel else None
    return DerivedQuantizationSpec(sources, derive, torch.int32, *integer_range("int32"), scheme, axis)


def _bias_parameters(count: int, observers: list[Any]) -> tuple[Tensor, Tensor]:
    source, weight = (observer.calculate_qparams()[0].flatten().float() for observer in observers)
    scales = (weight * float(source)).repeat(count // len(weight))  # A transposed convolution's groups share scales.
    return scales, torch.zeros_like(scales, dtype=torch.int32)
