"""Arithmetic, masks, conversions and functions: every kind whose result at a place comes from the same place."""

from typing import Any

from edgequant._errors import Error
from edgequant._ir import Node

from .kernel_set import KernelSet
from .layer import Layer, code
from .loops import Loops, broadcast_strides
from .scaling import Result, is_whole_int8, narrow_scaling, scale_of, span_of, zero_of
from .tables import byte_table, curve_tables

_SHORTEST_RUN = 8  # A call for fewer elements costs more than it saves.
_MOST_GAIN = 32  # Beyond this, a sum with 16 bits of fraction would overflow.
_FLOAT_FUNCTIONS = ("abs", "exp", "hardsigmoid", "hardswish", "leaky_relu", "reciprocal", "sigmoid", "silu", "tanh")


def elementwise(node: Node, kernels: KernelSet, rows_held: int | None) -> Layer:
    y = node.output
    if found := byte_table(node):
        x, table = found
        body = code("elementwise", "by_table", y.size)
        return Layer(node, body, {"x": x, "table": table}, ("elementwise",), leads={x: 0})
    operands: dict[str, Any] = dict(zip("abc", node.inputs, strict=False))
    loops = Loops.over(y.shape, {name: broadcast_strides(x) for name, x in {"y": y, **operands}.items()})
    leads = {x: 0 for x in node.inputs if (x.shape, x.dtype) == (y.shape, y.dtype)}
    outer, run = loops.runs()
    if run >= _SHORTEST_RUN and (calls := _tuned(node, outer, run)):
        return Layer(node, calls, operands, ("elementwise",), leads=leads)
    used = ("float",) if any(x.dtype == "float32" for x in (y, *node.inputs)) else ()
    if "function" in node.attrs and y.qparams:
        operands["segments"], operands["points"] = curve_tables(node)
        used = ("curve",)
    elif "function" in node.attrs and node.kind not in _FLOAT_FUNCTIONS:
        raise Error(f"This target has no float kernel for {node.kind} in {node.origin}. Let it be quantized instead.")
    results = _result(node), Result.of(node, [scale_of(node.inputs[0])], span_of(node.inputs[0]))
    body = code("elementwise", "by_element", node, loops, [*map(zero_of, node.inputs)], *results)
    return Layer(node, body, operands, used, leads=leads)


def _tuned(node: Node, loops: Loops, run: int) -> str | None:
    if node.kind not in ("add", "sub", "mul") or not is_whole_int8(node):
        return None
    (a, b), y = node.inputs, node.output
    if node.kind == "mul":
        scaling = narrow_scaling(node, a.q.scale * b.q.scale, 255 * 255)
        return code("elementwise", "multiply", loops, run, (-zero_of(a), -zero_of(b)), scaling) if scaling else None
    gains = [round(scale / y.q.scale * 2**16) for scale in _term_scales(node)]
    if max(map(abs, gains)) > _MOST_GAIN << 16:
        return None
    offset = (zero_of(y) << 16) + 2**15 - gains[0] * zero_of(a) - gains[1] * zero_of(b)
    return code("elementwise", "add", loops, run, (*gains, offset))


def _term_scales(node: Node) -> list[float]:
    first, last = scale_of(node.inputs[0]), scale_of(node.inputs[-1])
    terms = {"add": [first, last], "sub": [first, -last], "mul": [first * last], "prelu": [first * last]}
    return terms.get(node.kind, [first])


def _result(node: Node) -> Result:
    largest = span_of(node.inputs[0]) ** (2 if node.kind in ("mul", "prelu") else 1)
    return Result.of(node, _term_scales(node), float(largest))
