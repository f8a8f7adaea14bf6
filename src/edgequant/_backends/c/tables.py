"""Functions of one varying input, as tables."""

from collections.abc import Callable

import numpy as np

from edgequant._ir import Node, Tensor
from edgequant._numerics import lookup_table

_SEGMENT_BITS = 9
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "clamp": np.asarray,
    "convert": np.asarray,
}


def byte_table(node: Node) -> tuple[Tensor, np.ndarray] | None:
    """The input and the result for each value of its byte, if the node goes from one 8-bit value to another."""
    y, varying = node.output, {x for x in node.inputs if x.data is None or x.size > 1}
    function = node.attrs.get("function") or _ARITHMETIC.get(node.kind)
    if not function or len(varying) != 1 or not all(t.qparams and t.nbytes == t.size for t in (y, *node.inputs)):
        return None
    x = varying.pop()

    def of_real(real: np.ndarray) -> np.ndarray:
        return function(*(real if each is x else each.q.dequantize(each.values.item()) for each in node.inputs))

    table = lookup_table(of_real, x.q, y.q, np.arange(256).astype(x.dtype))
    return x, table.clip(*node.integer_bounds)


def curve_tables(node: Node) -> tuple[np.ndarray, np.ndarray]:
    """The segments and points of kernels/curve.c, which is then within one step of the function everywhere."""
    x, y, length = node.inputs[0], node.output, 1 << _SEGMENT_BITS
    exact = lookup_table(node.attrs["function"], x.q, y.q, np.arange(-(2**15), 2**15 + 1)).astype(np.int32)
    segments = np.lib.stride_tricks.sliding_window_view(exact, length + 1)[::length]
    shifts, left = np.zeros(len(segments), int), np.arange(len(segments))
    for shift in range(_SEGMENT_BITS, 0, -1):
        ends, spacing = segments[left, :: 1 << shift, None], 1 << shift
        lines = ends[:, :-1] + (np.diff(ends, axis=1) * np.arange(spacing, dtype=np.int32) + spacing // 2 >> shift)
        is_close = np.abs(lines.reshape(-1, length) - segments[left, :-1]).max(1) <= 1
        shifts[left[is_close]], left = shift, left[~is_close]
    points = [segment[: -1 : 1 << shift] for segment, shift in zip(segments, shifts, strict=True)]
    firsts = np.cumsum([0, *map(len, points[:-1])])
    return (firsts * 16 + shifts).astype(np.uint32), np.concatenate([*points, exact[-1:]]).astype(np.int16)
