"""Arithmetic with constants, batch norm among it, folds into the weighted operator before it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from edgequant._ops import Call, arguments, is_constant, is_float, read, shape_of

from .edits import add_constant, constant_value, inherited, replace_with, set_constant, sole_user, substitute
from .marks import COMPOSITE

aten: Any = torch.ops.aten
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)


@dataclass(frozen=True)
class _Affine:
    """`last` is source * scale + shift, with one of `constants` at each step. Both have one entry a channel."""

    last: fx.Node
    scale: torch.Tensor
    shift: torch.Tensor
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


def layer_before(norm: Any) -> Call | None:
    """The weighted operator that a batch norm can fold into."""
    call = _stored_layer(norm.args[0])
    if not (call and call.weight and sole_user(call.node)):
        return None
    return call if len(shape_of(norm)) == len(shape_of(call.weight)) else None


def fold_norm(norm: fx.Node) -> bool:
    """The common case, a norm in eval mode straight after its layer, without the cost of decomposing it."""
    if not has_statistics(norm) or arguments(norm)[5] or not (call := layer_before(norm)):
        return False
    scale, shift = norm_affine(norm, arguments(norm)[7])
    substitute(norm, call.node)
    _scale_layer(call, scale, shift)
    return True


def norm_affine(norm: fx.Node, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and the shift of each channel, in eval mode."""
    weight, bias, mean, variance = (term and constant_value(term).double() for term in arguments(norm)[1:5])
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def _stored_layer(node: fx.Node) -> Call | None:
    call = read(node)
    return call if call and call.weight and all(n is None or is_constant(n) for n in (call.weight, call.bias)) else None


def _fold_into_weights(call: Call, precision_of: Callable[[fx.Node], object], training: bool) -> None:
    node = call.node
    assert call.weight
    axis = -1 if call.op.name == "linear" else 1 - len(shape_of(call.weight))

    def belongs(user: fx.Node) -> bool:
        return _is_part_of_norm(user) or precision_of(user) == precision_of(node)

    affine = _chain(node, sole_user(node), axis, belongs)
    if not affine.constants:
        return
    affine.last.replace_all_uses_with(node)
    _erase_back_to(affine.last, node)
    weight, bias = _scale_layer(call, affine.scale, affine.shift)
    if training:
        _make_trainable(weight, call.weight, *affine.constants)
        _make_trainable(bias, call.bias, *affine.constants)


def _scale_layer(call: Call, scale: torch.Tensor, shift: torch.Tensor) -> tuple[fx.Node, fx.Node | None]:
    """Returns the new weight and bias."""
    node, roles = call.node, call.roles
    assert call.weight and roles
    bias = (shift + (scale * constant_value(call.bias).flatten() if call.bias else 0)).float()
    weight = scale_output_channels(call, constant_value(call.weight).double(), scale).float()
    if roles.bias is None and bias.any():
        stored = add_constant(node, weight.T.contiguous(), "weight"), add_constant(node, bias)
        replace_with(node, F.linear, call.inputs[0], *stored)
        return stored
    stored_weight = set_constant(node, roles.weight, weight, "weight")
    return stored_weight, None if roles.bias is None else set_constant(node, roles.bias, bias, "bias")


def scale_output_channels(call: Call, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """The weight, in the call's own arrangement, with each output channel multiplied by its scale."""
    assert call.roles
    return scale_channels(weight, scale, call.roles.channel_axis, call.attrs.get("groups", 1))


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
    affine.last.replace_all_uses_with(norm)
    _erase_back_to(affine.last, norm)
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
    previous = _varying_operand(affine.last)
    layer = depthwise(source, affine.last, affine.scale.float(), affine.shift.float())
    substitute(affine.last, layer)
    _erase_back_to(previous, source)
    for stored in layer.all_input_nodes[1:] if training else ():
        _make_trainable(stored, *affine.constants)


def depthwise(source: fx.Node, like: fx.Node, scale: torch.Tensor, shift: torch.Tensor) -> fx.Node:
    """source * scale + shift as a convolution, placed just before `like` and in the same module."""
    axes = len(shape_of(source)) - 2
    weight, bias = add_constant(like, scale.reshape(-1, 1, *[1] * axes), "weight"), add_constant(like, shift, "bias")
    geometry = [1] * axes, [0] * axes, [1] * axes, len(scale)
    with like.graph.inserting_before(like):
        target = aten.conv1d.default if axes == 1 else aten.conv2d.default
        layer = like.graph.call_function(target, (source, weight, bias, *geometry))
    layer.meta = inherited(like) | {"val": like.meta["val"]}
    return layer


def _is_part_of_norm(node: fx.Node) -> bool:
    return "batch_norm" in node.meta.get(COMPOSITE, "")


def _make_trainable(stored: fx.Node | None, *sources: fx.Node | None) -> None:
    if stored and any(map(_is_trainable, filter(None, sources))):
        setattr(stored.graph.owning_module, str(stored.target), nn.Parameter(constant_value(stored)))


def _is_trainable(constant: fx.Node) -> bool:
    if constant.op == "get_attr":
        return operator.attrgetter(str(constant.target))(constant.graph.owning_module).requires_grad
    return any(map(_is_trainable, constant.all_input_nodes))


def _varying_operand(node: fx.Node) -> fx.Node:
    return next(operand for operand in node.all_input_nodes if not is_constant(operand))


def _erase_back_to(node: fx.Node, source: fx.Node) -> None:
    while node is not source:
        previous = _varying_operand(node)
        node.graph.erase_node(node)
        node = previous


def _chain(source: fx.Node, user: fx.Node | None, axis: int, belongs: Callable[[fx.Node], bool]) -> _Affine:
    """The longest run of arithmetic with constants that vary along `axis` alone, from `source` on through `user`."""
    shape = shape_of(source)
    channels = shape[axis] if isinstance(shape[axis], int) else 0
    affine = _Affine(source, torch.ones(channels).double(), torch.zeros(channels).double())
    while channels and user and user.target in _ARITHMETIC and read(user) and belongs(user):
        other: Any = user.args[user.args[0] is affine.last]
        if not is_constant(other) or len(shape_of(user)) != len(shape):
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
        affine, user = _Affine(user, scale, shift, (*affine.constants, other)), sole_user(user)
    return affine
