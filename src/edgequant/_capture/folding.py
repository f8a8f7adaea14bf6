"""Arithmetic with constants, batch norm among it, folds into the weighted operator before it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from edgequant._ops import Call, is_float, read, shape_of

from .editing import add_constant, constant_value, replace_with, set_constant, sole_user
from .marks import COMPOSITE

aten: Any = torch.ops.aten
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)


@dataclass(frozen=True)
class _Affine:
    """`last` is source * scale + shift, after `steps` operators. Scale and shift have one entry a channel."""

    last: fx.Node
    scale: torch.Tensor
    shift: torch.Tensor
    steps: int = 0


def fold_affine(graph: fx.Graph, precision_of: Callable[[fx.Node], object]) -> None:
    for node in list(graph.nodes):
        if node.op == "get_attr" or not node.users or not is_float(node) or node._erased:
            continue
        call = read(node)
        if call and call.weight and all(n is None or n.op == "get_attr" for n in (call.weight, call.bias)):
            _fold_into_weights(call, precision_of)
        if not node._erased:
            for user in list(node.users):
                _merge_into_depthwise(node, user, precision_of)


def _fold_into_weights(call: Call, precision_of: Callable[[fx.Node], object]) -> None:
    node, roles = call.node, call.roles
    assert call.weight and roles
    weight = constant_value(call.weight)
    axis = -1 if call.op.name == "linear" else 1 - weight.ndim

    def belongs(user: fx.Node) -> bool:
        return "batch_norm" in user.meta.get(COMPOSITE, "") or precision_of(user) == precision_of(node)

    affine = _chain(node, sole_user(node), axis, belongs)
    if not affine.steps:
        return
    bias = affine.shift + (affine.scale * constant_value(call.bias).flatten() if call.bias else 0)
    weight = scale_output_channels(call, weight.double(), affine.scale).float()
    affine.last.replace_all_uses_with(node)
    _erase_back_to(affine.last, node)
    if roles.bias is None and bias.any():
        operands = call.inputs[0], add_constant(node, weight.T.contiguous(), "weight"), add_constant(node, bias.float())
        replace_with(node, F.linear, *operands)
        return
    set_constant(node, roles.weight, weight, "weight")
    if roles.bias is not None:
        set_constant(node, roles.bias, bias.float(), "bias")


def scale_output_channels(call: Call, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The weight, in the call's own arrangement, with each output channel multiplied by its scale."""
    assert call.roles
    if call.roles.channel_axis == 0:
        return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    groups = call.attrs.get("groups", 1)
    return (weight.unflatten(0, (groups, -1)) * scale.reshape(groups, 1, -1, *[1] * (weight.ndim - 2))).flatten(0, 1)


def _merge_into_depthwise(source: fx.Node, first: fx.Node, precision_of: Callable[[fx.Node], object]) -> None:
    """One operator with a scale for each channel is both faster and finer than a multiplication and an addition."""
    shape = shape_of(source)
    if len(shape) not in (3, 4) or first._erased:
        return
    affine = _chain(source, first, 1, lambda user: precision_of(user) == precision_of(first))
    if affine.steps < 2 or (affine.scale == affine.scale[0]).all():
        return
    weight = add_constant(affine.last, affine.scale.float().reshape(-1, *[1] * (len(shape) - 1)), "weight")
    bias = add_constant(affine.last, affine.shift.float(), "bias")
    previous = next(operand for operand in affine.last.all_input_nodes if operand.op != "get_attr")
    convolve = F.conv1d if len(shape) == 3 else F.conv2d
    replace_with(affine.last, lambda x, w, b: convolve(x, w, b, groups=shape[1]), source, weight, bias)
    _erase_back_to(previous, source)


def _erase_back_to(node: fx.Node, source: fx.Node) -> None:
    while node is not source:
        previous = next(operand for operand in node.all_input_nodes if operand.op != "get_attr")
        node.graph.erase_node(node)
        node = previous


def _chain(source: fx.Node, user: fx.Node | None, axis: int, belongs: Callable[[fx.Node], bool]) -> _Affine:
    """The longest run of arithmetic with constants that vary along `axis` alone, from `source` on through `user`."""
    shape = shape_of(source)
    channels = shape[axis] if isinstance(shape[axis], int) else 0
    affine = _Affine(source, torch.ones(channels).double(), torch.zeros(channels).double())
    while channels and user and user.target in _ARITHMETIC and read(user) and belongs(user):
        other: Any = user.args[user.args[0] is affine.last]
        if other.op != "get_attr" or len(shape_of(user)) != len(shape):
            break
        constant = constant_value(other).double()
        constant = constant.reshape(*[1] * (len(shape) - constant.ndim), *constant.shape) if shape else constant
        if constant.numel() != constant.shape[axis] or constant.numel() not in (1, channels):
            break
        if not constant.abs().max() < 1e30:
            break
        constant, scale, shift = constant.flatten(), affine.scale, affine.shift
        if user.target is aten.mul.Tensor:
            scale, shift = scale * constant, shift * constant
        elif user.target is aten.add.Tensor:
            shift = shift + constant
        elif other is user.args[1]:
            shift = shift - constant
        else:
            scale, shift = -scale, constant - shift
        affine, user = _Affine(user, scale, shift, affine.steps + 1), sole_user(user)
    return affine
