"""A softmax that is right at any length and on flat input, which TFLite's kernels are not.

At 8 bits they abort once the exponentials sum to 512. At 16 bits they give every score, however low, at least e^-10 of
the best one's weight, and a long row adds that up.
"""

import math

import numpy as np

from edgequant._ir import Builder, Node, Tensor, matches
from edgequant._numerics import QParams

from .wide_products import row_sums

_MOST_KEYS = {"int8": 511, "int16": 128}  # For 16 bits, up to 0.8% of a row's weight may go astray.
_LEAST_SCALE = 2.0**-25  # Below it, the 8-bit kernel does not load.
_DEPTH = 12.0  # Scores further below the best round to no weight.
_ROOM = 1.1  # A table that saturated at 1 would bend there, and fall short of it.
_BASE, _TOP = 12, 2**15 - 1


@matches("softmax")
def sound_softmax(builder: Builder, node: Node) -> Tensor | None:
    x, y = node.inputs[0], node.output
    if x.dtype == "int8" and x.q.scale < _LEAST_SCALE:
        return builder.put(node.but(builder.convert(x, QParams.of(_LEAST_SCALE, 0, "int8"))))
    if not x.qparams or x.shape[-1] <= _MOST_KEYS[x.dtype]:
        return None
    if x.dtype == "int8":
        x = builder.convert(x, _up_to(max(map(abs, x.q.real_range))))
    best = builder.add("reduce_max", [x], x.like((*x.shape[:-1], 1)), axes=(x.rank - 1,))
    below = builder.add("sub", [x, best], x.like(qparams=_up_to(_DEPTH)))
    weights = builder.add("exp", [below], x.like(qparams=_up_to(_ROOM)), function=np.exp)
    factors = [weights, _inverse_sums(builder, weights)]
    if y.dtype == "int16":
        return builder.add("mul", factors, y, normalizes=True)
    return builder.add("convert", [builder.add("mul", factors, weights.like())], y)


def _inverse_sums(builder: Builder, x: Tensor) -> Tensor:
    """A sum from 1 to thousands is too wide for one table, so each power of a base has a factor of its own."""
    edges = [float(_BASE**power) for power in range(math.ceil(math.log(x.shape[-1], _BASE)))]
    one = inverse = builder.constant(np.full((1,) * x.rank, _TOP), "int16", _up_to(1))
    for edge in edges:
        sums = row_sums(builder, x, 1 / edge, x.like((*x.shape[:-1], 1), _up_to(_BASE)))
        least = builder.constant(one.values / _BASE + 0.5, "int16", sums.q)
        bounded = builder.add("maximum", [sums, least], sums.like())
        root = builder.add("rsqrt", [bounded], sums.like(qparams=_up_to(_ROOM)), function=lambda values: values**-0.5)
        factor = builder.add("mul", [root, root], root.like(qparams=one.q))
        inverse = factor if inverse is one else builder.add("mul", [inverse, factor], factor.like())
    return inverse


def _up_to(most: float) -> QParams:
    return QParams.of(most / _TOP, 0, "int16")
