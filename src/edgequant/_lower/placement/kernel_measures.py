"""The measures by which CMSIS-NN chooses among its kernels and sizes their buffers."""

import math

import numpy as np

from edgequant._ir import Node
from edgequant._numerics import integer_range

from .measures import Measure

_FEW_CHANNELS = 16


def _window(node: Node) -> int:
    return math.prod(node.inputs[1].shape[1:3]) * node.inputs[0].shape[3]


def _is_ungrouped(node: Node) -> bool:
    return node.attrs.get("groups") == 1


def _is_pointwise(node: Node) -> bool:
    return _is_ungrouped(node) and node.inputs[1].shape[1:3] == node.attrs["dilation"] == (1, 1)


def _pointwise_channels(node: Node) -> int | None:
    """A linear layer of several axes runs as a pointwise convolution too."""
    x, weight, _ = node.inputs
    if weight.rank == 2:
        return x.shape[-1] if x.rank > 2 and x.shape[-1] % 4 == 0 else None
    return x.shape[-1] if _is_pointwise(node) and node.attrs["stride"] == (1, 1) else None


def _is_row(node: Node) -> bool:
    (_, height, _, channels), weight = node.inputs[0].shape, node.inputs[1]
    if not _is_ungrouped(node) or _is_pointwise(node):
        return False
    return height == weight.shape[1] == node.attrs["dilation"][1] == 1 and node.attrs["stride"][1] * channels % 4 == 0


def _overhang(node: Node) -> int:
    """The columns that the windows span beyond the input's. Negative if they leave some unread."""
    return (node.output.shape[2] - 1) * node.attrs["stride"][1] + node.inputs[1].shape[2] - node.inputs[0].shape[2]


def _row_window(node: Node) -> int | None:
    """The row kernel hands over to the general one where a window can be padded at both ends."""
    if not _is_row(node) or _overhang(node) > node.output.shape[2]:
        return None
    return _window(node) + _overhang(node) // 2 * node.inputs[0].shape[3]


def _scatters(node: Node) -> bool:
    """Whether a transposed convolution adds each input row into the result, or runs as a reversed convolution."""
    return "groups" not in node.attrs and (max(node.attrs["stride"]) > 2 or node.inputs[0].shape[3] <= _FEW_CHANNELS)


def _gathered_window(node: Node) -> int | None:
    return None if _is_pointwise(node) or _scatters(node) else _window(node)


def _scattered_rows(node: Node) -> int | None:
    (outputs, height, width, _), (down, across) = node.inputs[1].shape, node.attrs["stride"]
    columns = (node.inputs[0].shape[2] - 1) * across + max(width, down)  # The kernel does take the height's stride.
    return columns * max(height, down) * outputs if _scatters(node) else None


def _is_simple_depthwise(node: Node) -> bool:
    x = node.inputs[0]
    return x.shape[0] == 1 and x.shape[3] == node.output.shape[3] and node.attrs["dilation"] == (1, 1)


def _longest_axis(node: Node) -> int:
    return max(*node.inputs[0].shape, *node.output.shape)


def _odd_pixel_sum(node: Node) -> float | None:
    """No sum exceeds what the weights allow, and none that matters exceeds what the result can hold."""
    (x, weight, bias), y = node.inputs, node.output
    if math.prod(y.shape[1:3]) % 2 == 0:
        return None
    possible = np.abs(weight.values.reshape(len(weight.values), -1).astype("int16")).sum(1, dtype="int64") * x.q.qmax
    held = y.q.qmax * y.q.scale / (x.q.scale * weight.scales.astype("float64")) + np.abs(bias.values)
    return float(np.minimum(possible, held).max())


def _clamped_values(node: Node) -> int | None:
    (low, high), (least, most) = node.integer_bounds, integer_range(node.output.dtype)
    return low - least + most - high if "clamp" in node.attrs else None


def _one_scale_rank(node: Node) -> int | None:
    x, weight, _ = node.inputs
    return x.rank if len(weight.scales) == 1 and x.shape[-1] % 4 == 0 else None


def _broadcast_columns(node: Node) -> int | None:
    if node.output.rank < 3 or node.output.shape[-2] == 1:
        return None
    return sum(x.shape[-3] > 1 and x.shape[-2:] == (1, 1) for x in node.inputs)


def _swapped_axis(node: Node) -> int | None:
    return max(node.output.shape[-2:]) if node.attrs["permutation"] in ((1, 0), (0, 1, 3, 2)) else None


KERNEL_MEASURES = {
    "rank": Measure("number of axes", lambda node: node.inputs[0].rank),
    "dropped_axes": Measure("number of axes that the result lacks", lambda n: n.inputs[0].rank - n.output.rank),
    "longest_axis": Measure("longest axis", _longest_axis),
    "outputs": Measure("number of output elements", lambda node: node.output.size),
    "output_channels": Measure("number of output channels", lambda node: node.output.shape[-1]),
    "right_bytes": Measure("size of the right operand", lambda node: node.inputs[1].nbytes),
    "weight_scales": Measure("number of weight scales", lambda node: len(node.inputs[1].scales)),
    "one_scale_rank": Measure("number of axes, with one weight scale and a depth that 4 divides", _one_scale_rank),
    "clamped_values": Measure("number of integers that the fused activation removes", _clamped_values),
    "rows_of_one": Measure("number of rows of one value", lambda n: n.output.size * (n.output.shape[-1] == 1)),
    "rescaled_ceilings": Measure(
        "number of upper bounds, with a change of scale",
        lambda node: math.isfinite(node.attrs["clamp"][1]) if node.inputs[0].qparams != node.output.qparams else None,
    ),
    "broadcast_columns": Measure("number of inputs that are broadcast along both last axes", _broadcast_columns),
    "swapped_axis": Measure("longer of the last two axes, where only they swap", _swapped_axis),
    "odd_pixel_sum": Measure("largest sum of products, with an odd number of pixels", _odd_pixel_sum),
    "window": Measure("kernel area times input channels", _window),
    "pointwise_channels": Measure("number of input channels, where it is pointwise", _pointwise_channels),
    "gathered_window": Measure("size of a window, where windows are copied", _gathered_window),
    "gathered_axis": Measure(
        "longest axis, where windows are copied", lambda node: _gathered_window(node) and _longest_axis(node)
    ),
    "row_window": Measure("size of a padded window, along one row", _row_window),
    "window_unless_row": Measure(
        "size of a window, unless along one row", lambda node: None if _row_window(node) else _gathered_window(node)
    ),
    "row_overhang": Measure(
        "number of columns by which strided windows overhang one row",
        lambda node: _overhang(node) if _is_row(node) and node.attrs["stride"][1] > 1 else None,
    ),
    "simple_depthwise_area": Measure(
        "kernel area, with no batch, multiplier or dilation",
        lambda node: math.prod(node.inputs[1].shape[1:3]) if _is_simple_depthwise(node) else None,
    ),
    "simple_depthwise_window": Measure(
        "size of a window other than 3 by 3, with no batch, multiplier or dilation",
        lambda node: _window(node) if _is_simple_depthwise(node) and node.inputs[1].shape[1:3] != (3, 3) else None,
    ),
    "scattered_top_crop": Measure(
        f"padding at the top, with up to {_FEW_CHANNELS} input channels or a stride above 2",
        lambda node: node.attrs["padding"][0][0] if _scatters(node) else None,
    ),
    "scattered_rows": Measure("size of the rows that one input row adds to", _scattered_rows),
    "reversed_weights": Measure(
        "number of weights, where they are reversed", lambda node: None if _scatters(node) else node.inputs[1].size
    ),
}
