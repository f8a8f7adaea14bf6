"""Forms that run faster on some targets, which name them in `rewrites`. They come after layout."""

import numpy as np

from edgequant._ir import Builder, Node, Tensor, matches
from edgequant._ir.builder import Rule
from edgequant._numerics import QParams

from .groups import large_depthwise_as_groups, rows_of, split_few_groups, split_strided_groups

_NPU_DEPTH = 8  # The input channels that an NPU multiplies at once.
_TWO_PASSES, _WORTH_PAIRING = range(17, 33), 8192
_THIN, _BROAD = 4, 16


@matches("mean")
def mean_as_pool(builder: Builder, node: Node) -> Tensor | None:
    x = node.inputs[0]
    if not (x.rank == 4 and node.attrs["axes"] == (1, 2) and x.qparams == node.output.qparams):
        return None
    if x.shape[1] > 256 or x.shape[1] * x.shape[2] > 65536:  # The largest window that an NPU pools.
        return None
    return builder.add("avg_pool", [x], node.output, kernel=x.shape[1:3], stride=(1, 1), padding=((0, 0), (0, 0)))


@matches("mean")
def mean_in_one_row(builder: Builder, node: Node) -> Tensor | None:
    """An NPU averages over channels only in an image of one row or column."""
    x, y = node.inputs[0], node.output
    if node.attrs["axes"] != (x.rank - 1,) or x.rank < 3 or sum(size > 1 for size in x.shape[:-1]) < 2:
        return None
    row = builder.reshape(x, (1, 1, y.size, x.shape[-1]))
    return builder.reshape(builder.put(node.but(row, output=y.like((1, 1, y.size, 1)), axes=(3,))), y.shape, y)


@matches("abs")
def abs_as_sum(builder: Builder, node: Node) -> Tensor | None:
    """Each side of zero is cut off by the result's own range. XNNPACK runs these many times as fast as LiteRT's ABS."""
    x, y = node.inputs[0], node.output
    if x.dtype != "int8" or y.dtype != "int8" or y.q.zero_point != -128:
        return None
    signs = (builder.constant(np.full((1,) * x.rank, sign), "int8", QParams.of(1, 0, "int8")) for sign in (1, -1))
    return builder.add("add", [builder.add("mul", [x, sign], y.like()) for sign in signs], y)


@matches("transpose")
def interleave_in_two(builder: Builder, node: Node) -> Tensor | None:
    """XNNPACK transposes many thin matrices, as a channel shuffle has, far slower than it does two broad ones."""
    x, y = node.inputs[0], node.output
    if node.attrs["permutation"] != (0, 2, 1) or x.shape[1] > _THIN or min(x.shape[0], x.shape[2]) < _BROAD:
        return None
    planes = builder.reshape(builder.transpose(x, (2, 1, 0)), (x.size // x.shape[0], x.shape[0]))
    return builder.reshape(builder.transpose(planes, (1, 0)), y.shape, y)


@matches("resize")
def resize_batch_as_channels(builder: Builder, node: Node) -> Tensor | None:
    """Vela fails on a batch, and on a slice of one."""
    x, y = node.inputs[0], node.output
    if (batch := x.shape[0]) == 1:
        return None
    pixels = builder.transpose(builder.reshape(x, (batch, x.shape[1] * x.shape[2], x.shape[3])), (1, 0, 2))
    image = builder.reshape(pixels, (1, *x.shape[1:3], batch * x.shape[3]))
    resized = builder.put(node.but(image, output=y.like((1, *y.shape[1:3], image.shape[3]))))
    pixels = builder.reshape(resized, (y.shape[1] * y.shape[2], batch, y.shape[3]))
    return builder.reshape(builder.transpose(pixels, (1, 0, 2)), y.shape, y)


@matches("avg_pool")
def pool_as_conv(builder: Builder, node: Node) -> Tensor | None:
    """A depthwise convolution with equal weights, for delegates that lack an integer average pool."""
    x = node.inputs[0]
    if not (x.dtype == "int8" and not np.any(node.attrs["padding"])):
        return None
    kernel, channels = node.attrs["kernel"], x.shape[-1]
    share = QParams(1 / (kernel[0] * kernel[1]), 0, "int8", -127, 127)
    weight = builder.constant(np.ones((channels, *kernel, 1)), "int8", share)
    bias = builder.constant(np.zeros(channels), "int32", QParams.of(share.scale * x.q.scale, 0, "int32"))
    attrs = {name: value for name, value in node.attrs.items() if name != "kernel"}
    return builder.add("conv", [x, weight, bias], node.output, **attrs, dilation=(1, 1), groups=channels)


@matches("conv")
def fold_pixels(builder: Builder, node: Node) -> Tensor | None:
    """A convolution on very few channels leaves most of an NPU's multipliers idle.

    The pixels of one stride already lie side by side in memory, so they are read as the channels of one pixel.
    """
    if node.attrs["groups"] != 1 or node.attrs["dilation"][1] != 1:
        return None
    x, weight, bias = node.inputs
    (batch, height, width, channels), (down, stride) = x.shape, node.attrs["stride"]
    # With few outputs the layer waits for memory, not for multipliers.
    if stride == 1 or weight.shape[0] <= _NPU_DEPTH:
        return None
    if height == channels == 1:  # A signal, cut into frames.
        x = builder.pad(x, {2: (0, -width % stride)})
        width = x.shape[2]
    elif width % stride or channels * stride > _NPU_DEPTH:
        return None
    rows, (left, _) = node.attrs["padding"]
    before = -left % stride
    taps = np.pad(weight.values, ((0, 0), (0, 0), (before, -(before + weight.shape[2]) % stride), (0, 0)))
    taps = taps.reshape(*weight.shape[:2], -1, stride * channels)
    left = (left + before) // stride
    right = max(node.output.shape[2] + taps.shape[2] - 1 - left - width // stride, 0)
    folded = builder.reshape(x, (batch, height, width // stride, stride * channels))
    return builder.put(node.but(folded, weight.holding(taps), bias, stride=(down, 1), padding=(rows, (left, right))))


@matches("conv")
def pair_pixels(builder: Builder, node: Node) -> Tensor | None:
    """Vela walks a kernel on 17 to 32 channels in two passes, though a pointwise one has too few taps to fill them.

    Two pixels side by side have enough channels for its other walk, which takes half as long.
    """
    (x, weight, bias), y = node.inputs, node.output
    if weight.shape[1:] != (1, 1, x.shape[3]) or x.shape[:3] != y.shape[:3] or x.shape[2] % 2:
        return None
    if x.dtype != "int8" or x.shape[3] not in _TWO_PASSES or y.size < _WORTH_PAIRING:
        return None
    both = np.kron(np.eye(2, dtype="int8"), weight.values[:, 0, 0])[:, None, None]
    rows, pairs = np.tile(np.arange(y.shape[3]), 2), (*x.shape[:2], x.shape[2] // 2)
    inputs = builder.reshape(x, (*pairs, 2 * x.shape[3])), rows_of(weight, rows).holding(both), rows_of(bias, rows)
    return builder.reshape(builder.put(node.but(*inputs, output=y.like((*pairs, len(rows))))), y.shape, y)


def concat_at_most(most: int) -> Rule:
    @matches("concat")
    def split_concat(builder: Builder, node: Node) -> Tensor | None:
        axis, runs = node.attrs["axis"], [node.inputs[at : at + most] for at in range(0, len(node.inputs), most)]
        return builder.concat([builder.concat(run, axis) for run in runs], axis, node.output) if runs[1:] else None

    return split_concat


REWRITES: dict[str, Rule] = {
    **{
        rule.__name__: rule
        for rule in (
            mean_as_pool,
            mean_in_one_row,
            abs_as_sum,
            interleave_in_two,
            large_depthwise_as_groups,
            resize_batch_as_channels,
            pool_as_conv,
            fold_pixels,
            pair_pixels,
            split_few_groups,
            split_strided_groups,
        )
    },
    "concat_in_fives": concat_at_most(5),  # XNNPACK takes no more.
    "concat_in_tens": concat_at_most(10),  # TFLite Micro joins no more at once.
}
