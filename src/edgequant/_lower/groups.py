"""A grouped convolution with other groups, or as one convolution a group, for consumers that need that."""

import math
from dataclasses import replace

import numpy as np

from edgequant._ir import Builder, Node, Tensor, matches
from edgequant._numerics import ChannelQParams

# Beyond this, the slices and the concatenation cost more than the NPU saves.
_FEW_GROUPS = 10
_SHORT_STRIDE = 3
_MOST_TAPS, _LANES = 25, 8  # Of XNNPACK's depthwise kernels, and of its general ones.


@matches("conv")
def large_depthwise_as_groups(b: Builder, node: Node) -> Tensor | None:
    """Past its depthwise kernels, XNNPACK takes a channel at a time. Eight, with zeros between them, take as long."""
    (x, weight, bias), groups = node.inputs, node.attrs["groups"]
    if x.dtype != "int8" or not groups == x.shape[3] == weight.shape[0] or weight.size <= _MOST_TAPS * groups:
        return None
    if (width := math.gcd(groups, _LANES)) == 1:
        return None
    own = np.tile(np.eye(width, dtype="int8"), (groups // width, 1))[:, None, None]
    return b.put(node.but(x, weight.holding(weight.values * own), bias, groups=groups // width))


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
        parts.append(b.put(node.but(channels, rows_of(weight, rows), rows_of(bias, rows), output=result, groups=1)))
    return b.concat(parts, 3, node.output)


def rows_of(constant: Tensor, rows: slice | np.ndarray) -> Tensor:
    qparams = constant.qparams
    if isinstance(qparams, ChannelQParams):
        qparams = replace(qparams, scales=qparams.scales[rows])
    return constant.holding(constant.values[rows], qparams=qparams)
