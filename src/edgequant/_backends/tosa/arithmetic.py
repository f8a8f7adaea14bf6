"""Elementwise arithmetic, reductions, changes of type, and masks."""

import math

import numpy as np

from edgequant._ir import Node

from .program import Program, Value
from .scales import clamp, clip, magnitude, narrow, rescale, shift_right, widen

# The coarser operand of a sum is shifted left by this much. Ethos-U55 adds in one pass only with just these shifts.
_SUM_SHIFTS = {"int8": 19, "int16": 14}


def add_or_sub(p: Program, node: Node) -> Value:
    (a, b), name = node.inputs, node.kind.upper()
    if not a.qparams:
        return clamp(p, node, p.binary(name, p[a], p[b]))
    scale = max(a.q.scale, b.q.scale) / (1 << _SUM_SHIFTS[a.dtype])
    total = p.binary(name, widen(p, a, a.q.scale / scale), widen(p, b, b.q.scale / scale))
    return narrow(p, node, total, scale, (magnitude(a) * a.q.scale + magnitude(b) * b.q.scale) / scale)


def mul(p: Program, node: Node) -> Value:
    a, b = node.inputs
    if not a.qparams:
        return clamp(p, node, p.multiply(p[a], p[b]))
    return narrow(p, node, p.multiply(widen(p, a), widen(p, b)), a.q.scale * b.q.scale, magnitude(a) * magnitude(b))


def quotient(p: Program, node: Node) -> Value:
    return p.binary("INTDIV", p[node.inputs[0]], p[node.inputs[1]])


def maximum_or_minimum(p: Program, node: Node) -> Value:
    (a, b), name = node.inputs, node.kind.upper()
    if not a.qparams:
        return p.binary(name, p[a], p[b])
    return narrow(p, node, p.binary(name, widen(p, a), widen(p, b)), a.q.scale, magnitude(a))


def prelu(p: Program, node: Node) -> Value:
    x, slope = node.inputs
    value, slopes = (widen(p, x), widen(p, slope)) if x.qparams else (p[x], p[slope])
    above, below = p.binary("MAXIMUM", value, 0), p.multiply(p.binary("MINIMUM", value, 0), slopes)
    if not x.qparams:
        return p.binary("ADD", above, below)
    # One of the two is zero, so rounding them apart loses nothing.
    ratio = x.q.scale / node.output.q.scale
    above = rescale(p, above, ratio, "int32", bound=magnitude(x))
    below = rescale(p, below, ratio * slope.q.scale, "int32", bound=magnitude(x) * magnitude(slope))
    bound = magnitude(x) * ratio * max(1.0, magnitude(slope) * slope.q.scale) + 1
    return narrow(p, node, p.binary("ADD", above, below), node.output.q.scale, bound)


def convert_or_clamp(p: Program, node: Node) -> Value:
    (x,), result = node.inputs, node.output
    if x.qparams == result.qparams:
        return clamp(p, node, p[x])
    if not result.qparams:
        return p.multiply(p.cast(widen(p, x), "float32"), x.q.scale)
    q = result.q
    if not x.qparams:
        steps = clip(p, p.multiply(p.cast(p[x], "float32"), 1 / q.scale), q.qmin - q.zero_point, q.qmax - q.zero_point)
        return rescale(p, p.cast(steps, "int32"), 1.0, q.dtype, bound=magnitude(result), output_zero=q.zero_point)
    if "uint8" in (x.dtype, result.dtype):  # Legalization has left only the change of sign.
        return rescale(p, p[x], 1.0, q.dtype, bound=255, input_zero=x.q.zero_point, output_zero=q.zero_point)
    return narrow(p, node, p[x], x.q.scale, magnitude(x), x.q.zero_point)


def sum_or_mean(p: Program, node: Node) -> Value:
    (x,), axes = node.inputs, sorted(node.attrs["axes"], reverse=True)
    share = 1 / math.prod(x.shape[axis] for axis in axes) if node.kind == "mean" else 1.0
    if not x.qparams:
        total = p[x] if x.dtype == "float32" else p.cast(p[x], "int32")
        for axis in axes:
            total = p.reduce("REDUCE_SUM", total, axis)
        return total if share == 1 else p.multiply(total, share)
    total, scale, bound = widen(p, x), x.q.scale * share, magnitude(x)
    for axis in axes:
        if (excess := ((bound + 1) * x.shape[axis]).bit_length() - 31) > 0:
            total, scale, bound = shift_right(p, total, excess), scale * (1 << excess), (bound >> excess) + 1
        total, bound = p.reduce("REDUCE_SUM", total, axis), bound * x.shape[axis]
    return narrow(p, node, total, scale, bound)


def reduce_extreme(p: Program, node: Node) -> Value:
    (x,) = node.inputs
    value = p.cast(p[x], "int8") if x.dtype == "bool" else p[x]
    for axis in node.attrs["axes"]:
        value = p.reduce(node.kind.upper(), value, axis)
    return p.cast(value, x.dtype)


def argmax(p: Program, node: Node) -> Value:
    x, (axis,) = p[node.inputs[0]], node.attrs["axes"]
    if x.dtype not in ("int8", "int16", "float32"):
        raise p.refuse(f"ARGMAX has no form for {x.dtype}", "Take the argmax of a float tensor.")
    if x.dtype == "float32":  # Without the INT profile the int32 result could not be reshaped, so the input is.
        x, axis = p.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])), axis + 1
    indices = p.add("ARGMAX", [x], x.shape[:axis] + x.shape[axis + 1 :], "int32", axis=axis)
    return p.reshape(indices, node.output.shape)


def compare(p: Program, node: Node) -> Value:
    a, b = (p[x] if x.dtype == "float32" else _cast(p, p[x], "int32") for x in node.inputs)
    relation = node.attrs["relation"]
    if relation in ("lt", "le"):
        a, b = b, a
    name = {"eq": "EQUAL", "ne": "EQUAL", "gt": "GREATER", "lt": "GREATER"}.get(relation, "GREATER_EQUAL")
    result = p.binary(name, a, b, "bool")
    return p.add("LOGICAL_NOT", [result]) if relation == "ne" else result


def logical(p: Program, node: Node) -> Value:
    return p.add(node.kind.upper(), [p[x] for x in node.inputs], node.output.shape)


def select(p: Program, node: Node) -> Value:
    return p.select(*(p[x] for x in node.inputs))


def cast(p: Program, node: Node) -> Value:
    return _cast(p, p[node.inputs[0]], node.output.dtype)


def _cast(p: Program, x: Value, dtype: str) -> Value:
    """As NumPy's astype. TOSA's CAST rounds to nearest, and has neither uint8 nor a way between float and bool."""
    if x.dtype == dtype:
        return x
    if x.dtype == "uint8":
        return _cast(p, rescale(p, x, 1.0, "int16", bound=255), dtype)
    if dtype == "uint8":
        return p.add("CAST", [_cast(p, x, "int32")], dtype="uint8")
    if (x.dtype, dtype) == ("float32", "bool"):
        return p.add("LOGICAL_NOT", [p.binary("EQUAL", x, 0, "bool")])
    if (x.dtype, dtype) == ("bool", "float32"):
        unit = (1,) * x.rank
        return p.select(x, p.constant(np.ones(unit), dtype), p.constant(np.zeros(unit), dtype))
    if x.dtype == "float32":
        x = p.select(p.binary("GREATER", x, 0, "bool"), p.add("FLOOR", [x]), p.add("CEIL", [x]))
    return p.cast(x, dtype)
