"""Real ratios as the integers that the kernels scale by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from edgequant._ir import Node, Tensor
from edgequant._numerics import integer_range

_STEEPEST = 2.0**20  # One step of an input then saturates any result.


@dataclass(frozen=True)
class Result:
    """The end of a node's arithmetic, in 64 bits: a sum of terms times `multipliers`, shifted and clamped.

    A float or plain integer result has no multipliers.
    """

    dtype: str
    multipliers: tuple[int, ...] = ()
    shift: int = 0
    zero_point: int = 0
    bounds: tuple[float, float] | None = None

    @classmethod
    def of(cls, node: Node, scales: Sequence[float] = (), largest: float = 1) -> "Result":
        """`scales` are those of the terms, and no term is beyond `largest`."""
        y = node.output
        if not y.qparams:
            return cls(y.dtype, bounds=node.attrs.get("clamp"))
        multipliers, shifts = fixed_points(np.array([scales]) / y.q.scale, largest)
        return cls(y.dtype, tuple(multipliers[0].tolist()), int(shifts[0]), y.q.zero_point, node.integer_bounds)


def fixed_points(ratios: np.ndarray, largest: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Multipliers for each row of ratios, with the row's shift: as fine as keeps the sum of products in 64 bits."""
    ratios = np.clip(ratios, -_STEEPEST, _STEEPEST)
    room = np.minimum(30, 61 - np.frexp(np.asarray(largest, float) * ratios.shape[1])[1])
    shifts = np.clip(room - np.frexp(np.abs(ratios).max(1, initial=0))[1], 1, 62)
    return np.rint(np.ldexp(ratios, shifts[:, None])).astype(np.int32), shifts


def narrow_scaling(node: Node, scale: float, largest: int, offset: int = 0) -> tuple[int, ...] | None:
    """The fields of the 8-bit kernels' `Scaling`, if they can give the node's result from a sum up to `largest`."""
    if not is_whole_int8(node):
        return None
    ratio = min(scale / node.output.q.scale, 256.0)
    shift = max(math.frexp(ratio)[1] + 1, 0)
    multiplier = min(round(math.ldexp(ratio, 31 - shift)), 2**30 - 1)
    return (offset, shift, multiplier, node.output.q.zero_point) if largest << shift < 2**30 else None


def ending_of(node: Node) -> str | None:
    """What a weighted kernel can do to its results that has the effect of the node's clamp, if anything has."""
    if not node.output.qparams:
        return None
    return {integer_range(node.output.dtype): "SATURATED", (0, 2**15 - 1): "RECTIFIED"}.get(node.integer_bounds)


def is_whole_int8(node: Node) -> bool:
    """Whether saturating to 8 bits is all the clamp that the node needs. The tuned kernels have no other."""
    return node.output.dtype == "int8" and ending_of(node) is not None


def zero_of(tensor: Tensor) -> int:
    return tensor.q.zero_point if tensor.qparams else 0


def scale_of(tensor: Tensor) -> float:
    return tensor.q.scale if tensor.qparams else 1.0


def span_of(tensor: Tensor) -> int:
    """More than any value's distance from the zero point."""
    return 256 ** np.dtype(tensor.dtype).itemsize
