"""Masks and plain integers for a runtime whose kernels take fewer types than LiteRT's."""

import numpy as np

from edgequant._ir import Builder, Node, Tensor
from edgequant._lower.integers import cast, through
from edgequant._numerics import QParams

# The numbers of a plain uint8 tensor, which the writer gives a scale of 1 for the purpose.
_SHIFTED, _WHOLE = QParams.of(1.0, -128, "int8"), QParams.of(1.0, 0, "int16")


def without_unsigned_kernels(builder: Builder, node: Node) -> Tensor | None:
    """Only QUANTIZE reads or writes uint8."""
    x, y = node.inputs[0], node.output
    if node.kind in ("convert", "reshape") or not any(t.dtype == "uint8" and not t.qparams for t in (x, y)):
        return None
    if node.kind != "cast":
        return through(builder, node, "uint8", "int16")
    if x.dtype == "uint8":
        shifted = builder.add("convert", [x], x.like(qparams=_SHIFTED))
        return builder.add("cast", [builder.convert(shifted, _WHOLE)], y)
    wide = cast(builder, x, "int32")
    lowered = builder.add("sub", [wide, _number(builder, wide, 128, "int32")], wide.like())
    return builder.add("convert", [builder.add("cast", [lowered], y.like(qparams=_SHIFTED))], y)


def without_plain_select(builder: Builder, node: Node) -> Tensor | None:
    y = node.output
    if node.kind == "pad" and y.dtype == "bool":
        return through(builder, node, "bool", "int16")
    if node.kind == "transpose" and y.dtype == "int32":
        return _by_halves(builder, node)
    if node.kind == "cast" and y.dtype == "bool":
        wide = cast(builder, node.inputs[0], "int32")
        return builder.add("compare", [wide, _number(builder, wide, 0, "int32")], y, relation="ne")
    if node.kind != "select" or y.dtype not in ("int32", "bool"):
        return None
    if y.dtype == "bool":
        a, b = (cast(builder, x, "int32") for x in node.inputs[1:])
        return builder.add("cast", [builder.add("select", [node.inputs[0], a, b], Tensor(y.name, y.shape, "int32"))], y)
    mask, a, b = node.inputs
    ones = cast(builder, mask, "int32")
    gap = builder.add("sub", [a, b], y.like(np.broadcast_shapes(a.shape, b.shape)))
    return builder.add("add", [builder.add("mul", [gap, ones], y.like()), b], y)


def _by_halves(builder: Builder, node: Node) -> Tensor:
    """The low and the high 16 bits are moved apart."""
    x, y = node.inputs[0], node.output
    base, low = _number(builder, x, 2**16, "int32"), cast(builder, x, "int16")
    rest = builder.add("sub", [x, cast(builder, low, "int32")], x.like())
    halves = low, cast(builder, builder.add("quotient", [rest, base], x.like()), "int16")
    moved = (builder.put(node.but(half, output=Tensor(y.name, y.shape, "int16"))) for half in halves)
    low, high = (cast(builder, half, "int32") for half in moved)
    return builder.add("add", [low, builder.add("mul", [high, base], y.like())], y)


def _number(builder: Builder, like: Tensor, value: int, dtype: str) -> Tensor:
    return builder.constant(np.full((1,) * like.rank, value), dtype)
