"""Arithmetic with constants, batch norm among it, folds into the weighted operator before it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from edgequant._capture.edits import (
    add_constant,
    constant_value,
    insert,
    replace_with,
    set_constant,
    sole_user,
    substitute,
)
from edgequant._capture.marks import COMPOSITE
from edgequant._ops import Weighted, arguments, is_constant, is_float, read, shape_of
from edgequant._torch import aten


@dataclass(frozen=True)
class _Affine:
    """The last of `steps` is source * scale + shift, which have one entry a channel. Each has one of `constants`."""

    scale: torch.Tensor
    shift: torch.Tensor
    steps: tuple[fx.Node, ...] = ()
    constants: tuple[fx.Node, ...] = ()


def fold_affine(graph: fx.Graph, precision_of: Callable[[fx.Node], object], training: bool = False) -> None:
    """In `training`, what is made from parameters is a parameter, and a batch norm takes in what follows it."""
    for node in list(graph.nodes):
        if not node.users or not is_float(node) or is_constant(node):
            continue
        if call := _stored_layer(node):
            _fold_into_weights(call, precision_of, training)
        elif training and has_statistics(node):
            _fold_into_norm(node, precision_of)
        for user in list(node.users):
            _merge_into_depthwise(node, user, precision_of, training)


def has_statistics(node: Any) -> bool:
    """Whether the node is a batch norm with stored terms and running statistics."""
    if node.target is not aten.batch_norm.default:
        return False
    terms = arguments(node)[1:5]
    return None not in terms[2:] and all(term is None or is_constant(term) for term in terms)


def layer_before(norm: Any) -> Weighted | None:
    """The weighted operator that a batch norm can fold into."""
    call = _stored_layer(norm.args[0])
    return call if call and sole_user(call.node) and len(shape_of(norm)) == len(shape_of(call.weight)) else None


def fold_norm(norm: fx.Node) -> bool:
    """The common case, a norm in eval mode straight after its layer, without the cost of decomposing it."""
    if not has_statistics(norm) or arguments(norm)[5] or not (call := layer_before(norm)):
        return False
    scale, shift = norm_affine(norm, arguments(norm)[7])
    substitute(norm, call.node)
    scale_layer(call, scale, shift)
    return True


def norm_affine(norm: fx.Node, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and the shift of each channel, in eval mode."""
    weight, bias, mean, variance = (term and constant_value(term).double() for term in arguments(norm)[1:5])
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def _stored_layer(node: fx.Node) -> Weighted | None:
    call = read(node)
    return call if isinstance(call, Weighted) and call.is_stored else None


def _fold_into_weights(call: Weighted, precision_of: Callable[[fx.Node], object], training: bool) -> None:
    def belongs(user: fx.Node) -> bool:
        return _is_part_of_norm(user) or precision_of(user) == precision_of(call.node)

    affine = _chain(call.node, sole_user(call.node), call.axis, belongs)
    if not affine.constants:
        return
    _cut_out(affine, call.node)
    weight, bias = scale_layer(call, affine.scale, affine.shift)
    if training:
        _make_trainable(weight, call.weight, *affine.constants)
        _make_trainable(bias, call.bias, *affine.constants)


def scale_layer(call: Weighted, scale: torch.Tensor, shift: torch.Tensor) -> tuple[fx.Node, fx.Node | None]:
    """Returns the new weight and bias."""
    node, roles = call.node, call.roles
    bias = (shift + (scale * constant_value(call.bias).flatten() if call.bias else 0)).float()
    weight = scale_output_channels(call, constant_value(call.weight).double(), scale).float()
    if roles.bias is None and bias.any():
        stored = add_constant(node, weight.T.contiguous(), "weight"), add_constant(node, bias)
        replace_with(node, F.linear, call.inputs[0], *stored)
        return stored
    stored_weight = set_constant(node, roles.weight, weight, "weight")
    return stored_weight, None if roles.bias is None else set_constant(node, roles.bias, bias, "bias")


def scale_output_channels(call: Weighted, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The weight, in the call's own arrangement, with each output channel multiplied by its scale."""
    return scale_channels(weight, scale, call.roles.channel_axis, call.groups)


def scale_channels(weight: torch.Tensor, scale: torch.Tensor, axis: int, groups: int) -> torch.Tensor:
    if axis == 0:
        return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    return (weight.unflatten(0, (groups, -1)) * scale.reshape(groups, 1, -1, *[1] * (weight.ndim - 2))).flatten(0, 1)


def _fold_into_norm(norm: fx.Node, precision_of: Callable[[fx.Node], object]) -> None:
    layer = layer_before(norm)
    precision = precision_of(layer.node if layer else norm)
    affine = _chain(norm, sole_user(norm), 1, lambda user: precision_of(user) == precision)
    if not affine.constants:
        return
    _cut_out(affine, norm)
    weight, bias = arguments(norm)[1:3]
    scale = affine.scale * (constant_value(weight) if weight else 1)
    shift = affine.shift + (affine.scale * constant_value(bias) if bias else 0)
    _make_trainable(set_constant(norm, 1, scale.float(), "weight"), weight, *affine.constants)
    _make_trainable(set_constant(norm, 2, shift.float(), "bias"), bias, *affine.constants)


def _merge_into_depthwise(
    source: fx.Node, first: fx.Node, precision_of: Callable[[fx.Node], object], training: bool
) -> None:
    """One operator with a scale for each channel is both faster and finer than a multiplication and an addition."""
    if len(shape_of(source)) not in (3, 4) or not first.users:
        return
    affine = _chain(source, first, 1, lambda user: precision_of(user) == precision_of(first))
    if len(affine.constants) < 2 or ((affine.scale == affine.scale[0]).all() and not _is_part_of_norm(first)):
        return
    layer = depthwise(source, affine.steps[-1], affine.scale.float(), affine.shift.float())
    _cut_out(affine, layer)
    for stored in layer.all_input_nodes[1:] if training else ():
        _make_trainable(stored, *affine.constants)


def depthwise(source: fx.Node, like: fx.Node, scale: torch.Tensor, shift: torch.Tensor) -> fx.Node:
    """source * scale + shift as a convolution, placed just before `like` and in the same module."""
    axes = len(shape_of(source)) - 2
    weight, bias = add_constant(like, scale.reshape(-1, 1, *[1] * axes), "weight"), add_constant(like, shift, "bias")
    geometry = [1] * axes, [0] * axes, [1] * axes, len(scale)
    target = aten.conv1d.default if axes == 1 else aten.conv2d.default
    return insert(like, target, source, weight, bias, *geometry, like=like)


def _is_part_of_norm(node: fx.Node) -> bool:
    return "batch_norm" in node.meta.get(COMPOSITE, "")


def _make_trainable(stored: fx.Node | None, *sources: fx.Node | None) -> None:
    if stored and any(map(_is_trainable, filter(None, sources))):
        setattr(stored.graph.owning_module, str(stored.target), nn.Parameter(constant_value(stored)))


def _is_trainable(constant: fx.Node) -> bool:
    if constant.op == "get_attr":
        return operator.attrgetter(str(constant.target))(constant.graph.owning_module).requires_grad
    return any(map(_is_trainable, constant.all_input_nodes))


def _cut_out(affine: _Affine, result: fx.Node) -> None:
    for step in reversed(affine.steps):
        substitute(step, result)


def _chain(source: fx.Node, user: fx.Node | None, axis: int, belongs: Callable[[fx.Node], bool]) -> _Affine:
    """The longest run of arithmetic with constants that vary along `axis` alone, from `source` on through `user`."""
    shape = shape_of(source)
    channels = shape[axis] if isinstance(shape[axis], int) else 0
    affine = _Affine(torch.ones(channels).double(), torch.zeros(channels).double())
    while channels and user and (call := read(user)) and (call.op.signs or call.op.multiplies) and belongs(user):
        side = call.inputs[0] is not source
        other = call.inputs[not side]
        if not is_constant(other) or len(shape_of(user)) != len(shape):
            break
        constant = constant_value(other).double()
        constant = constant.reshape(*[1] * (len(shape) - constant.ndim), *constant.shape) if shape else constant
        if constant.numel() != constant.shape[axis] or constant.numel() not in (1, channels):
            break
        if not constant.abs().max() < 1e30:
            break
        constant, signs = constant.flatten(), call.op.signs
        factor, term = (signs[side], signs[not side] * constant) if signs else (constant, 0)
        scale, shift = affine.scale * factor, affine.shift * factor + term
        affine = _Affine(scale, shift, (*affine.steps, user), (*affine.constants, other))
        source, user = user, sole_user(user)
    return affine
