"""Into int32 and out of it again: nearly all of TOSA's integer arithmetic lies between two RESCALEs."""

import math

import numpy as np
from numpy.typing import ArrayLike

from edgequant._ir import Node, Tensor
from edgequant._numerics import fixed_point, integer_range

from .program import Program, Value

_SHIFTS = (2, 62)


def rescale(
    p: Program,
    x: Value,
    ratio: ArrayLike,
    dtype: str,
    *,
    bound: ArrayLike,
    input_zero: int = 0,
    output_zero: int = 0,
) -> Value:
    """(x - input_zero) * ratio + output_zero, rounded and saturated. An array of ratios goes along the last axis.

    `bound` is the most that |x - input_zero| can be. An int32 result may saturate from 2**29 on.
    """
    bits = 16 if x.dtype == "int48" else 32
    multipliers, shifts = np.array([_multiplier(float(r), bits) for r in np.ravel(ratio)]).T
    # With a 32-bit multiplier, TOSA leaves the result undefined for an input beyond these.
    limits = np.minimum((1 << (shifts - 1)) - 1, (1 << 31) - 1)
    if bits == 32 and np.any(np.minimum(bound, _largest(x.dtype, input_zero)) > limits):
        if x.dtype != "int32":
            x, input_zero = rescale(p, x, 1.0, "int32", bound=bound, input_zero=input_zero), 0
        limits = limits if len(limits) > 1 else limits[0]
        x = p.binary("MINIMUM", p.binary("MAXIMUM", x, -limits), limits)
    operands = [
        p.constant(multipliers, f"int{bits}"),
        p.constant(shifts, "int8"),
        p.constant([input_zero], x.dtype),
        p.constant([output_zero], dtype),
    ]
    return p.add(
        "RESCALE",
        [x, *operands],
        dtype=dtype,
        scale32=bits == 32,
        rounding_mode="SINGLE_ROUND",
        per_channel=len(shifts) > 1,
        input_unsigned=x.dtype == "uint8",
        output_unsigned=dtype == "uint8",
    )


def _multiplier(ratio: float, bits: int) -> tuple[int, int]:
    """(multiplier, right shift). A ratio too large to hold saturates any result, and so does the one used for it."""
    multiplier, exponent = fixed_point(min(ratio, 2.0 ** (bits - 2 - _SHIFTS[0])), bits)
    shift = bits - 1 - exponent
    return multiplier >> max(shift - _SHIFTS[1], 0), min(shift, _SHIFTS[1])


def _largest(dtype: str, zero_point: int) -> int:
    """The magnitude of a type's range, counted as RESCALE's limits are: with room for one more below zero."""
    low, high = integer_range(dtype)
    return max(high - zero_point, zero_point - low - 1)


def magnitude(tensor: Tensor) -> int:
    """The most steps that a quantized tensor can be from zero."""
    return _largest(tensor.dtype, tensor.q.zero_point) + 1


def widen(p: Program, tensor: Tensor, ratio: float = 1.0) -> Value:
    """A quantized tensor's steps from zero, times `ratio`, as int32."""
    return rescale(p, p[tensor], ratio, "int32", bound=magnitude(tensor), input_zero=tensor.q.zero_point)


def narrow(p: Program, node: Node, x: Value, scale: ArrayLike, bound: ArrayLike, zero_point: int = 0) -> Value:
    """A node's quantized result, from integers that count steps of `scale`."""
    q = node.output.q
    ratio = np.asarray(scale, np.float64) / q.scale
    return clamp(p, node, rescale(p, x, ratio, q.dtype, bound=bound, input_zero=zero_point, output_zero=q.zero_point))


def clamp(p: Program, node: Node, x: Value) -> Value:
    """Apply a node's `clamp` attribute, and the limits of its result's range."""
    if node.output.qparams:
        bounds = node.integer_bounds
        # A ReLU that the range already implies is kept: without it Vela overestimates cycles (see docs/tosa.md).
        return clip(p, x, *bounds) if "clamp" in node.attrs or bounds != integer_range(x.dtype) else x
    return clip(p, x, *node.attrs.get("clamp", (-math.inf, math.inf)))


def clip(p: Program, x: Value, low: float, high: float) -> Value:
    if (low, high) == (-math.inf, math.inf):
        return x
    if x.dtype == "int32":  # CLAMP has no int32 form.
        bounds = np.clip([low, high], *integer_range("int32"))
        return p.binary("MINIMUM", p.binary("MAXIMUM", x, bounds[0]), bounds[1])
    low_bytes, high_bytes = (list(np.array(limit, x.dtype).tobytes()) for limit in (low, high))
    return p.add("CLAMP", [x], min_val=low_bytes, max_val=high_bytes)


def shift_right(p: Program, x: Value, bits: Value | int) -> Value:
    """Rounds to nearest, the one way that every Ethos-U has."""
    return p.binary("ARITHMETIC_RIGHT_SHIFT", x, bits, round=True)


def zero_point_of(p: Program, tensor: Tensor) -> Value:
    return p.constant([tensor.q.zero_point if tensor.qparams else 0], tensor.dtype)
