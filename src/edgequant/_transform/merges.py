"""Linear layers side by side or in a row become one, where that is exact and takes fewer multiplications."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._capture.edits import add_constant, constant_value, insert, sole_user, substitute, tidy
from edgequant._capture.marks import WIDE
from edgequant._ops import Weighted, module_of, read, shape_of
from edgequant._ops.weighted import CONV, LINEAR
from edgequant._torch import aten

from .matrices import to_matrix

MayMerge = Callable[[fx.Node, fx.Node], bool]  # Whether the first may go into the second.


class _Map(NamedTuple):
    """A layer of `x`. Its weight is [outputs, inputs of a group, *kernel]."""

    x: fx.Node
    weight: Tensor
    bias: Tensor
    geometry: dict[str, Any]  # Empty for a linear layer.

    @property
    def reach(self) -> list[tuple[int, int]]:
        """Along each axis, the first and the last place that it reads, from the place of its result."""
        sides = zip(self.geometry.get("padding", ()), self.weight.shape[2:], strict=True)
        return [(-before, size - 1 - before) for (before, _), size in sides]


def merge_layers(module: fx.GraphModule, may_merge: MayMerge) -> dict[str, str]:
    """For each module whose operator went, that of the layer which took it in."""
    merged: dict[str, str] = {}
    for node in list(module.graph.nodes):
        if node.users and WIDE not in node.meta and (found := _in_a_row(node) or _side_by_side(node)):
            whole, host, parts = found
            if all(may_merge(part, host) for part in parts):
                merged |= {module_of(part): module_of(host) for part in parts if part is not host}
                substitute(node, _written(whole, node, host))
                for part in parts:
                    if part is not node:
                        module.graph.erase_node(part)
    tidy(module)
    return merged


def _map_of(node: fx.Node) -> _Map | None:
    call = read(node)
    if not (isinstance(call, Weighted) and call.op in (CONV, LINEAR) and call.is_stored) or WIDE in node.meta:
        return None
    if set(call.attrs.get("dilation", ())) - {1} or any(a != b for a, b in call.attrs.get("padding", ())):
        return None
    if len(call.weight.users) > 1:
        return None
    weight = constant_value(call.weight).double()
    weight = to_matrix(call, weight)[0, :, 0] if call.op is LINEAR else weight
    bias = constant_value(call.bias).flatten().double() if call.bias else weight.new_zeros(len(weight))
    return _Map(call.inputs[0], weight, bias, call.attrs)


def _in_a_row(node: fx.Node) -> tuple[_Map, fx.Node, list[fx.Node]] | None:
    """The second must mix channels alone."""
    second = _map_of(node)
    if not (second and sole_user(second.x) and (first := _map_of(second.x))) or first.weight.ndim != second.weight.ndim:
        return None
    if any(map(any, second.reach)) or set(second.geometry.get("stride", ())) - {1}:
        return None
    if first.geometry.get("groups", 1) > 1 or second.geometry.get("groups", 1) > 1:
        return None
    mixer = second.weight.flatten(1)
    if len(mixer) * first.weight[0].numel() >= first.weight.numel() + mixer.numel():
        return None
    whole = first._replace(weight=torch.tensordot(mixer, first.weight, 1), bias=mixer @ first.bias + second.bias)
    return whole, node, [second.x, node]


def _side_by_side(node: fx.Node) -> tuple[_Map, fx.Node, list[fx.Node]] | None:
    """A sum of two layers of one tensor, of which one reads all that the other does. That one may be the tensor."""
    call = read(node)
    if not (call and call.op.signs == (1, 1)) or len(set(call.inputs)) < 2:
        return None
    if any(shape_of(x) != shape_of(node) for x in call.inputs):
        return None
    for host, guest in (call.inputs, call.inputs[::-1]):
        if not (sole_user(host) and (large := _map_of(host))):
            continue
        small = _identity(large) if guest is large.x else _map_of(guest) if sole_user(guest) else None
        if small and small.x is large.x and (weight := _spread(small, large)) is not None:
            whole = large._replace(weight=large.weight + weight, bias=large.bias + small.bias)
            return whole, host, [host, node] + [guest] * (guest is not large.x)
    return None


def _identity(like: _Map) -> _Map | None:
    """Only for convolutions. A linear layer's residual is finer as it is, and costs next to nothing."""
    count, axes = len(like.weight), like.weight.ndim - 2
    geometry = {"stride": (1,) * axes, "padding": ((0, 0),) * axes, "groups": count}
    return _Map(like.x, like.weight.new_ones(count, 1, *[1] * axes), 0 * like.bias, geometry) if axes else None


def _spread(small: _Map, large: _Map) -> Tensor | None:
    """The small one's weight in the large one's shape, if it fits."""
    if small.weight.ndim != large.weight.ndim or small.geometry.get("stride") != large.geometry.get("stride"):
        return None
    widths = [(a - c, d - b) for (a, b), (c, d) in zip(small.reach, large.reach, strict=True)]
    blocks, rest = divmod(small.geometry.get("groups", 1), large.geometry.get("groups", 1))
    if rest or any(min(sides) < 0 for sides in widths):
        return None
    outputs, inputs, *kernel = small.weight.shape
    block = torch.arange(outputs) * small.geometry.get("groups", 1) // outputs % blocks
    weight = small.weight.reshape(outputs, 1, inputs * math.prod(kernel)) * F.one_hot(block, blocks)[..., None]
    return F.pad(weight.reshape(outputs, -1, *kernel), [side for sides in reversed(widths) for side in sides])


def _written(layer: _Map, node: fx.Node, host: fx.Node) -> fx.Node:
    stored = add_constant(node, layer.weight.float(), "weight"), add_constant(node, layer.bias.float(), "bias")
    target, settings = aten.linear.default, []
    if geometry := layer.geometry:
        target = aten.conv1d.default if layer.weight.ndim == 3 else aten.conv2d.default
        padding = [before for before, _ in geometry["padding"]]
        settings = [list(geometry["stride"]), padding, list(geometry["dilation"]), geometry["groups"]]
    result = insert(node, target, layer.x, *stored, *settings)
    result.meta = host.meta | {"val": node.meta["val"]}
    return result
