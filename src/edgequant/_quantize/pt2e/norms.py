"""Batch norm during training, and its folding afterwards.

The norm stays where it is. The weight before it is multiplied by the norm's scale, rounded, and divided by it again,
so that it has the rounding error of the folded weight while the norm still sees the statistics of each batch.
"""

from typing import Any

import torch
from torch import Tensor, fx

from edgequant._capture import add_constant, constant_value
from edgequant._capture.edits import substitute
from edgequant._ops import Weighted, arguments, read
from edgequant._transform.folds import norm_affine, scale_channels, scale_output_channels

aten: Any = torch.ops.aten
_EPS = "edgequant_norm_eps"  # On the layer. torchao's move_exported_model_to_eval resets the norm's own.
_LEAST_SCALE = 1e-6  # Some networks start with scales of zero, which cannot be divided by.


def hidden_batch_norm(*given: Any) -> Tensor:
    """prepare_qat_pt2e spends many seconds on patterns of its own as soon as it sees a batch norm."""
    return aten.batch_norm.default(*given)


def hide(norm: Any) -> None:
    norm.args[0].meta[_EPS] = arguments(norm)[7]
    norm.target = hidden_batch_norm


def reveal(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target is hidden_batch_norm:
            node.target = aten.batch_norm.default


def norm_scales(weight: Tensor, gain: Tensor | None, variance: Tensor, eps: float, axis: int, groups: int) -> Tensor:
    """What folding would multiply each element of the weight by, apart from its sign."""
    scale = ((variance + eps).rsqrt() * (1 if gain is None else gain.detach().abs())).clamp(min=_LEAST_SCALE)
    return scale_channels(weight.new_ones(*weight.shape[:2], *[1] * (weight.ndim - 2)), scale, axis, groups)


def scale_weight(call: Weighted, norm: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Returns the edge on which the weight is to be rounded."""
    _, gain, _, _, variance, _, _, eps, _ = arguments(norm)
    graph, geometry = norm.graph, (call.roles.channel_axis, call.groups)
    with graph.inserting_before(call.node):
        # Copies, as the norm's own may come later in the graph than the layer.
        terms = [term and _copied(term) for term in (gain, variance)]
        scales = graph.call_function(norm_scales, (call.weight, *terms, eps, *geometry))
        scaled = graph.call_function(aten.mul.Tensor, (call.weight, scales))
        restored = graph.call_function(aten.div.Tensor, (scaled, scales))
    for node in (scales, scaled, restored):
        node.meta["val"] = call.weight.meta["val"]
    call.node.update_arg(call.roles.weight, restored)
    return scaled, restored


def _copied(constant: fx.Node) -> fx.Node:
    return constant.graph.node_copy(constant, _copied)


def fold(norm: Any) -> None:
    """The observers of the layer's weight and bias stay, and are given the folded values."""
    layer = norm.args[0]
    call = read(layer)
    assert isinstance(call, Weighted) and call.bias
    scale, shift = norm_affine(norm, layer.meta[_EPS])
    stored: Any = call.weight
    reader = layer
    if stored.target is aten.div.Tensor and stored.args[1].target is norm_scales:
        reader, stored = stored.args[0], stored.args[1].args[0]
        layer.replace_input_with(call.weight, reader)
    weight = scale_output_channels(call, constant_value(stored).double(), scale)
    _give(reader, call.weight if reader is layer else reader.args[0], weight)
    reader, stored = (call.bias, call.bias.args[0]) if call.bias.op == "call_module" else (layer, call.bias)
    _give(reader, stored, shift + scale * constant_value(stored))
    substitute(norm, layer)


def _give(reader: fx.Node, old: Any, value: Tensor) -> None:
    reader.replace_input_with(old, add_constant(reader, value.float(), "folded"))
