"""Real ratios as integer multipliers."""

import math


def fixed_point(ratio: float, bits: int = 32) -> tuple[int, int]:
    """(multiplier, exponent) with ratio = multiplier / 2**(bits - 1) * 2**exponent.

    The multiplier fills a signed integer of `bits`, and is rounded half away from zero. `ratio` is positive.
    """
    fraction, exponent = math.frexp(ratio)
    one = 1 << (bits - 1)
    multiplier = math.floor(fraction * one + 0.5)
    return (one // 2, exponent + 1) if multiplier == one else (multiplier, exponent)
