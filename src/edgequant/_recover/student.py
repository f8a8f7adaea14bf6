"""A fit whose weights, scales and biases have gradients, with every rounding in place."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx, nn

from edgequant._quantize.parameters import QuantizedWeight, spread, stored_group_scales
from edgequant._quantize.plan import Group, Layer

from .fit import Fit
from .simulation import Simulator, Values, varying

_MOST_STRETCH = 0.25  # Of a scale's logarithm. The limits that kernels set have this much to spare.
_BIAS_UNIT = 1 / 16  # Of the range of a layer's result.


def _as(values: Tensor, used: Tensor) -> Tensor:
    """The one, with the gradient of the other."""
    return used + (values - used).detach()


class _Weight(nn.Module):
    """Each integer starts in the middle of its step, so that only a steady pull changes it."""

    def __init__(self, step: Layer, start: QuantizedWeight, mask: Tensor | None) -> None:
        super().__init__()
        self.precision, self.steps = step.precision, nn.Parameter(start.values.float())
        self.stretch = nn.Parameter(torch.zeros_like(start.scales))
        self.register_buffer("scales", start.scales.clone())
        self.register_buffer("mask", mask)

    def current(self) -> tuple[Tensor, Tensor]:
        scales = self.get_buffer("scales") * self.stretch.clamp(-_MOST_STRETCH, _MOST_STRETCH).exp()
        scales = _as(stored_group_scales(scales), scales) if self.precision.group_size else scales
        values = _as(self.steps.round().clamp(*self.precision.weight_limits), self.steps)
        return (values if self.mask is None else values * self.get_buffer("mask")), scales


class Student(nn.Module):
    """Calls that share a weight share it here. An embedding's table stays as it is."""

    def __init__(self, fit: Fit, device: torch.device) -> None:
        super().__init__()
        self.fit, self.nodes = fit, varying(fit.module.graph)
        self.weight_of: dict[fx.Node, _Weight] = {}
        self.shift_of: dict[fx.Node, tuple[nn.Parameter, float]] = {}
        by_values: dict[int, _Weight] = {}
        for step in (step for step in fit.plan.weighted() if not step.op.table):
            start, result = fit.parameters.weights[step.node], fit.plan.result_of(step)
            made = by_values.get(id(start.values)) or _Weight(step, start, fit.masks.get(step.node))
            self.weight_of[step.node] = by_values[id(start.values)] = made
            if start.bias is not None:
                low, high = fit.parameters.activations[result].real_range if result else (0, float(start.bias.norm()))
                self.shift_of[step.node] = nn.Parameter(torch.zeros_like(start.bias)), (high - low) * _BIAS_UNIT
        self.weights = nn.ModuleList(by_values.values())
        self.shifts = nn.ParameterList(shift for shift, _ in self.shift_of.values())
        self.to(device)
        self._simulator = _Learning(self, device)

    def forward(self, chunks: Sequence[Values], kept: Sequence[fx.Node]) -> list[list[Tensor]]:
        return [list(values.values()) for values in self._simulator.run(self.nodes, chunks, kept)]

    def bias_of(self, node: fx.Node) -> Tensor | None:
        if (start := self.fit.parameters.weights[node].bias) is None:
            return None
        shift, unit = self.shift_of[node]
        return start.to(shift.device) + shift * unit

    @torch.no_grad()
    def keep_in_range(self) -> None:
        for weight in set(self.weight_of.values()):
            low, high = weight.precision.weight_limits
            weight.steps.clamp_(low - 0.49, high + 0.49)

    @torch.no_grad()
    def frozen(self) -> Fit:
        stored = {}
        for weight in set(self.weight_of.values()):
            values, scales = weight.current()
            scales = stored_group_scales(scales) if weight.precision.group_size else scales
            stored[weight] = values.round().to("cpu", torch.int8), scales.cpu()
        weights = dict(self.fit.parameters.weights)
        for node, weight in self.weight_of.items():
            weights[node] = QuantizedWeight(*stored[weight], None if (b := self.bias_of(node)) is None else b.cpu())
        return replace(self.fit, parameters=replace(self.fit.parameters, weights=weights))


class _Learning(Simulator):
    def __init__(self, student: Student, device: torch.device) -> None:
        fit, self._student = student.fit, student
        super().__init__(fit.plan, fit.parameters.activations, fit.parameters.weights, device)

    def round(self, values: Tensor, group: Group) -> Tensor:
        q = self.activations[group]
        return torch.fake_quantize_per_tensor_affine(values, q.scale, q.zero_point, q.qmin, q.qmax)

    def round_tokens(self, values: Tensor) -> Tensor:
        return _as(super().round_tokens(values.detach()), values)

    def weight_and_bias(self, step: Layer) -> tuple[Tensor, Tensor | None]:
        if step.node not in self._student.weight_of:
            return super().weight_and_bias(step)
        values, scales = self._student.weight_of[step.node].current()
        return values * spread(scales, step.call.roles.channel_axis, values.shape), self._student.bias_of(step.node)
