"""Doing less work at some cost in accuracy: layers with two zeros in every four weights, and fewer channels.

While a fit is made, a removed channel is only one that nothing reads. It is taken out of the graph last.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, fx

from edgequant._capture.edits import copied
from edgequant._errors import Error, suggest
from edgequant._ops import Weighted, module_of, shape_of
from edgequant._quantize.parameters import Parameters, QuantizedWeight
from edgequant._quantize.plan import Edge, Group, Plan
from edgequant._transform.matrices import from_matrix, to_matrix
from edgequant._transform.tracks import Tracks, remove, trace

from .fit import Fit
from .sparsity import GROUP, greatest_of_each_group


class Cut(NamedTuple):
    """What one layer gives up."""

    kept: Tensor  # Of its input's channels.
    is_sparse: bool

    def mask(self, weights: Tensor) -> Tensor:
        """For [..., input channels] of any strength: which stay."""
        mask = self.kept.to(weights.device).expand_as(weights).clone()
        if self.is_sparse:
            mask[..., self.kept] = greatest_of_each_group(weights[..., self.kept].abs())
        return mask


@dataclass(frozen=True)
class Thinning:
    """By the names of modules with one layer each: those that are sparse, and the output channels that go."""

    sparse: frozenset[str] = frozenset()
    removed: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.sparse or self.removed)

    def kept(self, tracks: Tracks) -> Tensor:
        kept, layers, pinned = torch.ones(tracks.count, dtype=torch.bool), named_layers(tracks), tracks.pinned
        for name in (*self.sparse, *self.removed):
            if name not in layers:
                raise Error(
                    f"{name!r} is not one convolution or linear layer that can be thinned.{suggest(name, layers)}"
                )
        for name, channels in self.removed.items():
            ids = tracks.ids[layers[name].node]
            if not all(0 <= channel < len(ids) and not pinned[ids[channel]] for channel in channels):
                raise Error(
                    f"{name!r} has {len(ids)} channels, and some of those to remove are not there, or are needed."
                )
            kept[ids[list(channels)]] = False
        if emptied := [module_of(node) for node, ids in tracks.ids.items() if not kept[ids].any()]:
            raise Error(f"No channel of {emptied[0]!r} would be left.")
        return kept

    def cuts(self, graph: fx.Graph) -> dict[fx.Node, Cut]:
        if not self:
            return {}
        kept, found = self.kept(tracks := trace(graph)), {}
        readers = {call.node: kept[tracks.ids[call.inputs[0]]] for call in tracks.readers()}
        for node, call in tracks.layers.items():
            columns = readers.get(node, torch.ones(shape_of(call.inputs[0])[call.axis], dtype=torch.bool))
            if (is_sparse := module_of(node) in self.sparse) and columns.sum() % GROUP:
                raise Error(f"{module_of(node)!r} reads {int(columns.sum())} channels, so it has no groups of {GROUP}.")
            if is_sparse or not columns.all():
                found[node] = Cut(columns, is_sparse)
        return found


def named_layers(tracks: Tracks) -> dict[str, Weighted]:
    names = [module_of(node) for node in tracks.layers]
    return {name: call for name, call in zip(names, tracks.layers.values(), strict=True) if names.count(name) == 1}


def masked(fit: Fit, thinning: Thinning) -> Fit:
    """With no refitting: the smallest weights go."""
    weights, masks = dict(fit.parameters.weights), {}
    cuts = thinning.cuts(fit.module.graph)
    for step in (step for step in fit.plan.weighted() if step.node in cuts):
        weight = weights[step.node]
        masks[step.node] = from_matrix(step.call, cuts[step.node].mask(to_matrix(step.call, weight.values.float())))
        weights[step.node] = replace(weight, values=weight.values * masks[step.node])
    return replace(fit, parameters=replace(fit.parameters, weights=weights), masks=masks)


def without_removed(fit: Fit, thinning: Thinning) -> Fit:
    if not thinning.removed:
        return fit
    module, copies = copied(fit.module)
    kept = thinning.kept(tracks := trace(module.graph))
    readers, weights = {call.node for call in tracks.readers()}, {}
    for step in fit.plan.weighted():
        node, weight, axis = copies[step.node], fit.parameters.weights[step.node], step.call.roles.channel_axis
        if node in tracks.ids:
            rows = kept[tracks.ids[node]]
            values = weight.values.index_select(axis * (step.call.groups == 1), rows.nonzero()[:, 0])
            if node in readers:
                values = values.index_select(1 - axis, kept[tracks.ids[copies[step.call.inputs[0]]]].nonzero()[:, 0])
            scales = weight.scales[rows] if weight.scales.shape == rows.shape else weight.scales
            weight = QuantizedWeight(values, scales, None if weight.bias is None else weight.bias.flatten()[rows])
        weights[node] = weight
    remove(module, tracks, kept, {})
    copies[fit.module.graph.output_node()] = module.graph.output_node()
    plan, groups = _on_narrower(fit.plan, copies)
    activations = {groups[group]: q for group, q in fit.parameters.activations.items()}
    return Fit(module, plan, Parameters(activations, weights), fit.notes)


def _on_narrower(plan: Plan, copies: Mapping[fx.Node, fx.Node]) -> tuple[Plan, dict[Group, Group]]:
    """The same groups. A constant that was narrowed is a new node, in the old one's place among the operands."""
    moved = plan.on_copy(copies)
    operands: dict[Edge, fx.Node] = {}
    for step in plan:
        if step.call and (call := moved.steps[copies[step.node]].call):
            operands |= {(old, step.node): new for old, new in zip(step.call.inputs, call.inputs, strict=True)}
    groups = {group: replace(group, members=tuple(copies[node] for node in group.members)) for group in plan.groups}
    results = {copies[node]: groups[group] for node, group in plan.results.items()}
    edges = {
        (operands.get(edge, copies[edge[0]]), copies[edge[1]]): groups[group] for edge, group in plan.edges.items()
    }
    return replace(moved, results=results, edges=edges), groups
