"""A grouped convolution as one convolution a group, for consumers that have no groups."""

from dataclasses import replace

from edgequant._ir import Builder, Node, Tensor, matches
from edgequant._numerics import ChannelQParams

# Beyond this, the slices and the concatenation cost more than the NPU saves.
_FEW_GROUPS = 10
_SHORT_STRIDE = 3


@matches("conv")
def split_groups(b: Builder, node: Node) -> Tensor | None:
    return None if node.attrs["groups"] in (1, node.inputs[0].shape[3]) else _split(b, node)


@matches("conv")
def split_few_groups(b: Builder, node: Node) -> Tensor | None:
    """A depthwise convolution with a channel multiplier is split too."""
    if not 1 < node.attrs["groups"] <= _FEW_GROUPS or not node.output.qparams:
        return None
    is_depthwise = node.attrs["groups"] == node.inputs[0].shape[3] == node.output.shape[3]
    return None if is_depthwise else _split(b, node)


@matches("conv")
def split_strided_groups(b: Builder, node: Node) -> Tensor | None:
    """Vela fails on a grouped convolution with a long stride for Ethos-U55, and takes the same as several."""
    return split_groups(b, node) if max(node.attrs["stride"]) > _SHORT_STRIDE else None


def _split(b: Builder, node: Node) -> Tensor:
    (x, weight, bias), groups = node.inputs, node.attrs["groups"]
    inputs, outputs = x.shape[3] // groups, weight.shape[0] // groups
    parts = []
    for group in range(groups):
        rows = slice(group * outputs, (group + 1) * outputs)
        channels = b.slice(x, {3: range(group * inputs, (group + 1) * inputs)})
        result = node.output.like((*node.output.shape[:3], outputs))
        parts.append(b.put(node.but(channels, _rows(weight, rows), _rows(bias, rows), output=result, groups=1)))
    return b.concat(parts, 3, node.output)


def _rows(constant: Tensor, rows: slice) -> Tensor:
    qparams = constant.qparams
    if isinstance(qparams, ChannelQParams):
        qparams = replace(qparams, scales=qparams.scales[rows])
    return constant.holding(constant.values[rows], qparams=qparams)
