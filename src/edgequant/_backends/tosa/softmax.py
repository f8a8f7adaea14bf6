"""Softmax. Quantized, it is int32 arithmetic alone, which the plain INT profile and every Ethos-U have."""

import math

import numpy as np

from edgequant._ir import Node

from .program import Program, Value
from .scales import magnitude, narrow, rescale, shift_right, widen

# Fraction bits: of the exponentials and the result, and of the exponents.
_BITS, _EXPONENT_BITS = 30, 22
_ONE = 1 << _BITS
# What it takes to stay well within a step of the result's type.
_DEGREES = {"int8": 3, "int16": 5}
_NEWTON_STEPS = {"int8": 2, "int16": 3}


def softmax(p: Program, node: Node) -> Value:
    (x,), axis = node.inputs, node.attrs["axis"]
    peak = p.reduce("REDUCE_MAX", p[x], axis)
    if not x.qparams:
        powers = p.add("EXP", [p.binary("SUB", p[x], peak)])
        return p.multiply(powers, p.add("RECIPROCAL", [p.reduce("REDUCE_SUM", powers, axis)]))
    peak = rescale(p, peak, 1.0, "int32", bound=magnitude(x), input_zero=x.q.zero_point)
    below_peak = p.binary("SUB", peak, widen(p, x))
    ratio = x.q.scale * math.log2(math.e) * (1 << _EXPONENT_BITS)
    powers = _half_to_the(p, rescale(p, below_peak, ratio, "int32", bound=2 * magnitude(x)), _DEGREES[x.dtype])
    mantissa, exponent = _normalized_sum(p, powers, axis, steps=2 * magnitude(node.output))
    inverse = shift_right(p, _reciprocal(p, mantissa, _NEWTON_STEPS[x.dtype]), exponent)
    shares = p.multiply(powers, inverse, _BITS)
    return narrow(p, node, shares, 1 / _ONE, _ONE + 8)


def _half_to_the(p: Program, exponent: Value, degree: int) -> Value:
    """2**-exponent: a polynomial in the exponent's fraction, shifted by its whole part. Zero gives exactly one."""
    exponent = p.binary("MINIMUM", exponent, 31 << _EXPONENT_BITS)
    whole = shift_right(p, exponent, _EXPONENT_BITS)
    fraction = p.binary("SUB", exponent, p.multiply(whole, 1 << _EXPONENT_BITS))
    points = np.polynomial.chebyshev.chebpts1(64) / 2
    fitted = np.polyfit(points, (0.5**points - 1) / points, degree - 1, w=np.abs(points))
    coefficients = np.rint(np.append(fitted, 1) * _ONE)
    power = p.operand(coefficients[0], fraction)
    for coefficient in coefficients[1:]:
        power = p.binary("ADD", p.multiply(fraction, power, _EXPONENT_BITS), coefficient)
    return shift_right(p, power, whole)


def _normalized_sum(p: Program, powers: Value, axis: int, steps: int) -> tuple[Value, Value]:
    """(m, e) with the sum m * 2**e and m in [1, 2), right to an eighth of one part in `steps`."""
    headroom = (powers.shape[axis] - 1).bit_length()
    coarse = shift_right(p, powers, headroom)
    total, remainder = p.reduce("REDUCE_SUM", coarse, axis), None
    if (powers.shape[axis] << headroom) * steps * 4 > _ONE:
        # In a long row, many terms that each round to nothing can add up.
        lost = p.binary("SUB", powers, p.multiply(coarse, 1 << headroom))
        spare = max(2 * headroom - 31, 0)
        lost = p.reduce("REDUCE_SUM", shift_right(p, lost, spare) if spare else lost, axis)
        carry = shift_right(p, lost, headroom - spare)
        total = p.binary("ADD", total, carry)
        remainder = p.multiply(p.binary("SUB", lost, p.multiply(carry, 1 << (headroom - spare))), 1 << spare)
    shift = p.binary("SUB", p.add("CLZ", [total]), 1)
    mantissa, exponent = (
        p.binary("LOGICAL_LEFT_SHIFT", total, shift),
        p.binary("SUB", p.operand(headroom, shift), shift),
    )
    return p.binary("ADD", mantissa, shift_right(p, remainder, exponent)) if remainder else mantissa, exponent


def _reciprocal(p: Program, x: Value, steps: int) -> Value:
    """Of a number in [1, 2), by Newton's method from the best straight line."""
    guess = p.binary("ADD", p.multiply(x, round(-8 / 17 * _ONE), _BITS), round(24 / 17 * _ONE))
    for _ in range(steps):
        error = p.binary("SUB", p.operand(_ONE, guess), p.multiply(x, guess, _BITS))
        guess = p.binary("ADD", guess, p.multiply(guess, error, _BITS))
    return guess
