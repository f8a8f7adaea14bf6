"""Rewrites that leave only nodes which TOSA has an operator for. Each keeps its node's result tensor."""

import math

import numpy as np

from edgequant._ir import Builder, Graph, Node, Tensor, matches, rewrite
from edgequant._lower.groups import split_groups
from edgequant._lower.rewrites import concat_at_most
from edgequant._lower.slices import gather_by_slices

# The longest list of tensors at level 8k.
_CONCAT_INPUTS = 64
# Ethos-U55 takes a longer stride only without padding.
_PADDED_STRIDE = 3
# So many int16 values add up within int32.
_SAFE_TERMS = 32768
_UNPADDED = ((0, 0), (0, 0))


def legalize(graph: Graph, *, gathers: bool = True) -> Graph:
    return rewrite(
        graph,
        *() if gathers else [stored_gather],
        linear_as_conv,
        merge_summed_axes,
        argmax_of_rows,
        resize_of_one_pixel,
        split_groups,
        fit_windows_exactly,
        crop_after_conv_transpose,
        matmul_in_three_axes,
        slice_without_steps,
        concat_at_most(_CONCAT_INPUTS),
        uint8_through_int8,
    )


@matches("gather")
def stored_gather(b: Builder, node: Node) -> Tensor | None:
    return None if node.inputs[1].data is None else gather_by_slices(b, node)


@matches("linear")
def linear_as_conv(b: Builder, node: Node) -> Tensor | None:
    x, weight, bias = node.inputs
    (outputs, inputs), rows = weight.shape, math.prod(x.shape[:-1])
    # The rows become the pixels of one image: an NPU runs a batch one image at a time.
    width = math.gcd(rows, 8)
    image = (1, rows // width, width)
    operands = [b.reshape(x, (*image, inputs)), b.reshape(weight, (outputs, 1, 1, inputs)), bias]
    attrs = node.attrs | {"stride": (1, 1), "dilation": (1, 1), "padding": _UNPADDED, "groups": 1}
    result = b.add("conv", operands, node.output.like((*image, outputs)), **attrs)
    return b.reshape(result, node.output.shape, node.output)


@matches("mean", "sum")
def merge_summed_axes(b: Builder, node: Node) -> Tensor | None:
    """REDUCE_SUM takes one axis, and an NPU transposes for each: neighbouring axes are better summed as one."""
    if len(node.attrs["axes"]) < 2:
        return None
    (x,), axes = node.inputs, node.attrs["axes"]
    before, summed, after = x.shape[: min(axes)], x.shape[min(axes) : max(axes) + 1], x.shape[max(axes) + 1 :]
    if len(summed) != len(axes) or math.prod(summed) > _SAFE_TERMS:
        return None
    merged = b.reshape(x, (*before, math.prod(summed), *after))
    result = b.put(node.but(merged, output=node.output.like((*before, 1, *after)), axes=(len(before),)))
    return b.reshape(result, node.output.shape, node.output)


@matches("argmax")
def argmax_of_rows(b: Builder, node: Node) -> Tensor | None:
    """Ethos-U55 finds an argmax only along the last axis, of at most four with no batch."""
    if not node.inputs[0].qparams:
        return None
    (x,), (axis,) = node.inputs, node.attrs["axes"]
    rows = (1, 1, x.size // x.shape[axis])
    if (x.shape[:-1], axis) == (rows, 3):
        return None
    last = b.transpose(x, (*range(axis), *range(axis + 1, x.rank), axis))
    indices = b.add("argmax", [b.reshape(last, (*rows, x.shape[axis]))], node.output.like((*rows, 1)), axes=(3,))
    return b.reshape(indices, node.output.shape, node.output)


@matches("resize")
def resize_of_one_pixel(b: Builder, node: Node) -> Tensor | None:
    if node.inputs[0].shape[1:3] != (1, 1):
        return None
    return b.add("broadcast", node.inputs, node.output)


@matches("conv", "avg_pool", "max_pool")
def fit_windows_exactly(b: Builder, node: Node) -> Tensor | None:
    """TOSA wants the last window to end where the padded input does: drop the padding and pixels that none reads."""
    x, *constants = node.inputs
    kernel = constants[0].shape[1:3] if constants else node.attrs["kernel"]
    dilation = node.attrs.get("dilation", (1, 1))
    strides, padding, kept = [], [], {}
    for i, axis in enumerate((1, 2)):
        before, windows = node.attrs["padding"][i][0], node.output.shape[axis]
        strides.append(node.attrs["stride"][i] if windows > 1 else 1)
        end = (windows - 1) * strides[i] + (kernel[i] - 1) * dilation[i] + 1 - before
        only_padding, far = end <= 0, node.kind == "conv" and strides[i] > _PADDED_STRIDE
        if only_padding or (far and np.any(node.attrs["padding"])):
            padded = b.pad(x, dict(zip((1, 2), node.attrs["padding"], strict=True)))
            return b.put(node.but(padded, *constants, padding=_UNPADDED))
        padding.append((before, max(end - x.shape[axis], 0)))
        kept[axis] = range(min(end, x.shape[axis]))
    cropped = b.slice(x, kept)
    if (
        cropped is x
        and np.array_equal(strides, node.attrs["stride"])
        and np.array_equal(padding, node.attrs["padding"])
    ):
        return None
    return b.put(node.but(cropped, *constants, stride=tuple(strides), padding=tuple(padding)))


@matches("conv_transpose")
def crop_after_conv_transpose(b: Builder, node: Node) -> Tensor | None:
    """TOSA's own cropping must be less than a kernel."""
    padding = np.array(node.attrs["padding"])
    excess = np.maximum(padding - np.array(node.inputs[1].shape[1:3])[:, None] + 1, 0)
    if not excess.any():
        return None
    (top, bottom), (left, right) = excess.tolist()
    batch, height, width, channels = node.output.shape
    larger = node.output.like((batch, top + height + bottom, left + width + right, channels))
    b.put(node.but(output=larger, padding=tuple(map(tuple, (padding - excess).tolist()))))
    return b.slice(larger, {1: range(top, top + height), 2: range(left, left + width)}, node.output)


@matches("matmul")
def matmul_in_three_axes(b: Builder, node: Node) -> Tensor | None:
    """MATMUL has one batch axis, which does not broadcast."""
    left, right = node.inputs
    if left.rank == 3 and left.shape[0] == right.shape[0]:
        return None
    *batch, rows, columns = node.output.shape
    depth, count = left.shape[-1], math.prod(batch)
    if right.size == depth * columns:
        count, rows = 1, count * rows
    else:
        left, right = (_broadcast(b, x, (*batch, *x.shape[-2:])) for x in (left, right))
    operands = b.reshape(left, (count, rows, depth)), b.reshape(right, (count, depth, columns))
    result = b.put(node.but(*operands, output=node.output.like((count, rows, columns))))
    return b.reshape(result, node.output.shape, node.output)


def _broadcast(b: Builder, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else b.add("broadcast", [x], x.like(shape))


@matches("slice")
def slice_without_steps(b: Builder, node: Node) -> Tensor | None:
    """Fold one axis into rows as long as the step, and keep one column."""
    (x,), ranges = node.inputs, dict(enumerate(node.attrs["ranges"]))
    axis = next((axis for axis, kept in ranges.items() if kept.step > 1 and len(kept) > 1), None)
    if axis is None:
        return None
    kept = ranges.pop(axis)
    span = len(kept) * kept.step
    x = b.pad(x, {axis: (0, max(span - x.shape[axis], 0))})
    start = min(kept.start, x.shape[axis] - span)
    x = b.slice(x, {axis: range(start, start + span)})
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    rows = b.reshape(x, (math.prod(before), len(kept), kept.step, math.prod(after)))
    column = b.slice(rows, {2: range(kept.start - start, kept.start - start + 1)})
    return b.slice(b.reshape(column, (*before, len(kept), *after)), ranges, node.output)


@matches("convert")
def uint8_through_int8(b: Builder, node: Node) -> Tensor | None:
    """Only a RESCALE knows of unsigned numbers, so that is all that is left to touch them."""
    (x,), result = node.inputs, node.output
    unsigned, other = (x, result) if x.dtype == "uint8" else (result, x)
    if unsigned.dtype != "uint8":
        return None
    signed = unsigned.q.signed
    return None if other.qparams == signed else b.add("convert", [b.convert(x, signed)], result)
