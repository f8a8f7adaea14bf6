"""A fit whose weights, scales and biases have gradients, with every rounding in place."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from edgequant._ops import shape_of
from edgequant._quantize.parameters import QuantizedWeight, spread, stored_group_scales
from edgequant._quantize.plan import Group, Layer, Plan
from edgequant._transform.matrices import to_matrix

from .fit import Fit
from .simulation import Simulator, Values, varying

_MOST_STRETCH = 0.25  # Of a scale's logarithm. The limits that kernels set have this much to spare.
_BIAS_UNIT = 1 / 16  # Of the range of a layer's result.


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, values: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        return rounding(values)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


_rounded = _StraightThrough.apply  # Gradients pass as if nothing were rounded.


class _Weight(nn.Module):
    """Each integer starts in the middle of its step, so that only a steady pull changes it."""

    def __init__(self, step: Layer, start: QuantizedWeight, mask: Tensor | None) -> None:
        super().__init__()
        self.precision, self.steps = step.precision, nn.Parameter(start.values.float())
        self.stretch = nn.Parameter(torch.zeros_like(start.scales))
        self.scales, self.mask = nn.Buffer(start.scales.clone()), None if mask is None else nn.Buffer(mask)

    def current(self) -> tuple[Tensor, Tensor]:
        scales = self.scales * self.stretch.clamp(-_MOST_STRETCH, _MOST_STRETCH).exp()
        scales = _rounded(scales, stored_group_scales) if self.precision.group_size else scales
        values = _rounded(self.steps, torch.round)
        return (values if self.mask is None else values * self.mask), scales


class _Bias(nn.Module):
    """It takes back what a change of the weight does to the mean, as a batch norm would.

    Else each integer that flips would shift its whole channel, since inputs are seldom centred.
    """

    def __init__(self, step: Layer, fit: Fit, x: Tensor | None) -> None:
        super().__init__()
        start, result, call = fit.parameters.weights[step.node], fit.plan.result_of(step), step.call
        assert start.bias is not None
        low, high = fit.parameters.activations[result].real_range if result else (0, float(start.bias.norm()))
        self.call, self.unit, self.shift = call, (high - low) * _BIAS_UNIT, nn.Parameter(torch.zeros_like(start.bias))
        if x is None or (call.roles.channel_axis and call.axis < -1):  # A transposed convolution's taps take turns.
            self.means = nn.Buffer(torch.zeros(shape_of(call.inputs[0])[call.axis]))
        else:
            self.means = nn.Buffer(x.movedim(call.axis, 0).flatten(1).mean(1).cpu())
        self.level = nn.Buffer(start.bias + self._of_means(start.real(call.roles.channel_axis)))

    def current(self, weight: Tensor) -> Tensor:
        return self.level + self.shift * self.unit - self._of_means(weight)

    def _of_means(self, weight: Tensor) -> Tensor:
        matrix = to_matrix(self.call, weight).sum(2)
        return (matrix @ self.means.reshape(len(matrix), -1, 1)).reshape(self.shift.shape)


class Student(nn.Module):
    """Calls that share a weight share it here. An embedding's table stays as it is. `sample` gives the means."""

    def __init__(self, fit: Fit, sample: Values, device: torch.device) -> None:
        super().__init__()
        self._fit, self._nodes = fit, varying(fit.module.graph)
        self._layers = [step for step in fit.plan.weighted() if not step.op.table]
        operands = [x for step in self._layers if (x := step.call.inputs[0]) in self._nodes]
        [seen] = Simulator(Plan(), {}, {}, device).run(self._nodes, [sample], operands)
        by_values: dict[int, _Weight] = {}
        self.weights: dict[fx.Node, _Weight] = {}
        self.biases: dict[fx.Node, _Bias] = {}
        for step in self._layers:
            start = fit.parameters.weights[step.node]
            made = by_values.get(id(start.values)) or _Weight(step, start, fit.masks.get(step.node))
            self.weights[step.node] = by_values[id(start.values)] = made
            if start.bias is not None:
                self.biases[step.node] = _Bias(step, fit, seen.get(step.call.inputs[0]))
        self.parts = nn.ModuleList([*by_values.values(), *self.biases.values()]).to(device)
        self._simulator = _Learning(self, fit, device)

    def forward(self, chunks: Sequence[Values], kept: Sequence[fx.Node]) -> list[list[Tensor]]:
        return [list(values.values()) for values in self._simulator.run(self._nodes, chunks, kept)]

    def weight_and_bias(self, step: Layer) -> tuple[Tensor, Tensor | None]:
        values, scales = self.weights[step.node].current()
        weight = values * spread(scales, step.call.roles.channel_axis, values.shape)
        return weight, self.biases[step.node].current(weight) if step.node in self.biases else None

    @torch.no_grad()
    def keep_in_range(self) -> None:
        for weight in self.weights.values():
            low, high = weight.precision.weight_limits
            weight.steps.clamp_(low - 0.49, high + 0.49)

    @torch.no_grad()
    def frozen(self) -> Fit:
        weights, stored = dict(self._fit.parameters.weights), {}
        for weight in set(self.weights.values()):
            values, scales = weight.current()
            stored[weight] = values.to("cpu", torch.int8), scales.cpu()
        for step in self._layers:
            (values, scales), bias = stored[self.weights[step.node]], self.weight_and_bias(step)[1]
            weights[step.node] = QuantizedWeight(values, scales, None if bias is None else bias.cpu())
        return replace(self._fit, parameters=replace(self._fit.parameters, weights=weights))


class _Learning(Simulator):
    def __init__(self, student: Student, fit: Fit, device: torch.device) -> None:
        super().__init__(fit.plan, fit.parameters.activations, fit.parameters.weights, device)
        self._student = student

    def round(self, values: Tensor, group: Group) -> Tensor:
        return _rounded(values, partial(super().round, group=group))

    def round_tokens(self, values: Tensor) -> Tensor:
        return _rounded(values, super().round_tokens)

    def weight_and_bias(self, step: Layer) -> tuple[Tensor, Tensor | None]:
        is_learned = step.node in self._student.weights
        return self._student.weight_and_bias(step) if is_learned else super().weight_and_bias(step)
