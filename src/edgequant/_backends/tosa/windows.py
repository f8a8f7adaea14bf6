"""Convolutions, matrix products, pools and resizing."""

import math
from typing import Any

import numpy as np

from edgequant._ir import Node

from .movers import take
from .program import Program, Value
from .scales import clamp, magnitude, narrow, rescale, widen, zero_point_of

_ACCUMULATORS = {"int8": "int32", "int16": "int48", "float32": "float32"}
_LARGEST_WINDOW_AT_8K = 8192


def conv(p: Program, node: Node) -> Value:
    (x, weight, bias), attrs = node.inputs, node.attrs
    kernel, accumulator = weight.values, _ACCUMULATORS[x.dtype]
    padding, stride, dilation = np.ravel(attrs["padding"]), list(attrs["stride"]), list(attrs.get("dilation", (1, 1)))
    _check_window(p, *np.multiply(kernel.shape[1:3], dilation), *stride, *padding)
    if node.kind == "conv_transpose":
        name, geometry = "TRANSPOSE_CONV2D", {"out_pad": (-padding).tolist(), "stride": stride}
    else:
        name, geometry = "CONV2D", {"pad": padding.tolist(), "stride": stride, "dilation": dilation}
    if attrs.get("groups", 1) > 1:
        name, kernel = "DEPTHWISE_CONV2D", kernel.transpose(1, 2, 0, 3).reshape(*kernel.shape[1:3], x.shape[3], -1)
    # TOSA's int4 has no -8, and no form for 16-bit activations.
    nibbles = "int4" in p.spec.extensions and x.dtype == "int8" and kernel.min() >= -7 and kernel.max() <= 7
    weight_type = "int4" if nibbles else weight.dtype
    if accumulator == "int48" and np.abs(bias.values).max() >= 1 << 47:
        raise p.refuse(
            "its bias needs more than 48 bits", "Check that the layer's weights and inputs are not all zero."
        )
    operands = [p[x], p.constant(kernel, weight_type), p.constant(bias.values, accumulator)]
    operands += [zero_point_of(p, x), p.constant([0], weight_type)]
    acc_type = "FP32" if accumulator == "float32" else accumulator.upper()
    sums = p.add(name, operands, node.output.shape, accumulator, **geometry, local_bound=False, acc_type=acc_type)
    if not x.qparams:
        return clamp(p, node, sums)
    gains = np.abs(weight.values, dtype=np.int16).sum(axis=(1, 2, 3), dtype=np.int64)
    bound = gains * magnitude(x) + np.abs(bias.values, dtype=np.int64)
    return narrow(p, node, sums, x.q.scale * weight.scales.astype(np.float64), bound)


def matmul(p: Program, node: Node) -> Value:
    a, b = node.inputs
    operands = [p[a], p[b], zero_point_of(p, a), zero_point_of(p, b)]
    sums = p.add("MATMUL", operands, node.output.shape, _ACCUMULATORS[a.dtype])
    if not a.qparams:
        return sums
    return narrow(p, node, sums, a.q.scale * b.q.scale, magnitude(a) * magnitude(b) * a.shape[-1])


def pool(p: Program, node: Node) -> Value:
    (x,), attrs = node.inputs, node.attrs
    window: dict[str, Any] = {"kernel": list(attrs["kernel"]), "stride": list(attrs["stride"])}
    window["pad"] = np.ravel(attrs["padding"]).tolist()
    _check_window(p, *window["kernel"], *window["stride"])
    if node.kind == "max_pool":
        return clamp(p, node, p.add("MAX_POOL2D", [p[x]], node.output.shape, **window))
    if x.qparams and math.prod(attrs["kernel"]) * magnitude(x) > 1 << 31:
        raise p.refuse(f"the sum of a window of {attrs['kernel']} can overflow", "Pool in two steps.")
    zero, acc_type = zero_point_of(p, x), "INT32" if x.qparams else "FP32"
    return clamp(p, node, p.add("AVG_POOL2D", [p[x], zero, zero], node.output.shape, **window, acc_type=acc_type))


def _check_window(p: Program, *sizes: int) -> None:
    if p.spec.level and max(sizes) > _LARGEST_WINDOW_AT_8K:
        cause = f"a kernel, stride or padding of {max(sizes)} is over the level's {_LARGEST_WINDOW_AT_8K}"
        raise p.refuse(cause, "Leave out +8k, or use a smaller window.")


def resize(p: Program, node: Node) -> Value:
    (x,), shape, nearest = node.inputs, node.output.shape, node.attrs["mode"] == "nearest"
    grids = [_grid(x.shape[axis], shape[axis], nearest, node.attrs["align_corners"]) for axis in (1, 2)]
    borders = [
        (shape[axis] - 1) * step + offset - (x.shape[axis] - 1) * units
        for axis, (units, step, offset) in zip((1, 2), grids, strict=True)
    ]
    if max(*x.shape[1:3], *shape[1:3]) >= 16384 or not all(map(_resize_can_hold, grids, borders)):
        return _resize_by_gathering(p, node, grids)
    (y_units, y_step, y_offset), (x_units, x_step, x_offset) = grids
    geometry = ([y_units, y_step, x_units, x_step], [y_offset, x_offset], borders)
    operands = [p[x], *(p.constant(numbers, "shape") for numbers in geometry)]
    if nearest:
        return p.add("RESIZE", operands, shape, mode="NEAREST")
    sums, units = p.add("RESIZE", operands, shape, _ACCUMULATORS[x.dtype], mode="BILINEAR"), y_units * x_units
    # The weights add up to one, so the zero point comes through as it is.
    return rescale(p, sums, 1 / units, x.dtype, bound=magnitude(x) * units) if x.qparams else sums


Grid = tuple[int, int, int]


def _grid(source: int, result: int, nearest: bool, align_corners: bool) -> Grid:
    """(units, step, offset): pixel i is read at (i * step + offset) / units, which for nearest is then rounded."""
    if align_corners and not nearest and source > 1:
        common = math.gcd(source - 1, result - 1)
        return ((result - 1) // common, (source - 1) // common, 0) if result > 1 else (1, 1, 0)
    common = math.gcd(source, result)
    source, result = source // common, result // common
    # For a whole factor, rounding half-pixel centres picks the same pixels as the floor, and Vela knows that form.
    return 2 * result, 2 * source, -result if nearest and source > 1 else source - result


def _resize_can_hold(grid: Grid, border: int) -> bool:
    units, step, offset = grid
    fits = -units <= offset < 16 * units and -16 * units <= border < units
    return fits and units <= 2048 and step < 16 * units and units <= 256 * step


def _resize_by_gathering(p: Program, node: Node, grids: list[Grid]) -> Value:
    (x,), nearest = node.inputs, node.attrs["mode"] == "nearest"
    in_int32, spare_bits, weight_bits = bool(x.qparams) and not nearest, 8, 30
    value = widen(p, x, 1 << spare_bits) if in_int32 else p[x]
    for axis, (units, step, offset) in zip((1, 2), grids, strict=True):
        last = x.shape[axis] - 1
        positions = np.clip((np.arange(node.output.shape[axis]) * step + offset) / units, 0, last)
        indices = np.floor(positions + 0.5 * nearest)
        first = take(p, value, p.constant(indices, "int32"), axis)
        if nearest:
            value = first
            continue
        rise = p.binary("SUB", take(p, value, p.constant(np.minimum(indices + 1, last), "int32"), axis), first)
        weights = (positions - indices).reshape(-1, *(1,) * (3 - axis))
        rise = p.multiply(rise, weights * (1 << weight_bits), weight_bits) if in_int32 else p.multiply(rise, weights)
        value = p.binary("ADD", first, rise)
    return narrow(p, node, value, x.q.scale / (1 << spare_bits), magnitude(x) << spare_bits) if in_int32 else value
