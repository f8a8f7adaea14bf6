"""Unary functions as lookup tables, built from their float definitions."""

from collections.abc import Callable

import numpy as np

from .qparams import QParams


def lookup_table(
    function: Callable[[np.ndarray], np.ndarray], source: QParams, result: QParams, integers: np.ndarray
) -> np.ndarray:
    """The function's quantized result at each of the input `integers`. Poles saturate; undefined points give zero."""
    return result.quantize(np.nan_to_num(function(source.dequantize(integers)), nan=0.0, posinf=1e30, neginf=-1e30))
