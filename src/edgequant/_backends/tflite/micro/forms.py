"""Forms that keep within a kernel's limits. A target names the one for each limit, and it is given only such nodes."""

import math

import numpy as np

from edgequant._ir import Builder, Node, Tensor, kind_of
from edgequant._ir.builder import Rule
from edgequant._lower.groups import split_groups
from edgequant._numerics import QParams

from ..clamps import converted_and_bounded, unfused_clamp
from ..windows import NO_PADDING, cropped_after

_FRACTION = QParams.of(2.0**-14, 0, "int16")


def exact_row(builder: Builder, node: Node) -> Tensor:
    """The input is padded or cut to just the columns that the windows read."""
    (x, weight, bias), (left, _) = node.inputs, node.attrs["padding"][1]
    right = (node.output.shape[2] - 1) * node.attrs["stride"][1] + weight.shape[2] - left - x.shape[2]
    padded = builder.source(x, "pad")
    if (
        padded and padded.attrs["value"] == 0 and not np.any(np.delete(padded.attrs["widths"], 2, 0))
    ):  # One copy will do.
        x, (left, right) = padded.inputs[0], np.add((left, right), padded.attrs["widths"][2]).tolist()
    read = builder.pad(builder.slice(x, {2: range(x.shape[2] + min(right, 0))}), {2: (left, max(right, 0))})
    return builder.put(node.but(read, weight, bias, padding=NO_PADDING))


def even_pixels(builder: Builder, node: Node) -> Tensor:
    """One more column is computed, and dropped."""
    (rows, (left, right)), (batch, height, width, channels) = node.attrs["padding"], node.output.shape
    wider = node.output.like((batch, height, width + 1, channels))
    builder.put(node.but(output=wider, padding=(rows, (left, right + node.attrs["stride"][1]))))
    return builder.slice(wider, {2: range(width)}, node.output)


def flat_linear(builder: Builder, node: Node) -> Tensor:
    (x, weight, bias), y = node.inputs, node.output
    rows = math.prod(x.shape[:-1])
    flat = node.but(builder.reshape(x, (rows, x.shape[-1])), weight, bias, output=y.like((rows, y.shape[-1])))
    return builder.reshape(builder.put(flat), y.shape, y)


def linear_as_conv(builder: Builder, node: Node) -> Tensor:
    (x, weight, bias), y = node.inputs, node.output
    pixels = x.shape[:-1] if x.rank == 4 else (1, 1, math.prod(x.shape[:-1]))
    inputs = builder.reshape(x, (*pixels, x.shape[-1])), weight.holding(weight.values[:, None, None]), bias
    window = {"stride": (1, 1), "dilation": (1, 1), "padding": NO_PADDING, "groups": 1}
    result = builder.add("conv", inputs, y if x.rank == 4 else y.like((*pixels, y.shape[-1])), **window, **node.attrs)
    return y if result is y else builder.reshape(result, y.shape, y)


def flat_operands(builder: Builder, node: Node) -> Tensor:
    """Both inputs are broadcast along the axes before their last two, and those become one.

    An elementwise operator's are broadcast along the last two as well, where they have one value there.
    """
    y, inputs = node.output, []
    for x in node.inputs:
        is_single = x.shape[-2:] == (1, 1) and kind_of(node.kind).elementwise
        shape = y.shape if is_single else (*y.shape[:-2], *x.shape[-2:])
        whole = x if x.shape == shape else builder.add("broadcast", [x], x.like(shape))
        inputs.append(builder.reshape(whole, (math.prod(shape[:-2]), *shape[-2:])) if y.rank > 4 else whole)
    if y.rank <= 4:
        return builder.put(node.but(*inputs))
    flat = builder.put(node.but(*inputs, output=y.like((math.prod(y.shape[:-2]), *y.shape[-2:]))))
    return builder.reshape(flat, y.shape, y)


def axis_by_axis(builder: Builder, node: Node) -> Tensor:
    """Each axis in turn moves past those before it that belong after it, which takes four axes at most."""
    x, shape = node.inputs[0], node.inputs[0].shape
    order = list(range(x.rank))
    for place, axis in enumerate(node.attrs["permutation"]):
        if (found := order.index(axis)) != place:
            runs = order[:place], order[place:found], [axis], order[found + 1 :]
            merged = builder.reshape(x, [math.prod(shape[each] for each in run) for run in runs])
            x = builder.transpose(merged, (0, 2, 1, 3))
            order.insert(place, order.pop(found))
    return builder.reshape(x, node.output.shape, node.output)


def pad_by_axis(builder: Builder, node: Node) -> Tensor:
    x, old, new = node.inputs[0], node.inputs[0].shape, node.output.shape
    for axis, widths in enumerate(node.attrs["widths"]):
        if any(widths):
            merged = builder.reshape(x, (math.prod(new[:axis]), old[axis], math.prod(old[axis + 1 :])))
            x = builder.pad(merged, {1: widths}, node.attrs["value"])
    return builder.reshape(x, new, node.output)


def without_reduced_axis(builder: Builder, node: Node) -> Tensor:
    y, (axis,) = node.output, node.attrs["axes"]
    return builder.reshape(builder.put(node.but(output=y.like(y.shape[:axis] + y.shape[axis + 1 :]))), y.shape, y)


def highest_value(builder: Builder, node: Node) -> Tensor:
    y = node.output
    highest = builder.constant(np.full((1,) * y.rank, y.q.qmax), y.dtype, y.q)
    return builder.add("maximum", [builder.convert(node.inputs[0], y.q), highest], y)


def bilinear_as_products(builder: Builder, node: Node) -> Tensor:
    """Along each axis, the result is a constant matrix times the input."""
    x, y = node.inputs[0], node.output
    for axis in (1, 2):
        old, new = x.shape[axis], y.shape[axis]
        if node.attrs["align_corners"]:
            places = np.linspace(0, old - 1, new)
        else:
            places = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
        shares = np.maximum(1 - np.abs(places[:, None] - np.arange(old)), 0)
        outer, inner = x.shape[:axis], x.shape[axis + 1 :]
        columns = builder.reshape(x, (math.prod(outer), old, math.prod(inner)))
        matrix = builder.constant(_FRACTION.quantize(shares[None]), "int16", _FRACTION)
        product = builder.add("matmul", [matrix, columns], y.like((math.prod(outer), new, math.prod(inner))))
        x = builder.reshape(product, (*outer, new, *inner), y if axis == 2 else None)
    return y


FORMS: dict[str, Rule] = {
    form.__name__: form
    for form in (
        *(exact_row, even_pixels, split_groups, unfused_clamp, cropped_after, flat_linear, linear_as_conv),
        *(flat_operands, axis_by_axis, pad_by_axis, without_reduced_axis, highest_value, converted_and_bounded),
        bilinear_as_products,
    )
}
