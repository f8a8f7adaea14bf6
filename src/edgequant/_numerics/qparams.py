"""How integers stand for real numbers: real = (integer - zero_point) * scale."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# Narrow enough for any real signal, and wide enough that a product of two scales is still a normal float32.
SMALLEST_SCALE = 2.0**-48


def integer_range(dtype: str) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)


@dataclass(frozen=True)
class QParams:
    """One scale for a whole tensor. It is rounded to float32, as every file stores it."""

    scale: float
    zero_point: int
    dtype: str
    qmin: int
    qmax: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", float(np.float32(self.scale)))

    @classmethod
    def of(cls, scale: float, zero_point: int, dtype: str) -> "QParams":
        """Parameters that use the whole of the type."""
        return cls(scale, zero_point, dtype, *integer_range(dtype))

    @property
    def real_range(self) -> tuple[float, float]:
        return (self.qmin - self.zero_point) * self.scale, (self.qmax - self.zero_point) * self.scale

    @property
    def signed(self) -> "QParams":
        """The same grid, in int8 if it is in uint8."""
        return self._moved(-128, "int8") if self.dtype == "uint8" else self

    @property
    def unsigned(self) -> "QParams":
        return self._moved(128, "uint8") if self.dtype == "int8" else self

    def _moved(self, steps: int, dtype: str) -> "QParams":
        return QParams(self.scale, self.zero_point + steps, dtype, self.qmin + steps, self.qmax + steps)

    def quantize(self, real: ArrayLike) -> np.ndarray:
        steps = np.rint(np.asarray(real, np.float64) / self.scale)
        return np.asarray(np.clip(steps + self.zero_point, self.qmin, self.qmax)).astype(self.dtype)

    def dequantize(self, integers: ArrayLike) -> np.ndarray:
        return (np.asarray(integers, np.float64) - self.zero_point) * self.scale


@dataclass(frozen=True, eq=False)
class ChannelQParams:
    """One scale for each slice along `axis`, all with zero point 0."""

    scales: np.ndarray
    axis: int
    dtype: str
    qmin: int
    qmax: int


def qparams_for_range(low: float, high: float, dtype: str, qmin: int, qmax: int, *, symmetric: bool) -> QParams:
    """The finest parameters that cover [low, high] and hold zero exactly."""
    low, high = min(low, 0.0), max(high, 0.0)
    if low == high:  # A tensor seen only as zeros: any scale holds it, and a tiny one would upset its neighbours.
        low, high = -(2.0**-8), 2.0**-8
    if symmetric:
        return QParams(max(max(-low, high) / qmax, SMALLEST_SCALE), 0, dtype, qmin, qmax)
    scale = max((high - low) / (qmax - qmin), SMALLEST_SCALE)
    return QParams(scale, min(qmin - round(low / scale), qmax), dtype, qmin, qmax)
