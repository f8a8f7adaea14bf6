"""Each channel's way from the layer that writes it to those that read it, and taking channels out along that way."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from edgequant._capture.edits import constant_value, set_constant, tidy
from edgequant._ops import Call, Layout, Unsupported, Weighted, arguments, is_constant, is_float, read, shape_of
from edgequant._torch import aten

from .channels import axis_after
from .matrices import to_matrix


@dataclass
class Tracks:
    """`ids` numbers the channels of each tensor along its axis in `axes`. Those that can only go together are equal.

    `layers` mix channels, and so end some tracks and start others. `pinned` ids reach something that needs them all.
    """

    ids: dict[fx.Node, Tensor] = field(default_factory=dict)
    axes: dict[fx.Node, int] = field(default_factory=dict)  # Counted from the end.
    layers: dict[fx.Node, Weighted] = field(default_factory=dict)
    ends: list[fx.Node] = field(default_factory=list)  # The tensors that something else reads whole.
    count: int = 0

    @property
    def pinned(self) -> Tensor:
        mask = torch.zeros(self.count, dtype=torch.bool)
        for node in self.ends:
            mask[self.ids[node]] = True
        return mask

    def readers(self) -> list[Weighted]:
        return [call for call in self.layers.values() if self.axes.get(call.inputs[0]) == call.axis]


def trace(graph: fx.Graph) -> Tracks:
    """Shapes must be static."""
    tracks, uses = Tracks(), Counter(node.target for node in graph.find_nodes(op="get_attr") for _ in node.users)
    ties: list[tuple[Tensor, Tensor]] = []
    for node in graph.nodes:
        call, followed = read(node), [x for x in node.all_input_nodes if x in tracks.ids]
        if isinstance(call, Weighted) and any(x.op != "get_attr" or uses[x.target] > 1 for x in _constants(call)):
            call = None  # A weight that several calls share must stay the same for all of them.
        if isinstance(call, Weighted) and call.groups == 1:
            width = shape_of(node)[call.axis]
            tracks.ids[node], tracks.axes[node] = torch.arange(width) + tracks.count, call.axis
            tracks.layers[node], tracks.count = call, tracks.count + width
            tracks.ends += [x for x in followed if tracks.axes[x] != call.axis]
        elif followed and not (call and is_float(node) and _follow(tracks, call, followed, ties)):
            tracks.ends += followed
    roots = torch.arange(tracks.count)
    while any((roots[a] != roots[b]).any() for a, b in ties):
        for a, b in ties:
            least = roots[a].minimum(roots[b])
            roots.scatter_reduce_(0, torch.cat([a, b]), least.repeat(2), "amin")
    tracks.ids = {node: roots[ids] for node, ids in tracks.ids.items()}
    return tracks


def _constants(call: Weighted) -> list[fx.Node]:
    return [node for node in (call.weight, call.bias) if node]


def is_elementwise(call: Call) -> bool:
    return bool(call.op.signs or call.op.multiplies or (call.op.chooses and not call.op.masks))


def _follow(tracks: Tracks, call: Call, followed: list[fx.Node], ties: list[tuple[Tensor, Tensor]]) -> bool:
    """Whether each channel of the result comes from that channel of the operands alone."""
    node, op, x = call.node, call.op, followed[0]
    ids, axis, after = tracks.ids[x], tracks.axes[x], None
    if any(tracks.axes[other] != axis for other in followed):
        return False
    others = [other for other in call.inputs if other not in followed and is_float(other)]
    try:
        if isinstance(call, Weighted):
            after = axis if axis == call.axis and call.groups == len(ids) == shape_of(node)[axis] else None
        elif is_elementwise(call):
            are_whole = all(size_along(other, axis) == shape_of(node)[axis] for other in followed)
            after = axis if are_whole and all(is_constant(o) or size_along(o, axis) == 1 for o in others) else None
        elif op.joins and not others and call.attrs["axis"] - len(shape_of(node)) == axis:
            tracks.ids[node], tracks.axes[node] = torch.cat([tracks.ids[part] for part in call.inputs]), axis
            return True
        elif op.layout is Layout.RESHAPE and shape_of(node)[-1:] == (math.prod(shape_of(x)[axis:]),):
            ids, after = ids.repeat_interleave(shape_of(node)[-1] // len(ids)), -1
        elif (op.commutes or op.clamps or op.flat_beyond) and not others and node.target is not aten.expand.default:
            after = axis_after(call, x, axis)
    except Unsupported:
        return False
    if after is not None:
        tracks.ids[node], tracks.axes[node] = ids, after
        ties += [(ids, tracks.ids[other]) for other in followed[1:]]
    return after is not None


def size_along(node: fx.Node, axis: int) -> int:
    return shape_of(node)[axis] if -axis <= len(shape_of(node)) else 1


def takes_constants(call: Weighted) -> bool:
    """Whether a channel that is the same everywhere adds the same everywhere, and so can go into the bias."""
    is_padded = any(map(any, call.attrs.get("padding", ())))
    return call.roles.bias is not None and not is_padded and not (call.roles.channel_axis and "stride" in call.attrs)


def rounded_up(tracks: Tracks, kept: Tensor, worth: Tensor, multiple: int) -> Tensor:
    """With the next most valuable, so that a layer whose width suited the kernels still does, and none is empty."""
    kept = kept.clone()
    for node in tracks.layers:
        ids = tracks.ids[node]
        have, gone = int(kept[ids].sum()), ids[~kept[ids]]
        kept[
            gone[worth[gone].argsort(descending=True, stable=True)[: -have % math.gcd(len(ids), multiple) or not have]]
        ] = True
    return kept


def remove(module: fx.GraphModule, tracks: Tracks, kept: Tensor, means: Mapping[fx.Node, Tensor]) -> None:
    """Leave only the `kept` ids. A layer's bias takes in the `means` of what it read of the others, where it can."""
    readers = {call.node for call in tracks.readers()}
    calls = {node: read(node) for node in tracks.ids}  # Before any shape changes.
    for node, call in calls.items():
        assert call
        rows, axis = kept[tracks.ids[node]], tracks.axes[node]
        columns = kept[tracks.ids[call.inputs[0]]] if node in readers else None
        if rows.all() and (columns is None or columns.all()):
            continue
        shape = list(shape_of(node))
        shape[axis] = int(rows.sum())
        if isinstance(call, Weighted):
            _narrow_layer(call, rows, columns, means.get(call.inputs[0]))
        elif call.op.layout is Layout.RESHAPE:
            node.target, node.args, node.kwargs = aten.reshape.default, (call.inputs[0], shape), {}
        for position, x in enumerate(arguments(node)[:2] if is_elementwise(call) else ()):
            if is_constant(x) and size_along(x, axis) > 1:
                set_constant(node, position, constant_value(x).index_select(axis, rows.nonzero()[:, 0]))
        node.meta["val"] = node.meta["val"].new_empty(shape)
    tidy(module)


def _narrow_layer(call: Weighted, rows: Tensor, columns: Tensor | None, means: Tensor | None) -> None:
    node, roles, weight = call.node, call.roles, constant_value(call.weight)
    bias = constant_value(call.bias).flatten() if call.bias else torch.zeros(len(rows))
    if columns is not None:
        if means is not None and takes_constants(call):
            bias = bias + (to_matrix(call, weight)[0].sum(1).double() @ means.double().masked_fill(columns, 0)).float()
        weight = weight.index_select(1 - roles.channel_axis, columns.nonzero()[:, 0])
    is_depthwise = call.groups > 1
    set_constant(
        node,
        roles.weight,
        weight.index_select(0 if is_depthwise else roles.channel_axis, rows.nonzero()[:, 0]),
        "weight",
    )
    if roles.bias is not None and (call.bias or bias.any()):
        set_constant(node, roles.bias, bias[rows], "bias")
    if is_depthwise:
        given = arguments(node)
        given[6] = int(rows.sum())  # The groups, in every spelling.
        node.args, node.kwargs = tuple(given), {}
