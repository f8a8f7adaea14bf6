"""Pools, reductions and softmax."""

import math

import numpy as np

from edgequant._ir import Node

from .kernel_set import KernelSet
from .layer import Layer, code
from .loops import Loops, strides_of
from .scaling import Result, fixed_points, is_whole_int8, narrow_scaling, scale_of, span_of, zero_of
from .windows import Window

_FEWEST_CHANNELS = 3  # The tuned kernels work across channels, and fewer would leave them idle.
_PROBABILITY_BITS = 12
_POOL_KERNELS = ("copy", "pool", "maximum")


def reduction(node: Node, kernels: KernelSet, rows_held: int | None) -> Layer:
    x, y = node.inputs[0], node.output
    strides, count = strides_of(x.shape), x.size // y.size
    kept = Loops.over(y.shape, {"y": strides_of(y.shape), "x": strides})
    reduced = Loops.over([a // b for a, b in zip(x.shape, y.shape, strict=True)], {"x": strides}, "j")
    outer, channels = kept.runs()
    if reduced.strides["x"] == (channels,) and (call := _tuned(node, count, channels)):
        return Layer(node, code("reductions", "by_runs", outer, call), {"x": x}, _POOL_KERNELS)
    body = code("reductions", "by_element", node, kept, reduced, count, zero_of(x), _result(node, count))
    return Layer(node, body, {"x": x}, ("float",) * (x.dtype == "float32"))


def pool(node: Node, kernels: KernelSet, rows_held: int | None) -> Layer:
    x, is_padded = node.inputs[0], np.any(node.attrs["padding"])
    window = Window(node, -128, rows_held)
    if not (is_padded and node.kind == "avg_pool") and (call := _tuned(node, window.taps, x.shape[3])):
        return window.layer(code("reductions", "by_windows", window.step, x.shape[3], call), {}, *_POOL_KERNELS)
    operands = {"x": x}
    body = code("reductions", "clipped_pool", node, zero_of(x), Result.of(node, [scale_of(x)], span_of(x)))
    return Layer(node, body, operands, ("float",) * (x.dtype == "float32"))


def _tuned(node: Node, count: int, channels: int) -> str | None:
    """A call that reduces `count` runs of `channels` from `from` to `to`."""
    x = node.inputs[0]
    if channels < _FEWEST_CHANNELS or not is_whole_int8(node) or node.kind == "reduce_min":
        return None
    if node.kind in ("max_pool", "reduce_max"):
        return code("reductions", "maximum", count, channels)
    scaling = narrow_scaling(node, _term_scale(node, count), 256 * count, -count * zero_of(x))
    return code("reductions", "sum", count, channels, scaling) if scaling else None


def _term_scale(node: Node, count: int) -> float:
    return scale_of(node.inputs[0]) / (1 if node.kind == "sum" else count)


def _result(node: Node, count: int) -> Result:
    return Result.of(node, [_term_scale(node, count)], float(count * span_of(node.inputs[0])))


def softmax(node: Node, kernels: KernelSet, rows_held: int | None) -> Layer:
    x, y = node.inputs[0], node.output
    if not y.qparams:
        return Layer(node, code("reductions", "float_softmax", x), {"x": x}, ("float",), leads={x: 0})
    rates, shifts = fixed_points(np.array([[x.q.scale * math.log2(math.e)]]), 1)
    bits = min(_PROBABILITY_BITS, 30 + math.frexp(y.q.scale)[1] - 1)
    result = Result(y.dtype, (round(2.0**bits / y.q.scale),), max(30 + bits, 1), zero_of(y), node.integer_bounds)
    body = code("reductions", "softmax", x, rates.item(), shifts.item(), result)
    return Layer(node, body, {"x": x}, ("softmax",), leads={x: 0})
