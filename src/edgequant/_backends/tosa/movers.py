"""Operators that move values without changing them."""

import math

from edgequant._ir import Node

from .program import Program, Value


def reshape(p: Program, node: Node) -> Value:
    return p.reshape(p[node.inputs[0]], node.output.shape)


def transpose(p: Program, node: Node) -> Value:
    x, order = p[node.inputs[0]], list(node.attrs["permutation"])
    moved = [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):
        return p.reshape(x, node.output.shape)
    return p.add("TRANSPOSE", [x], node.output.shape, perms=order)


def concat(p: Program, node: Node) -> Value:
    return p.add("CONCAT", [p[x] for x in node.inputs], node.output.shape, axis=node.attrs["axis"])


def slice_(p: Program, node: Node) -> Value:
    x, shape = p[node.inputs[0]], node.output.shape
    starts = [kept.start for kept in node.attrs["ranges"]]
    return (
        x if x.shape == shape else p.add("SLICE", [x, p.constant(starts, "shape"), p.constant(shape, "shape")], shape)
    )


def pad(p: Program, node: Node) -> Value:
    (x,), fill = node.inputs, [node.attrs["value"]]
    widths = p.constant([width for pair in node.attrs["widths"] for width in pair], "shape")
    return p.add(
        "PAD", [p[x], widths, p.constant(x.q.quantize(fill) if x.qparams else fill, x.dtype)], node.output.shape
    )


def reverse(p: Program, node: Node) -> Value:
    return p.add("REVERSE", [p[node.inputs[0]]], axis=node.attrs["axes"][0])


def broadcast(p: Program, node: Node) -> Value:
    return _tile(p, p[node.inputs[0]], node.output.shape)


def _tile(p: Program, x: Value, shape: tuple[int, ...]) -> Value:
    repeats = [wanted // size for wanted, size in zip(shape, x.shape, strict=True)]
    return x if x.shape == shape else p.add("TILE", [x, p.constant(repeats, "shape")], shape)


def gather(p: Program, node: Node) -> Value:
    (x, indices), axis = (p[tensor] for tensor in node.inputs), node.attrs["axis"]
    size = x.shape[axis]
    # Negative indices count from the end.
    if indices.data is not None:
        indices = p.constant(indices.data + size * (indices.data < 0), "int32")
    else:
        sign = p.binary("ARITHMETIC_RIGHT_SHIFT", indices, 31, round=False)
        indices = p.binary("SUB", indices, p.multiply(sign, size))
    return p.reshape(take(p, x, indices, axis), node.output.shape)


def take(p: Program, x: Value, indices: Value, axis: int) -> Value:
    """As numpy.take with the indices flattened."""
    if x.dtype == "bool":  # GATHER has no boolean form.
        return p.cast(take(p, p.cast(x, "int8"), indices, axis), "bool")
    before, after, count = x.shape[:axis], x.shape[axis + 1 :], math.prod(indices.shape)
    outer, inner = math.prod(before), math.prod(after)
    operands = [p.reshape(x, (outer, x.shape[axis], inner)), _tile(p, p.reshape(indices, (1, count)), (outer, count))]
    return p.reshape(p.add("GATHER", operands, (outer, count, inner)), (*before, count, *after))
