"""TFLite's windows are padded in two ways only, SAME and VALID. Every other padding is written in terms of those."""

import itertools
import math

import numpy as np

from edgequant._ir import Builder, Node, Tensor, matches

NO_PADDING = ((0, 0), (0, 0))


def _spans(node: Node) -> list[int]:
    kernel = node.attrs.get("kernel") or node.inputs[1].shape[1:3]
    return [(size - 1) * step + 1 for size, step in zip(kernel, node.attrs.get("dilation", (1, 1)), strict=True)]


def padding_scheme(node: Node) -> str | None:
    """The scheme that gives the node's windows, if one does."""
    inputs, outputs = node.inputs[0].shape[1:3], node.output.shape[1:3]
    if node.kind == "conv_transpose":
        inputs, outputs = outputs, inputs
    axes = list(zip(inputs, outputs, _spans(node), node.attrs["stride"], node.attrs["padding"], strict=True))
    if all(before == 0 and out == (size - span) // step + 1 for size, out, span, step, (before, _) in axes):
        return "VALID"
    same = (
        out == -(-size // step) and before == max((out - 1) * step + span - size, 0) // 2
        for size, out, span, step, (before, _) in axes
    )
    return "SAME" if all(same) else None


@matches("conv", "max_pool")
def explicit_padding(builder: Builder, node: Node) -> Tensor | None:
    if padding_scheme(node):
        return None
    x, writer = node.inputs[0], builder.source(node.inputs[0], "conv")
    is_rectified = writer is not None and writer.attrs.get("clamp", (-1,))[0] >= 0  # Delegates pad only with zeros.
    value = 0.0 if node.kind == "conv" or is_rectified else -np.inf
    padded = builder.pad(x, dict(enumerate(node.attrs["padding"], 1)), value)
    return builder.put(node.but(padded, *node.inputs[1:], padding=NO_PADDING))


@matches("conv_transpose")
def crop_after_transposing(builder: Builder, node: Node) -> Tensor | None:
    x, weight, bias = node.inputs
    sides = list(zip(weight.shape[1:3], node.attrs["stride"], node.attrs["padding"], strict=True))
    # Zero taps lengthen the result, and keep a kernel from being shorter than its stride, which delegates refuse.
    extra = [max(-after, step - size, 0) for size, step, (_, after) in sides]
    if any(extra):
        longer = weight.holding(np.pad(weight.values, ((0, 0), (0, extra[0]), (0, extra[1]), (0, 0))))
        padding = tuple((before, after + more) for (_, _, (before, after)), more in zip(sides, extra, strict=True))
        return builder.put(node.but(x, longer, bias, padding=padding))
    exact = all(before + after == size - step for size, step, (before, after) in sides)
    if node.attrs["padding"] == NO_PADDING or (exact and padding_scheme(node) == "SAME"):
        return None
    return cropped_after(builder, node)


def cropped_after(builder: Builder, node: Node) -> Tensor:
    """A transposed convolution's whole result, and then the part that its padding leaves."""
    batch, height, width, channels = node.output.shape
    (top, bottom), (left, right) = node.attrs["padding"]
    whole = node.output.like((batch, top + height + bottom, left + width + right, channels))
    builder.put(node.but(output=whole, padding=NO_PADDING))
    return builder.slice(whole, {1: range(top, top + height), 2: range(left, left + width)}, node.output)


@matches("avg_pool")
def average_by_regions(builder: Builder, node: Node) -> Tensor | None:
    """Windows that hang over the edge are smaller windows: pool each region with its own, and join the results."""
    if padding_scheme(node):
        return None
    x, stride, rows = node.inputs[0], node.attrs["stride"], []
    for down, height, kernel_height in _regions(node, 1):
        row = []
        for across, width, kernel_width in _regions(node, 2):
            pooled = node.output.like((x.shape[0], height, width, x.shape[3]))
            part = builder.slice(x, {1: down, 2: across})
            kernel = kernel_height, kernel_width
            row.append(builder.put(node.but(part, output=pooled, kernel=kernel, stride=stride, padding=NO_PADDING)))
        rows.append(builder.concat(row, 2))
    return builder.concat(rows, 1, node.output)


def _regions(node: Node, axis: int) -> list[tuple[range, int, int]]:
    """For each run of like windows along an axis: the input that it covers, how many they are, and their size."""
    size, step, (before, _) = (node.attrs[name][axis - 1] for name in ("kernel", "stride", "padding"))
    starts = [index * step - before for index in range(node.output.shape[axis])]
    length, regions = node.inputs[0].shape[axis], []
    for _, run in itertools.groupby(starts, lambda start: None if 0 <= start <= length - size else start):
        first, *rest = run
        covered = range(max(first, 0), min([first, *rest][-1] + size, length))
        regions.append((covered, 1 + len(rest), min(size, len(covered))))
    return regions


def extreme_by_pooling(builder: Builder, node: Node) -> Tensor:
    """A maximum along each axis in turn as a max pool; a minimum as the negated maximum of the negated values."""

    def signed(x: Tensor, output: Tensor | None = None) -> Tensor:
        if node.kind == "reduce_max":
            return builder.reshape(x, x.shape, output)
        zero = builder.constant(np.full((1,) * x.rank, x.q.zero_point), x.dtype, x.q)
        return builder.add("sub", [zero, x], output or x.like())

    x = signed(node.inputs[0])
    for axis in node.attrs["axes"]:
        outer, size, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        image = builder.reshape(x, (1, math.prod(outer), size, math.prod(inner)))
        pooled = x.like((1, image.shape[1], 1, image.shape[3]))
        builder.add("max_pool", [image], pooled, kernel=(1, size), stride=(1, 1), padding=NO_PADDING)
        x = builder.reshape(pooled, (*outer, 1, *inner))
    return signed(x, node.output)
