"""Elementwise functions: TFLite's kernel where it has a sound one, and otherwise a table that is gathered from."""

import numpy as np

from edgequant._errors import Error
from edgequant._ir import Builder, Node, Tensor, matches
from edgequant._numerics import QParams
from edgequant._targets import Target

from .gathers import interpolated_table, whole_table
from .zoom import with_zoom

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
    **{kind: (kind.upper(), ("float32",)) for kind in ("floor", "ceil", "round")},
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
    x = node.inputs[0]
    has_kernel = x.dtype in KERNELS.get(node.kind, ("", ()))[1] and target.has_kernel(node.kind, x.dtype)
    is_native, is_gathered = has_kernel and _is_sound(node), target.has_kernel("gather", x.dtype)
    if (is_native or not is_gathered) and (zoomed := with_zoom(builder, node)):
        return zoomed
    if is_native:
        return None
    if not x.qparams:
        return _in_float(builder, node)
    return (whole_table if is_gathered or "steps" in node.attrs else interpolated_table)(builder, node)


def _is_sound(node: Node) -> bool:
    """The integer kernels of these take no negative slope, and stop at a value that their function does not take."""
    x = node.inputs[0]
    if node.kind == "leaky_relu" and x.qparams:
        return 0 < node.attrs["settings"][0] <= 1
    return not (node.kind == "rsqrt" and x.dtype == "int8" and x.q.real_range[0] < 0)


@matches("prelu")
def wide_prelu(builder: Builder, node: Node) -> Tensor | None:
    """LiteRT's 16-bit kernel gives wrong results."""
    if node.output.dtype != "int16":
        return None
    (x, slope), y = node.inputs, node.output
    zero = builder.constant(np.zeros((1,) * x.rank), x.dtype, x.q)
    above, below = (builder.add(kind, [x, zero], x.like()) for kind in ("maximum", "minimum"))
    return builder.add("add", [above, builder.add("mul", [below, slope], y.like())], y)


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
