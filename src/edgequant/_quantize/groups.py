"""Which tensors share their parameters. Resolved by union-find, so neither order nor a cycle matters."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from edgequant._capture import STATE_OUTPUT
from edgequant._numerics import QParams
from edgequant._ops import is_constant, is_float

from .plan import Edge, Grid, Group, Interval, Plan, Step

# A tensor that is also read elsewhere gives up at most two bits to share a range.
_MOST_WIDENING = 4.0
_FEWEST_STEPS = 32


class _Slots:
    """A slot is a place that has parameters: a node's result, an edge, or a conversion of a node to a grid."""

    def __init__(self) -> None:
        self.parent: dict[Hashable, Hashable] = {}
        self.grid: dict[Hashable, Grid] = {}
        self.member: dict[Hashable, fx.Node | None] = {}
        self.fixed: dict[Hashable, QParams] = {}  # By root.
        self.narrowed: dict[Hashable, Grid] = {}  # The part of its grid that a slot's whole group keeps to.

    def add(self, slot: Hashable, grid: Grid, member: fx.Node | None) -> Hashable:
        self.parent.setdefault(slot, slot)
        self.grid[slot], self.member[slot] = grid, member
        return slot

    def root(self, slot: Hashable) -> Hashable:
        while self.parent[slot] != slot:
            self.parent[slot] = self.parent[self.parent[slot]]
            slot = self.parent[slot]
        return slot

    def join(self, first: Hashable, second: Hashable) -> None:
        kept, merged = self.root(first), self.root(second)
        self.parent[merged] = kept
        if merged in self.fixed:
            self.fixed[kept] = self.fixed[merged]

    def fixed_of(self, slot: Hashable) -> QParams | None:
        return self.fixed.get(self.root(slot)) if slot in self.parent else None

    def groups(self) -> dict[Hashable, Group]:
        members: dict[Hashable, dict[Any, None]] = defaultdict(dict)
        for slot, member in self.member.items():
            members[self.root(slot)][member] = None
        grids = self.grid | {self.root(slot): grid for slot, grid in self.narrowed.items()}
        by_root = {
            root: Group(grids[root], tuple(filter(None, nodes)), self.fixed.get(root))
            for root, nodes in members.items()
        }
        return {slot: by_root[self.root(slot)] for slot in self.parent}


def grouped(plan: Plan, graph: fx.Graph, observed: Mapping[fx.Node, Interval] | None = None) -> Plan:
    """With `observed` ranges, a tensor is converted rather than made to share a far wider range."""
    slots, fused = _Slots(), {step.fused_into for step in plan}
    for node, grid in plan.inputs.items():
        slots.add(node, grid, node)
    for step in plan:
        if step.precision and not step.precision.dynamic:
            _add_step(slots, step, step.node in fused, observed)
    for node, grid in plan.outputs.items():
        _read(slots, (node, graph.output_node()), grid)
    _tie_states(slots, graph)
    groups = slots.groups()
    results = {slot: group for slot, group in groups.items() if isinstance(slot, fx.Node)}
    edges = {s: group for s, group in groups.items() if isinstance(s, tuple) and isinstance(s[1], fx.Node)}
    return replace(plan, results=results, edges=edges)


def _add_step(slots: _Slots, step: Step, is_fused: bool, observed: Mapping[fx.Node, Interval] | None) -> None:
    assert step.call and step.precision
    node, op, grid = step.node, step.call.op, Grid.of(step.precision)
    operands = [] if is_fused else [operand for operand in step.call.inputs if is_float(operand)]
    if is_float(node) and not step.fused_into:
        slots.add(node, grid, node)
        if step.fixed:
            slots.fixed[node] = step.fixed
    if not operands or step.fused_into or not step.shares or (observed and _shrinks(step, observed)):
        centred = {step.call.inputs[at] for at in step.symmetric}
        for operand in operands:
            wanted = Grid.of(step.precision, symmetric=operand in centred)
            # A zero point of 0 suits the other readers too, and spares a conversion with its second rounding.
            if slots.grid.get(operand) == grid != wanted and grid.dtype == wanted.dtype and not slots.fixed_of(operand):
                slots.narrowed[operand], wanted = wanted, grid
            _read(slots, (operand, node), wanted)
        return
    # A constant that only bounds or fills the result need not be held exactly: it may saturate.
    edges = [slots.add((x, node), grid, None if is_constant(x) and op.chooses else x) for x in operands]
    for edge in edges:
        slots.join(node if node in slots.parent else edges[0], edge)
    fixed, *others = {slots.fixed_of(operand) for operand in operands}
    fill = step.call.attrs["value"] if op.pads else 0.0
    all_agree = not others and (fixed is None or fixed.real_range[0] <= fill <= fixed.real_range[1])
    for operand in operands:
        fits = slots.grid.get(operand) == grid and (all_agree or not slots.fixed_of(operand))
        if fits and not (observed and _would_drown(operand, node, observed)):
            slots.join(operand, edges[0])


def _span(observed: Mapping[fx.Node, Interval], node: fx.Node) -> float:
    low, high = observed.get(node, (0.0, 0.0))
    return max(high, 0) - min(low, 0)


def _shrinks(step: Step, observed: Mapping[fx.Node, Interval]) -> bool:
    """Whether an average is so much smaller than its operand that it is worth a scale of its own."""
    assert step.precision
    before, after = (_span(observed, node) for node in (step.node.all_input_nodes[0], step.node))
    return step.may_part and after * 2**step.precision.activation_bits < _FEWEST_STEPS * before


def _would_drown(operand: fx.Node, node: fx.Node, observed: Mapping[fx.Node, Interval]) -> bool:
    span = partial(_span, observed)
    if span(node) <= _MOST_WIDENING * span(operand):
        return False
    while len(operand.users) == 1 and len(operand.all_input_nodes) == 1:
        if span(source := operand.all_input_nodes[0]) != span(operand):  # Not the same values, only moved.
            break
        operand = source
    return len(operand.users) > 1


def _read(slots: _Slots, edge: Edge, grid: Grid) -> None:
    """Consumers that want a value on the same grid share one conversion of it."""
    producer = edge[0]
    slots.add(edge, grid, producer)
    if slots.grid.get(producer) == grid:
        slots.join(producer, edge)
    elif not is_constant(producer):
        slots.join(slots.add((producer, grid), grid, producer), edge)


def _tie_states(slots: _Slots, graph: fx.Graph) -> None:
    """Firmware feeds a state's bytes straight back, so both ends need the same parameters."""
    output: Any = graph.output_node()
    for state in graph.find_nodes(op="placeholder"):
        if STATE_OUTPUT in state.meta:
            edge = (output.args[0][state.meta[STATE_OUTPUT]], output)
            if state in slots.grid and slots.grid.get(edge) == slots.grid[state]:
                slots.join(state, edge)
