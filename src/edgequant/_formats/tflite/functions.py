"""Elementwise functions: TFLite's kernel where it has a sound one, and otherwise a table that is gathered from."""

from dataclasses import replace

import numpy as np

from edgequant._errors import Error
from edgequant._ir import Builder, Node, Tensor
from edgequant._numerics import QParams, integer_range, lookup_table
from edgequant._targets import Target

_ALL = ("int8", "int16", "float32")
# Kind -> (operator, the types that it takes).
KERNELS = {
    "sigmoid": ("LOGISTIC", _ALL),
    "tanh": ("TANH", _ALL),
    "leaky_relu": ("LEAKY_RELU", _ALL),
    "abs": ("ABS", _ALL),
    "rsqrt": ("RSQRT", _ALL),
    "gelu": ("GELU", _ALL),
    "exp": ("EXP", _ALL),
    "log": ("LOG", _ALL),
    "hardswish": ("HARD_SWISH", ("int8", "float32")),
    "sqrt": ("SQRT", ("float32",)),
    "sin": ("SIN", ("float32",)),
    "cos": ("COS", ("float32",)),
}
# The kernels of these write no other parameters, whatever the file says.
_FIXED = {
    "sigmoid": {"int8": (1 / 256, -128), "int16": (1 / 32768, 0)},
    "softmax": {"int8": (1 / 256, -128), "int16": (1 / 32768, 0)},
    "tanh": {"int8": (1 / 128, 0), "int16": (1 / 32768, 0)},
}


def fixed_results(builder: Builder, node: Node) -> Tensor | None:
    y = node.output
    fixed = _FIXED.get(node.kind, {}).get(y.dtype)
    if fixed is None or (y.q.scale, y.q.zero_point) == fixed:
        return None
    return builder.add("convert", [builder.put(node.but(output=y.like(qparams=QParams.of(*fixed, y.dtype))))], y)


def function_without_kernel(builder: Builder, node: Node, target: Target) -> Tensor | None:
    if "function" not in node.attrs:
        return None
    x, y = node.inputs[0], node.output
    if x.dtype in KERNELS.get(node.kind, ("", ()))[1] and target.has_kernel(node.kind, x.dtype) and _is_sound(node):
        return None
    if not x.qparams:
        return _in_float(builder, node)
    low, high = integer_range(x.dtype)
    table = builder.constant(lookup_table(node.attrs["function"], x.q, y.q, np.arange(low, high + 1)), y.dtype, y.q)
    stored = builder.add("cast", [x], Tensor(x.name, x.shape, "int32"))
    places = builder.add("sub", [stored, builder.constant(np.full((1,) * x.rank, low), "int32")], replace(stored))
    return builder.add("gather", [table, places], y, axis=0)


def _is_sound(node: Node) -> bool:
    x = node.inputs[0]
    if node.kind == "leaky_relu" and x.qparams:
        return 0 < node.attrs["settings"][0] <= 1
    return True


def _in_float(builder: Builder, node: Node) -> Tensor:
    x, y = node.inputs[0], node.output

    def constant(value: float) -> Tensor:
        return builder.constant(np.full((1,) * x.rank, value), "float32")

    if node.kind == "reciprocal":
        return builder.add("div", [constant(1), x], y)
    if node.kind == "silu":
        return builder.add("mul", [x, builder.add("sigmoid", [x], y.like(), function=None)], y)
    if node.kind == "hardsigmoid":
        shifted = builder.add("add", [x, constant(3)], y.like(), clamp=(0.0, 6.0))
        return builder.add("mul", [shifted, constant(1 / 6)], y)
    raise Error(f"This target has no float kernel for {node.kind} in {node.origin}. Let it be quantized instead.")
