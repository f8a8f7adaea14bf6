"""The numbers of a node that a target's limits can bound. A measure gives None where it does not apply."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from edgequant._ir import Node

# A multiplier array of this width reads a convolution's channels in whole groups.
_CHANNEL_GROUP = 8


class Measure(NamedTuple):
    words: str
    of: Callable[[Node], float | None]


def _kernel(node: Node) -> tuple[int, ...]:
    return node.attrs.get("kernel") or node.inputs[1].shape[1:3]


def _stride(node: Node) -> int:
    return max(node.attrs["stride"])


def _is_padded(node: Node) -> bool:
    """Whether any window reaches beyond the input."""
    dilation = node.attrs.get("dilation", (1, 1))
    axes = zip(node.inputs[0].shape[1:3], node.output.shape[1:3], _kernel(node), dilation, strict=True)
    return any(
        before > 0 or (windows - 1) * step + (taps - 1) * gap >= size
        for (size, windows, taps, gap), step, (before, _) in zip(
            axes, node.attrs["stride"], node.attrs["padding"], strict=True
        )
    )


def _padded_stride(node: Node) -> int | None:
    return _stride(node) if _is_padded(node) or max(node.attrs.get("dilation", (1,))) > 1 else None


def _weight_sum(node: Node) -> int:
    weight = node.inputs[1].values
    return int(np.abs(weight.reshape(len(weight), -1).astype("int16")).sum(1, dtype="int64").max())


def _window_products(node: Node) -> int:
    return math.prod(_kernel(node)) * -(-node.inputs[0].shape[3] // _CHANNEL_GROUP) * _CHANNEL_GROUP


def _spread(node: Node, pairs: Sequence[float]) -> float:
    """The ratio of a setting's values for height and width, among the axes that are not flat."""
    sizes = zip(node.inputs[0].shape[1:3], node.output.shape[1:3], strict=True)
    values = [value for value, (old, new) in zip(pairs, sizes, strict=True) if (old, new) != (1, 1)] or [1]
    return max(values) / min(values)


def _factors(node: Node) -> list[float]:
    ends = node.attrs["align_corners"]
    sizes = zip(node.inputs[0].shape[1:3], node.output.shape[1:3], strict=True)
    return [(new - ends) / (old - ends) if min(old, new) > 1 else new / old for old, new in sizes]


def _of_resize(measure: Callable[[Node], float | None]) -> Callable[[Node], float | None]:
    """One pixel is only repeated, whatever the factor."""
    return lambda node: None if node.inputs[0].shape[1:3] == (1, 1) else measure(node)


def _factor(node: Node) -> float:
    """That of an axis whose factor is no power of two, if there is one, since no NPU takes those."""
    return max(_factors(node), key=lambda factor: (factor < 1 or math.log2(factor) % 1 != 0, factor))


def _reduced(node: Node) -> list[int]:
    return [node.inputs[0].shape[axis] for axis in node.attrs["axes"]]


def _beside_reduced_channels(node: Node) -> int | None:
    x = node.inputs[0]
    return min((1, 1, *x.shape)[-3:]) if x.rank - 1 in node.attrs["axes"] else None


def _outer_transposed(node: Node) -> int | None:
    sizes = node.inputs[0].shape
    return max(map(math.prod, combinations(sizes, len(sizes) - 2))) if math.prod(sizes[:-3]) > 1 else None


def _steps(node: Node) -> list[int]:
    return [kept.step if len(kept) > 1 else 1 for kept in node.attrs["ranges"]]


NPU_MEASURES = {
    "kernel": Measure("kernel side", lambda node: max(_kernel(node))),
    "kernel_height": Measure("kernel height", lambda node: _kernel(node)[0]),
    "kernel_area": Measure("kernel area", lambda node: math.prod(_kernel(node))),
    "padded_kernel": Measure("kernel side with padding", lambda node: max(_kernel(node)) if _is_padded(node) else None),
    "stride": Measure("stride", _stride),
    "padded_stride": Measure("stride with padding or dilation", _padded_stride),
    "stride_ratio": Measure("ratio of the two strides", lambda node: _spread(node, node.attrs["stride"])),
    "dilation": Measure("dilation", lambda node: max(node.attrs["dilation"])),
    "multiplier": Measure("channel multiplier", lambda node: node.output.shape[3] // node.inputs[0].shape[3]),
    "weight_sum": Measure("sum of one channel's absolute weights", _weight_sum),
    "weight_sum_int8": Measure(
        "sum of one channel's absolute weights at 8 bits",
        lambda n: _weight_sum(n) if n.output.dtype == "int8" else None,
    ),
    "window_products": Measure(f"kernel area times input channels, rounded up to {_CHANNEL_GROUP}", _window_products),
    "factor": Measure("scale factor", _of_resize(_factor)),
    "half_pixel_factor": Measure(
        "scale factor without align_corners",
        _of_resize(lambda node: None if node.attrs["align_corners"] else _factor(node)),
    ),
    "half_pixel_ratio": Measure(
        "ratio of the two scale factors without align_corners",
        _of_resize(lambda node: None if node.attrs["align_corners"] else max(_factors(node)) / min(_factors(node))),
    ),
    "factor_ratio": Measure("ratio of the two scale factors", _of_resize(lambda node: _spread(node, _factors(node)))),
    "elements": Measure("number of input elements", lambda node: node.inputs[0].size),
    "channels": Measure("size of the last axis", lambda node: node.inputs[0].shape[-1]),
    "rows": Measure("product of the axes before the last", lambda node: math.prod(node.inputs[0].shape[:-1])),
    "pixels": Measure("height times width", lambda node: math.prod(node.inputs[0].shape[-3:-1])),
    "batch": Measure("batch size", lambda node: math.prod(node.inputs[0].shape[:-3])),
    "batch_axes": Measure("number of batch axes above size 1", lambda n: sum(s > 1 for s in n.output.shape[:-2])),
    "zero_point": Measure("largest absolute input zero point", lambda n: max(abs(x.q.zero_point) for x in n.inputs)),
    "reduced_axis": Measure("longest reduced axis", lambda node: max(_reduced(node))),
    "reduced_int16": Measure(
        "number of 16-bit values reduced", lambda n: math.prod(_reduced(n)) if n.output.dtype == "int16" else None
    ),
    "beside_reduced_channels": Measure(
        "least of height, width and channels, where channels are reduced", _beside_reduced_channels
    ),
    "later_axes": Measure(
        "number of axes after the reduced one", lambda node: node.inputs[0].rank - 1 - node.attrs["axes"][0]
    ),
    "axis": Measure("axis", lambda node: node.attrs["axis"]),
    "broadcast_inputs": Measure(
        "number of inputs that are broadcast", lambda node: sum(x.size != node.output.size for x in node.inputs)
    ),
    "outer_transposed": Measure("largest product of all axes but two, with a batch", _outer_transposed),
    "step": Measure("step", lambda node: max(_steps(node))),
    "outer_step": Measure(
        "step along the batch or the channels", lambda node: max(_steps(node)[:-3] + _steps(node)[-1:])
    ),
}
