"""The length of a vector of two values, with no square and no root, so that it needs no more bits than its result."""

import math
from typing import Any

import numpy as np

from edgequant._errors import Error
from edgequant._ir import Builder, Tensor
from edgequant._numerics import QParams, integer_range

# The circle becomes a polygon. Within one octant it has so many sides, of which the first is the larger value itself.
_SIDES = 4
_APART = math.pi / 4 / (_SIDES - 0.5)
_CENTRED = 2 / (1 + math.cos(_APART / 2))  # So that it is as much too long as too short: by 0.3%.


def hypot(builder: Builder, kind: str, inputs: list[Tensor], result: Tensor, attrs: dict[str, Any]) -> Tensor:
    """The greatest of its projections onto a few directions. No value on the way is larger than the result."""
    if not result.qparams:
        raise Error(f"{builder.origin} takes a magnitude, which has no float form here. Let it be quantized instead.")

    def size(x: Tensor) -> Tensor:
        x = builder.reshape(x, (1,) * (result.rank - x.rank) + x.shape)
        if x.data is not None:
            return builder.constant(result.q.quantize(np.abs(x.q.dequantize(x.data))), result.dtype, result.q)
        return builder.add("abs", [x], result.like(x.shape), function=np.abs, settings=())

    def times(x: Tensor, factor: float) -> Tensor:
        top = integer_range(x.dtype)[1]
        constant = builder.constant(np.full((1,) * x.rank, top), x.dtype, QParams.of(factor / top, 0, x.dtype))
        return builder.add("mul", [x, constant], result.like())

    sizes = list(map(size, inputs))
    longer, shorter = (builder.add(bound, sizes, result.like()) for bound in ("maximum", "minimum"))
    length = longer
    for side in range(1, _SIDES):
        terms = times(longer, _CENTRED * math.cos(side * _APART)), times(shorter, _CENTRED * math.sin(side * _APART))
        projection = builder.add("add", terms, result.like())
        length = builder.add("maximum", [length, projection], result if side == _SIDES - 1 else result.like())
    return length
