"""16-bit functions that bend sharply near zero, where a table with evenly spaced entries cannot follow them."""

import numpy as np

from edgequant._ir import Builder, Node, Tensor
from edgequant._numerics import QParams, lookup_table

_SHARP = ("log", "log2", "log10", "log1p", "sqrt", "pow")  # Those that rise from zero on.
_ZOOM, _TOP, _SEGMENT = 16, 2**15 - 1, 128
_CLOSE_ENOUGH = 8  # Steps of the result.


def with_zoom(builder: Builder, node: Node) -> Tensor | None:
    """f(x) = f(min(x, edge)) + f(max(x, edge)) - f(edge). The first term's input saturates at a finer scale.

    That term is zoomed in on again, until its table is close enough.
    """
    x, y, zoom = node.inputs[0], node.output, node.attrs.get("zoom", 1)
    if node.kind not in _SHARP or x.dtype != "int16" or not zoom:
        return None
    if "zoom" not in node.attrs and _falls_to_its_floor(node):
        return _with_floor(builder, node)
    if not _bends(node, zoom):
        return None
    edge = builder.constant(np.full((1,) * x.rank, (_TOP + 1) // _ZOOM), "int16", x.q)
    at_edge = builder.constant(lookup_table(node.attrs["function"], x.q, y.q, edge.values), "int16", y.q)
    near = builder.convert(x, QParams.of(x.q.scale / _ZOOM, 0, "int16"))
    below = builder.put(node.but(near, output=y.like(), zoom=zoom * _ZOOM))
    above = builder.put(node.but(builder.add("maximum", [x, edge], x.like()), output=y.like(), zoom=0))
    rise = builder.add("sub", [above, at_edge], y.like(qparams=QParams.of(2 * y.q.scale, 0, "int16")))
    return builder.add("add", [below, rise], y)


def _falls_to_its_floor(node: Node) -> bool:
    """Whether the result's range reaches far below what one step gives, as with an epsilon inside a logarithm."""
    with np.errstate(all="ignore"):
        at_zero, at_one = lookup_table(node.attrs["function"], node.inputs[0].q, node.output.q, np.arange(2)).tolist()
    return at_zero <= -_TOP and at_one - at_zero > _TOP // 8


def _with_floor(builder: Builder, node: Node) -> Tensor:
    """A kernel's table has no entry for the pole. So the result is capped: at its floor for zero, or at its top."""
    x, y = node.inputs[0], node.output

    def constant(value: int, scale: float) -> Tensor:
        return builder.constant(np.full((1,) * x.rank, value), "int16", QParams.of(scale, 0, "int16"))

    is_above, twice = builder.add("minimum", [x, constant(1, x.q.scale)], x.like()), 2 * y.q.scale
    rise = builder.add(
        "mul", [is_above, constant(_TOP, twice / x.q.scale)], y.like(qparams=QParams.of(twice, 0, "int16"))
    )
    cap = builder.add("sub", [rise, constant(_TOP, y.q.scale)], y.like())
    return builder.add("minimum", [builder.put(node.but(output=y.like(), zoom=1)), cap], y)


def _bends(node: Node, zoom: int) -> bool:
    """Whether straight lines between a table's entries miss any input that can occur below the edge."""
    x, y, function = node.inputs[0], node.output, node.attrs["function"]
    inputs, entries = np.arange(0, _TOP // _ZOOM, zoom), np.arange(0, _TOP, _SEGMENT)
    with np.errstate(all="ignore"):
        exact, table = (lookup_table(function, x.q, y.q, at).astype(float) for at in (inputs, entries))
    return bool(exact[0] <= exact[-1] and np.abs(np.interp(inputs, entries, table) - exact).max() > _CLOSE_ENOUGH)
