"""Observing the range of every tensor, a few samples at a time."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import fx

from edgequant._capture import constant_value, run_stacked
from edgequant._capture.marks import CARRIED
from edgequant._ops import is_constant, is_float, size_of

from .fills import harmless_fills
from .plan import Group, Interval, Plan
from .ranges import RangeRule
from .tails import MOST_VALUES, Tail

# Activations of about this many values at a time stay in the processor's cache.
_CHUNK_VALUES = 3 << 20
# Weights are rearranged for every call, so a model with many gains from larger chunks, up to this size.
# From 32 MiB on, the allocator asks the system for fresh pages every time.
_LARGEST_CHUNK = 7 << 20
_PCM_STEP = 2.0**-15  # Of 16-bit sound, read as values from -1 to 1.


def chunk_size(graph: fx.Graph) -> int:
    """How many runs to compute at once."""
    sizes = [size_of(node) for node in graph.nodes if is_float(node) and node.op != "get_attr"]
    stored = sum(node.meta["val"].numel() for node in graph.nodes if is_float(node) and node.op == "get_attr")
    return min(max(min(max(_CHUNK_VALUES, stored), _LARGEST_CHUNK) // max([*sizes, 1]), 1), 128)


class Ranges:
    """The least and greatest useful value of each float tensor so far. Its size does not depend on the samples."""

    def __init__(self, module: fx.GraphModule, plan: Plan) -> None:
        self._module, self._plan = module, plan
        self.observed: dict[fx.Node, Interval] = {}
        self.fills = harmless_fills(module.graph)
        quantized = {*plan.results, *(operand for operand, _ in plan.edges)}
        self._rules = {node: RangeRule.of(node, plan, self.fills) for node in quantized}
        self._tails: dict[fx.Node, Tail] = {}
        self._may_be_pcm = {node for node in plan.inputs if CARRIED not in node.meta}
        self._is_fine: set[fx.Node] = set()

    def on_copy(self, module: fx.GraphModule, plan: Plan, copies: Mapping[fx.Node, fx.Node]) -> "Ranges":
        ranges = Ranges(module, plan)
        ranges.observed = {copies[node]: interval for node, interval in self.observed.items()}
        ranges._tails = {copies[node]: tail for node, tail in self._tails.items()}
        ranges._may_be_pcm, ranges._is_fine = ({copies[x] for x in each} for each in (self._may_be_pcm, self._is_fine))
        return ranges

    def observe(
        self,
        inputs: Sequence[torch.Tensor],
        also: Callable[[fx.Node, torch.Tensor], None] | None = None,
        numbers: Sequence[int] = (),
        counted: int | None = None,
    ) -> list[torch.Tensor]:
        """Takes stacked runs, with their `numbers` for an error, and returns the float model's stacked outputs.

        Only the first `counted` set ranges, and `also` sees every tensor of those. The others are only checked.
        """
        counted = len(inputs[0]) if counted is None else counted

        def visit(node: fx.Node, values: torch.Tensor) -> None:
            if (rule := self._rules.get(node)) and counted < len(values):
                rule(values[counted:], numbers[counted:])
            if rule and counted:
                self._add(node, rule, values[:counted], numbers)
            if also and counted:
                also(node, values[:counted])

        return run_stacked(self._module, inputs, visit)

    def of(self, group: Group) -> Interval:
        intervals = [self._of_constant(node) if is_constant(node) else self.observed[node] for node in group.members]
        levels, values = group.grid.qmax - group.grid.qmin, max(map(size_of, group.members), default=0)
        intervals += [self._tails[node].reach(levels, values) for node in group.members if node in self._tails]
        peak = max((max(map(abs, self.observed[node])) for node in group.members if node in self.observed), default=0)
        if group.grid.dtype == "int16" and peak <= 1 and self._may_be_pcm & self._is_fine & set(group.members):
            return -group.grid.qmax * _PCM_STEP, group.grid.qmax * _PCM_STEP  # So firmware passes samples as they are.
        return min((low for low, _ in intervals), default=0.0), max((high for _, high in intervals), default=0.0)

    def _of_constant(self, node: fx.Node) -> Interval:
        return RangeRule.of(node, self._plan, self.fills)(constant_value(node))

    def _add(self, node: fx.Node, rule: RangeRule, values: torch.Tensor, numbers: Sequence[int]) -> None:
        low, high = rule(values, numbers)
        before = self.observed.get(node, (low, high))
        self.observed[node] = min(low, before[0]), max(high, before[1])
        if node in self._may_be_pcm and (values % _PCM_STEP).any():
            self._may_be_pcm.remove(node)
        elif node in self._may_be_pcm and (values % (2 * _PCM_STEP)).any():
            self._is_fine.add(node)
        # A softmax loses little when its best score is clipped, and a fill is no tail.
        if 0 < size_of(node) <= MOST_VALUES and not (rule.softmax or rule.fill):
            self._tails[node] = Tail.of(values, rule.bounds, self._tails.get(node))
