"""Observing the range of every tensor, a few samples at a time."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import fx

from edgequant._capture import constant_value, run_stacked
from edgequant._errors import Error
from edgequant._ops import is_constant, is_float, size_of, source_line

from .fills import harmless_fills, without_fills
from .plan import Group, Interval, Plan

# Activations of about this many values at a time stay in the processor's cache.
_CHUNK_VALUES = 3 << 20
# Weights are rearranged for every call, so a model with many gains from larger chunks, up to this size.
# From 32 MiB on, the allocator asks the system for fresh pages every time.
_LARGEST_CHUNK = 7 << 20


def chunk_size(graph: fx.Graph) -> int:
    """How many runs to compute at once."""
    sizes = [size_of(node) for node in graph.nodes if is_float(node) and node.op != "get_attr"]
    stored = sum(node.meta["val"].numel() for node in graph.nodes if is_float(node) and node.op == "get_attr")
    return min(max(min(max(_CHUNK_VALUES, stored), _LARGEST_CHUNK) // max([*sizes, 1]), 1), 128)


def flattened(tensor: torch.Tensor) -> torch.Tensor:
    """All values in their order in memory, which spares a copy."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).reshape(-1)


class Ranges:
    """The least and greatest useful value of each float tensor so far. Its size does not depend on the samples."""

    def __init__(self, module: fx.GraphModule, plan: Plan, observed: Mapping[fx.Node, Interval] | None = None) -> None:
        self._module, self._plan = module, plan
        self.observed: dict[fx.Node, Interval] = dict(observed or {})
        self.fills = harmless_fills(module.graph)
        self._runs = 0

    def observe(
        self, inputs: Sequence[torch.Tensor], also: Callable[[fx.Node, torch.Tensor], None] | None = None
    ) -> list[torch.Tensor]:
        """Takes stacked inputs, and returns the float model's stacked outputs. `also` sees every tensor too."""

        def visit(node: fx.Node, values: torch.Tensor) -> None:
            self._visit(node, values)
            if also:
                also(node, values)

        outputs = run_stacked(self._module, inputs, visit)
        self._runs += len(inputs[0])
        return outputs

    def of(self, group: Group) -> Interval:
        intervals = [self._of_constant(node) if is_constant(node) else self.observed[node] for node in group.members]
        return min((low for low, _ in intervals), default=0.0), max((high for _, high in intervals), default=0.0)

    def _of_constant(self, node: fx.Node) -> Interval:
        return self._useful(node, constant_value(node)[None])

    def _visit(self, node: fx.Node, values: torch.Tensor) -> None:
        step = self._plan.steps.get(node)
        if values.is_floating_point() and not (step and step.fused_into) and self._is_quantized(node):
            low, high = self._useful(node, values)
            before = self.observed.get(node, (low, high))
            self.observed[node] = min(low, before[0]), max(high, before[1])

    def _is_quantized(self, node: fx.Node) -> bool:
        return node in self._plan.results or any((node, user) in self._plan.edges for user in node.users)

    def _useful(self, node: fx.Node, values: torch.Tensor) -> Interval:
        low, high = map(float, torch.aminmax(flattened(values)))
        floor, ceiling = self._plan.useful.get(node, (-math.inf, math.inf))
        if not math.isnan(low):
            floor = max(floor, self._softmax_floor(node, values))
            low, high = (min(max(value, floor), ceiling) for value in self._unfilled(node, values, low, high))
        if not (math.isfinite(low) and math.isfinite(high)):
            raise self._not_finite(node, values)
        self._require_room(node, values, low, high)
        return low, high

    def _unfilled(self, node: fx.Node, values: torch.Tensor, low: float, high: float) -> Interval:
        if node not in self.fills:
            return low, high
        side, depth = self.fills[node]
        if (rest := without_fills(values, side, low, high)) is None:
            return low, high
        least, most = map(float, rest.aminmax())
        return (max(least - depth, low), most) if side < 0 else (least, min(most + depth, high))

    def _require_room(self, node: fx.Node, values: torch.Tensor, low: float, high: float) -> None:
        """A fill that must be kept, as in a model's output, can leave every other value at zero."""
        step, group = self._plan.steps.get(node), self._plan.results.get(node)
        if not (step and step.operator in ("select", "pad") and group):
            return
        fill = max(low, high, key=abs)
        rest = without_fills(values, 1 if fill > 0 else -1, low, high)
        if rest is not None and 0 < rest.abs().max() * 2 * (group.grid.qmax - group.grid.qmin) < abs(fill):
            raise Error(
                f"{self._place(node)} fills with {fill:.3g}, beside which all its other values would round to zero. "
                "Use a fill near those values, or apply the mask outside the model."
            )

    def _place(self, node: fx.Node) -> str:
        step = self._plan.steps.get(node) or self._plan.steps.get(next(iter(node.users)))
        return f"{step.operator} in {step.module or 'forward'} ({source_line(step.node)})" if step else node.name

    def _softmax_floor(self, node: fx.Node, values: torch.Tensor) -> float:
        """Scores so far below every row's best that, all together, they weigh less than one step of the result."""
        step = self._plan.steps.get(next(iter(node.users))) if len(node.users) == 1 else None
        if not (step and step.precision and step.call and step.operator == "softmax" and values.ndim > 1):
            return -math.inf
        axis = step.call.attrs["axis"] + 1
        margin = math.log(values.shape[axis] * 2**step.precision.activation_bits)
        return float(values.amax(axis).min()) - margin

    def _not_finite(self, node: fx.Node, values: torch.Tensor) -> Error:
        what, place = "NaN" if values.isnan().any() else "infinity", self._place(node)
        if is_constant(node):
            return Error(f"A constant of {place} holds {what}, which no integer can stand for. Use a finite value.")
        sample = self._runs + int(values.reshape(len(values), -1).isfinite().all(1).logical_not().nonzero()[0])
        return Error(
            f"On calibration sample {sample}, {place} gives {what}, which no integer can stand for. "
            "Check that sample and the model's weights, or guard the operator, as with a small epsilon."
        )
