"""Normalization of an input folds into the first layer, so that the file takes a sensor's own numbers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._capture.edits import (
    add_constant,
    constant_value,
    inherited,
    insert,
    replace_with,
    set_constant,
    sole_user,
    substitute,
)
from edgequant._capture.marks import FOLDED
from edgequant._ops import Call, Weighted, dtype_of, is_constant, is_float, module_of, read, shape_of
from edgequant._targets import Precision
from edgequant._torch import aten

from .folds import depthwise, scale_layer
from .matrices import from_matrix, to_matrix

# Folding makes the error of a layer's rounded weights larger. So much is no more than rounding the input costs,
# where both have as many bits; where the weights have fewer, there is next to nothing to spare.
_MOST_GROWTH, _MOST_GROWTH_IF_COARSER = 10.0, 1.5
_NEGLIGIBLE = 1e-3  # Of one byte's step.


@dataclass
class _Path:
    """From an input to its first layer, which reads `source * scale + shift`, but for any `pad` between."""

    source: fx.Node
    scale: Tensor
    shift: Tensor
    cast: fx.Node | None = None
    steps: list[Call] = field(default_factory=list)  # Arithmetic with constants.
    movers: list[fx.Node] = field(default_factory=list)
    pad: Call | None = None


def take_bytes(node: fx.Node, scale: Tensor, shift: Tensor) -> None:
    """Make a float input uint8, and normalize it in the graph."""
    floats, readers = node.meta["val"], list(node.users)
    first = min(readers, default=node.graph.output_node())
    place = insert(first, aten.alias.default, node)
    place.meta = {"val": floats}  # It belongs to no module.
    for reader in readers:
        reader.replace_input_with(node, place)
    node.meta["val"] = floats.to(torch.uint8)
    terms = add_constant(place, scale), add_constant(place, shift)
    replace_with(place, lambda x, scale, shift: x.float() * scale + shift, node, *terms)


def fold_normalization(
    graph: fx.Graph, precision_of: Callable[[fx.Node], Precision | None], override_of: Callable[[fx.Node], object]
) -> None:
    """Arithmetic that has an override of its own stays."""
    for node in graph.find_nodes(op="placeholder"):
        if not (found := _path_from(node)):
            continue
        path, layer = found
        precision, gone = precision_of(layer.node), [step.node for step in path.steps] + [*filter(None, [path.cast])]
        if precision and not precision.dynamic and {*map(override_of, gone)} <= {None, override_of(layer.node)}:
            node.meta[FOLDED] = set(map(module_of, gone))
            _fold(path, layer, precision)


def _path_from(source: fx.Node) -> tuple[_Path, Weighted] | None:
    shape = getattr(source.meta.get("val"), "shape", ())
    if not (shape and all(isinstance(size, int) for size in shape)):
        return None
    path, node = _Path(source, torch.ones(shape).double(), torch.zeros(shape).double()), source
    while (user := sole_user(node)) and (call := read(user)) and not isinstance(call, Weighted):
        if path.pad or not _follow(path, call, node):
            return None
        node = user
    if not (user and isinstance(call, Weighted) and call.is_stored and (path.steps or path.cast)):
        return None
    if call.roles.channel_axis and call.axis != -1:  # A transposed convolution's border is everywhere.
        return None
    if path.pad and any(axis <= path.scale.ndim + call.axis for axis in path.pad.op.along(path.pad)):
        return None
    scale, shift = (each.movedim(call.axis, 0).reshape(each.shape[call.axis], -1) for each in (path.scale, path.shift))
    path.scale, path.shift = scale[:, 0], shift[:, 0]
    by_channel = (scale == scale[:, :1]).all() and (shift == shift[:, :1]).all()
    return (path, call) if by_channel and (path.shift / path.scale * path.scale).isfinite().all() else None


def _follow(path: _Path, call: Call, operand: fx.Node) -> bool:
    node, op = call.node, call.op
    others = [x for x in call.inputs if x is not operand]
    if not all(map(is_constant, others)):
        return False
    if op.casts and is_float(node):
        path.cast = node
    elif op.pads and is_float(node) and not call.brings_values:
        path.pad = call
    elif (op.signs or op.multiplies) and others and is_float(node) and shape_of(node) == shape_of(operand):
        constant, side = constant_value(others[0]).double(), call.inputs[0] is not operand
        factor, term = (op.signs[side], op.signs[not side] * constant) if op.signs else (constant, 0)
        path.scale, path.shift = path.scale * factor, path.shift * factor + term
        path.steps.append(call)
    elif op.moves and call.inputs[0] is operand:
        path.scale, path.shift = (_moved(node, operand, each) for each in (path.scale, path.shift))
        path.movers.append(node)
    else:
        return False
    return True


def _moved(node: Any, operand: fx.Node, values: Tensor) -> Tensor:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: values if x is operand else constant_value(x))
    return node.target(*args, **kwargs)


def _fold(path: _Path, layer: Weighted, precision: Precision) -> None:
    scale, shift, reader = path.scale, path.shift, (path.pad or layer).node
    is_padded = bool(path.pad) or any(map(any, layer.attrs.get("padding", ())))
    is_bytes = dtype_of(path.source) in (torch.uint8, torch.int8)
    if is_bytes:
        shift = shift + scale * _centre(path, layer.node, float((-shift / scale).mean()))
    # Kernels pad with their input's zero, and only bytes can be given another at no cost.
    zeros = -shift / scale
    border = float(zeros.mean()) if is_bytes and zeros.max() - zeros.min() < _NEGLIGIBLE else 0.0
    has_one_zero = bool(border) or not shift.any()
    growth = scale.abs().max() * ((1 + shift.square()) / scale.square()).mean().sqrt()
    most = _MOST_GROWTH if precision.weight_bits == precision.activation_bits else _MOST_GROWTH_IF_COARSER
    folds = growth <= most and (has_one_zero or not is_padded)
    if not (folds or is_bytes or len(path.steps) > 1 or len(scale.unique()) + len(shift.unique()) > 2):
        return
    meta = inherited(path.steps[-1].node) if path.steps else {}
    for step in reversed(path.steps):
        substitute(step.node, next(x for x in step.node.all_input_nodes if not is_constant(x)))
    if not folds:
        _normalize_before(reader, layer.axis, scale.float(), shift.float(), meta)
        return
    if abs(border) > _NEGLIGIBLE:
        _pad_with(border, path.pad, layer)
    matrix = to_matrix(layer, constant_value(layer.weight).double())
    scale, shift = (each.reshape(len(matrix), 1, 1, -1) for each in (scale, shift))
    set_constant(layer.node, layer.roles.weight, from_matrix(layer, matrix * scale).float(), "weight")
    offsets = (matrix * shift).sum((2, 3)).flatten()
    scale_layer(Weighted(layer.node, layer.op, layer.reader, layer.roles), torch.ones_like(offsets), offsets)


def _centre(path: _Path, layer: fx.Node, mean: float) -> int:
    """Turn the bytes into floats at once, less the byte that is nearest to their mean. That becomes the zero point."""
    assert path.cast
    source, limits = path.source, torch.iinfo(path.source.meta["val"].dtype)
    zero = min(max(round(mean), limits.min), limits.max)
    substitute(path.cast, path.cast.all_input_nodes[0])
    first = next(iter(source.users))
    centred = insert(first, aten.sub.Scalar, source, float(zero))
    centred.meta = inherited(layer) | {"val": source.meta["val"]}
    first.replace_input_with(source, centred)
    for node in (centred, *path.movers):
        node.meta["val"] = node.meta["val"].float()
    return zero


def _pad_with(value: float, pad: Call | None, layer: Weighted) -> None:
    """What lies between two bytes is padded with in so many words. Once it is rounded, it is the zero point again."""
    if pad:
        x, widths = pad.node.args[:2]
        pad.node.target, pad.node.args, pad.node.kwargs = aten.constant_pad_nd.default, (x, widths, value), {}
    node: Any = layer.node
    if any(sides := [width for pair in reversed(layer.attrs.get("padding", ())) for width in pair]):
        x = node.args[0]
        node.update_arg(0, padded := insert(node, aten.constant_pad_nd.default, x, sides, value))
        padded.meta["val"] = F.pad(x.meta["val"], sides)
        node.update_arg(4, "valid" if isinstance(node.args[4], str) else [0] * (len(sides) // 2))


def _normalize_before(reader: fx.Node, axis: int, scale: Tensor, shift: Tensor, meta: dict[str, Any]) -> None:
    """As a depthwise convolution, whose weight has a scale for each channel. NPUs also run it fastest."""
    x = next(operand for operand in reader.all_input_nodes if not is_constant(operand))
    place = insert(reader, aten.alias.default, x, like=x)
    place.meta = (meta or place.meta) | {"val": x.meta["val"]}
    reader.replace_input_with(x, place)
    if axis != -1 and len(shape_of(x)) == 1 - axis:
        substitute(place, depthwise(x, place, scale, shift))
        return

    def by_rows(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        rows = x.transpose(axis, -1) if axis != -1 else x
        result = F.conv1d(rows.reshape(1, -1, len(bias)).mT, weight, bias, groups=len(bias)).mT.reshape(rows.shape)
        return result.transpose(axis, -1) if axis != -1 else result

    replace_with(place, by_rows, x, add_constant(place, scale[:, None, None], "weight"), add_constant(place, shift))
