"""What a search may choose, and the error that each choice is expected to bring."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import fx

from edgequant._quantize.layered import Layered, free_layers
from edgequant._quantize.plan import Group, Plan
from edgequant._quantize.selection import Selection
from edgequant._targets import Precision, Target
from edgequant._verify.sensitivity import Sensitivity

from .allocation import Allocation

_LEAST_ERROR = 1e-20  # A layer that showed no error on a few samples still takes the bits that nobody else wants.


@dataclass(frozen=True)
class Space:
    """`levels` run from the fewest weight bits to the selection's own. `tensors` are those that can take 16 bits.

    Each is given by the names of the nodes that it is made of, with the layers that must then have 16 bits.
    """

    selection: Selection
    layers: list[str]
    levels: list[Precision]
    weighted: Mapping[str, int]  # The layer of each node that has weights.
    tensors: Mapping[tuple[str, ...], frozenset[str]]

    @classmethod
    def of(
        cls, graph: fx.Graph, plan: Plan, target: Target, selection: Selection, group_size: int, *, keep_ports: bool
    ) -> "Space":
        default, layers = selection.default, free_layers(graph, selection)
        assert default
        runs = [Precision.parse(name, group_size) for name in target.precisions]
        alike = [p for p in runs if (p.dynamic, p.activation_bits) == (default.dynamic, default.activation_bits)]
        levels = sorted((p for p in alike if p.weight_bits <= default.weight_bits), key=lambda p: p.weight_bits)
        weighted = {step.node.name: layers.index(step.module) for step in plan.weighted() if step.module in layers}
        can_widen = default.activation_bits == 8 and all(_widened(level) in runs for level in levels)
        space = cls(selection, layers, levels, weighted, _tensors(plan, layers) if can_widen else {})
        readers = [user for node in graph.find_nodes(op="placeholder") for user in node.users]
        ports = [*readers, *graph.output_node().all_input_nodes]
        return space.keeping_narrow({plan.steps[n].module for n in ports if n in plan.steps} if keep_ports else ())

    def keeping_narrow(self, layers: Collection[str]) -> "Space":
        return replace(self, tensors={nodes: need for nodes, need in self.tensors.items() if need.isdisjoint(layers)})

    @property
    def needs(self) -> np.ndarray:
        rows = [[layer in need for layer in self.layers] for need in self.tensors.values()]
        return np.array(rows, bool).reshape(len(self.tensors), len(self.layers))

    def selected(self, choice: Allocation) -> Selection:
        chosen, has_weights = {}, set(self.weighted.values())
        for index, (layer, level, wide) in enumerate(zip(self.layers, choice.levels, choice.wide, strict=True)):
            precision = self.levels[level if index in has_weights else -1]
            chosen[layer] = _widened(precision) if wide else precision
        return Layered.over(self.selection, chosen, "the budget")

    def errors(self, found: Sensitivity, at: Allocation) -> tuple[np.ndarray, np.ndarray, float]:
        """A Menu's three errors, from those found at one allocation: rounding noise goes with the step's square."""
        noise = np.array([float(level.weight_limits[1]) ** -2 for level in self.levels])
        weights = np.zeros(len(self.layers))
        for name, layer in self.weighted.items():
            weights[layer] += found.weights.get(name, 0.0)
        tensors = np.array([sum(found.activations.get(name, 0.0) for name in nodes) for nodes in self.tensors])
        other = max(found.total - weights.sum() - tensors.sum(), 0.0)
        return np.outer(weights / noise[np.array(at.levels, int)] + _LEAST_ERROR, noise), tensors, other


def _widened(precision: Precision) -> Precision:
    return replace(precision, activation_bits=16)


def _tensors(plan: Plan, free: Collection[str]) -> dict[tuple[str, ...], frozenset[str]]:
    """A tensor has 16 bits only if all that write and read it do, and a layer keeps to the activation it absorbs."""
    touching: dict[Group, set[str]] = defaultdict(set)
    for node, group in [*plan.results.items(), *((reader, group) for (_, reader), group in plan.edges.items())]:
        if node in plan.steps:
            touching[group].add(plan.steps[node].module)
    fused = [{step.module, plan.steps[step.fused_into].module} for step in plan if step.fused_into]
    narrow = {step.module for step in plan if step.precision and step.precision.activation_bits == 8}
    tensors = {}
    for group, modules in touching.items():
        while more := [pair for pair in fused if pair & modules and pair - modules]:
            modules = modules.union(*more)
        nodes = tuple(node.name for node in group.members if plan.results.get(node) is group)
        if nodes and group.grid.dtype == "int8" and all(module in free for module in modules & narrow):
            tensors[nodes] = frozenset(module for module in modules if module in free)
    return tensors
