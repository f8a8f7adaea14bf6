"""The Plan, as data: each operator's precision, and which tensors share their quantization parameters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from edgequant._capture import constant_value
from edgequant._numerics import QParams, qparams_for_range
from edgequant._ops import Call, Op, Weighted, module_of
from edgequant._targets import Precision

Interval = tuple[float, float]
Edge = tuple[fx.Node, fx.Node]  # (producer, consumer)


@dataclass(frozen=True)
class Configured(Precision):
    """A precision that was read from a quantizer's `config`, which can say more of activations than a name does."""

    symmetric: bool = False
    unsigned: bool = False
    config: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Grid:
    """The integers that an activation may take."""

    dtype: str
    qmin: int
    qmax: int
    symmetric: bool

    @classmethod
    def of(cls, precision: Precision, *, symmetric: bool = False) -> "Grid":
        low, high = precision.activation_limits
        symmetric = symmetric or precision.activation_bits == 16
        if isinstance(precision, Configured):
            if precision.unsigned and not symmetric:
                return cls("uint8", low, high, False)
            if precision.unsigned and precision.activation_bits == 8:
                low, high = low - 128, high - 128
            symmetric = symmetric or precision.symmetric
        return cls(f"int{precision.activation_bits}", max(low, -high) if symmetric else low, high, symmetric)

    def covering(self, low: float, high: float) -> QParams:
        return qparams_for_range(low, high, self.dtype, self.qmin, self.qmax, symmetric=self.symmetric)


@dataclass(frozen=True, eq=False)
class Group:
    """Tensors with one scale and zero point: `fixed` by the target, or chosen to cover the values of `members`."""

    grid: Grid
    members: tuple[fx.Node, ...]
    fixed: QParams | None = None


@dataclass(frozen=True)
class Step:
    """One operator. A `precision` of None is float. `call` is None for an operator without a record."""

    node: fx.Node
    call: Call | None
    precision: Precision | None
    reason: str
    widened: bool = False  # It has 16-bit or float activations unasked, for that reason.
    per_channel: bool = True  # Of its weight, if it has one.
    fused_into: fx.Node | None = None  # The activation that follows with no rounding between.
    shares: bool = False  # Its operands and its result have the same parameters.
    may_part: bool = False  # That is only for speed, and is given up if its result would keep too few steps.
    symmetric: tuple[int, ...] = ()  # The operands whose zero point must be 0.
    fixed: QParams | None = None  # The only parameters that the target's kernel writes.

    @property
    def module(self) -> str:
        return module_of(self.node)

    @property
    def op(self) -> Op:
        return self.call.op if self.call else Op(str(self.node.target))

    @property
    def operator(self) -> str:
        return self.op.name


class Layer(Step):
    """A step whose weight is quantized."""

    call: Weighted
    precision: Precision

    @property
    def bias(self) -> torch.Tensor | None:
        return constant_value(self.call.bias) if self.call.bias else None


@dataclass(frozen=True)
class Plan:
    """`results` gives the group that a node's value is rounded to, and `edges` the group in which a consumer reads it.

    Where the two differ there is an explicit conversion. Weights and biases are in neither.
    """

    steps: Mapping[fx.Node, Step] = field(default_factory=dict)
    inputs: Mapping[fx.Node, Grid] = field(default_factory=dict)  # Of the model, where they are quantized.
    outputs: Mapping[fx.Node, Grid] = field(default_factory=dict)
    # Beyond these bounds a value makes no difference to what reads it.
    useful: Mapping[fx.Node, Interval] = field(default_factory=dict)
    results: Mapping[fx.Node, Group] = field(default_factory=dict)
    edges: Mapping[Edge, Group] = field(default_factory=dict)

    def on_copy(self, copies: Mapping[fx.Node, fx.Node]) -> "Plan":
        """The same choices for a copy of the graph, whose constants may differ. It is yet to be `grouped`."""

        def moved(step: Step) -> Step:
            node, fused_into = copies[step.node], step.fused_into and copies[step.fused_into]
            return replace(step, node=node, call=step.call and replace(step.call, node=node), fused_into=fused_into)

        def keyed(values: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
            return {copies[node]: value for node, value in values.items()}

        steps = {step.node: moved(step) for step in self}
        return Plan(keyed(steps), keyed(self.inputs), keyed(self.outputs), keyed(self.useful))

    @property
    def groups(self) -> list[Group]:
        return list(dict.fromkeys([*self.results.values(), *self.edges.values()]))

    @property
    def whole_groups(self) -> set[Group]:
        """Those in which whole numbers are written or cast, and those rounded to them, where 3 must not be 2.999."""
        makers = {step.node for step in self if step.op.whole}
        read = (group for edge, group in self.edges.items() if makers.intersection(edge))
        return {*(group for node, group in self.results.items() if node in makers), *read}

    def weighted(self) -> Iterator[Layer]:
        return (step for step in self if isinstance(step, Layer))

    def result_of(self, step: Step) -> Group | None:
        """The group of what a step gives, after any activation that it absorbs."""
        return self.results.get(step.fused_into or step.node)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps.values())

    def __getitem__(self, module: str) -> list[Step]:
        """The operators of a module and of those inside it."""
        return [step for step in self if not module or f"{step.module}.".startswith(f"{module}.")]

    def __str__(self) -> str:
        rows = [("module", "operator", "precision", "why")]
        for step in self:
            why = step.reason + (f"; fused with {self.steps[step.fused_into].operator}" if step.fused_into else "")
            if isinstance(step, Layer) and not step.per_channel:
                why += "; one scale for the weight"
            rows.append((step.module or "-", step.operator, str(step.precision or "float"), why))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
