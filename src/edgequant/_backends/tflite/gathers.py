"""Gathers for a runtime that gathers only int8 and floats, and tables built on gathers."""

import numpy as np

from edgequant._errors import Error
from edgequant._ir import Builder, Node, Tensor, matches
from edgequant._lower.slices import gather_by_slices
from edgequant._numerics import QParams, integer_range, lookup_table, qparams_for_range

_BYTE_APART = 257  # A signed byte of these steps and one of single steps together span int16, to within a step.
_SEGMENT = 64


@matches("gather")
def reflection(builder: Builder, node: Node) -> Tensor | None:
    """A gather that mirrors an axis's ends is padding, and one operator with that of the axis before."""
    (x, indices), axis = node.inputs, node.attrs["axis"]
    if indices.data is None or not x.qparams or (more := indices.size - x.shape[axis]) <= 0:
        return None
    before = int(indices.data[0])
    if before > more or not np.array_equal(
        np.pad(np.arange(x.shape[axis]), (before, more - before), "reflect"), indices.data
    ):
        return None
    if max(before, more - before) >= x.shape[axis]:
        return None
    widths = [(0, 0)] * x.rank
    if (earlier := builder.source(x, "mirror_pad")) and not any(earlier.attrs["widths"][axis]):
        x, widths = earlier.inputs[0], list(earlier.attrs["widths"])
    widths[axis] = before, more - before
    return builder.add("mirror_pad", [x], node.output, widths=tuple(widths))


def gather_without_kernel(builder: Builder, node: Node) -> Tensor:
    (x, indices), y = node.inputs, node.output
    if indices.data is not None:
        return gather_by_slices(builder, node)
    if x.dtype == "int32" and x.data is not None:  # Its bytes are gathered, and joined as numbers.
        return _by_digits(builder, node)
    if x.dtype != "int16":
        raise Error(f"This target cannot index {x.dtype} values by an input, as {node.origin} does.")
    parts = [builder.put(node.but(part, indices, output=y.like(qparams=part.q))) for part in as_bytes(builder, x)]
    return builder.add("add", [builder.convert(part, y.q) for part in parts], y)


def _by_digits(builder: Builder, node: Node) -> Tensor:
    (x, indices), y = node.inputs, node.output

    def number(value: int) -> Tensor:
        return builder.constant(np.full((1,) * y.rank, value), "int32")

    low = (x.values.astype(np.int64) + 128) % 256 - 128
    digits, high = builder.constant(low, "int8", QParams.of(1.0, 0, "int8")), (x.values - low) // 256
    gathered = builder.put(node.but(digits, indices, output=y.like(qparams=digits.q)))
    if not high.any():
        return builder.add("cast", [gathered], y)
    rest = builder.put(node.but(builder.constant(high, "int32"), indices, output=y.like()))
    return builder.add(
        "add", [builder.add("cast", [gathered], y.like()), builder.add("mul", [rest, number(256)], y.like())], y
    )


def as_bytes(builder: Builder, x: Tensor) -> list[Tensor]:
    """Two int8 tensors whose real values add up to those of an int16 one."""
    coarse, fine = QParams(x.q.scale * _BYTE_APART, 0, "int8", -127, 127), QParams.of(x.q.scale, 0, "int8")
    if x.data is not None:
        high = coarse.quantize(real := x.q.dequantize(x.data))
        low = fine.quantize(real - coarse.dequantize(high))
        return [x.holding(high, dtype="int8", qparams=coarse), x.holding(low, dtype="int8", qparams=fine)]
    upper = builder.convert(x, coarse)
    return [upper, builder.convert(builder.add("sub", [x, builder.convert(upper, x.q)], x.like()), fine)]


def whole_table(builder: Builder, node: Node) -> Tensor:
    x, y = node.inputs[0], node.output
    low, high = integer_range(x.dtype)
    table = lookup_table(node.attrs["function"], x.q, y.q, np.arange(low, high + 1))
    return builder.add("gather", [builder.constant(table, y.dtype, y.q), _places(builder, x, low)], y, axis=0)


def interpolated_table(builder: Builder, node: Node) -> Tensor:
    """A 16-bit function as its value and slope at the nearest of 1,025 points: 4 KiB, not a whole table's 128."""
    x, y, function = node.inputs[0], node.output, node.attrs["function"]
    points = np.arange(-(2**15), 2**15 + 1, _SEGMENT)
    before, values, after = (lookup_table(function, x.q, y.q, points + side * _SEGMENT // 2) for side in (-1, 0, 1))
    slopes = (y.q.dequantize(after) - y.q.dequantize(before)) / (_SEGMENT * x.q.scale)
    slope_q = qparams_for_range(slopes.min(), slopes.max(), "int16", -32767, 32767, symmetric=True)

    nearest = builder.convert(x, QParams.of(x.q.scale * _SEGMENT, 0, "int16"))
    places = _places(builder, nearest, points[0] // _SEGMENT)
    value, slope = (
        builder.add("gather", [builder.constant(table, "int16", q), places], y.like(qparams=q), axis=0)
        for table, q in ((values, y.q), (slope_q.quantize(slopes), slope_q))
    )
    offset = builder.add("sub", [x, nearest], x.like())
    return builder.add("add", [value, builder.add("mul", [offset, slope], y.like())], y)


def _places(builder: Builder, x: Tensor, first: int) -> Tensor:
    stored = builder.add("cast", [x], Tensor(x.name, x.shape, "int32"))
    return builder.add("sub", [stored, builder.constant(np.full((1,) * x.rank, first), "int32")], stored.like())
