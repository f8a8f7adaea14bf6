"""TFLite fuses four activations. Any other clamp is a maximum and a minimum."""

import math

import numpy as np

from edgequant._ir import Builder, Node, Tensor, matches
from edgequant._numerics import integer_range

_ACTIVATIONS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}


def activation(node: Node) -> str | None:
    """The fused activation that has the effect of the node's clamp, if one has."""
    clamp = node.attrs.get("clamp", _ACTIVATIONS["NONE"])
    # The model's own activation is named even where saturation already does its work: Vela's estimates depend on it.
    for name, bounds in sorted(_ACTIVATIONS.items(), key=lambda entry: entry[1] != clamp):
        if _saturation(node, bounds) == node.integer_bounds if node.output.qparams else bounds == clamp:
            return name
    return None


def _saturation(node: Node, bounds: tuple[float, float]) -> tuple[int, ...]:
    q = node.output.q
    return tuple(np.clip(np.rint(np.array(bounds) / q.scale) + q.zero_point, *integer_range(q.dtype)).astype(int))


@matches("clamp")
def lone_clamp(builder: Builder, node: Node) -> Tensor | None:
    if activation(node) in ("RELU", "RELU6"):
        return None
    x, y = node.inputs[0], node.output
    if y.qparams and node.integer_bounds == integer_range(y.dtype):
        return builder.add("convert", [x], y)
    return converted_and_bounded(builder, node)


def converted_and_bounded(builder: Builder, node: Node) -> Tensor:
    x, y = node.inputs[0], node.output
    return bounded(builder, node, builder.convert(x, y.q) if y.qparams else x)


def nameless_clamp(builder: Builder, node: Node) -> Tensor | None:
    is_fused = node.kind != "clamp" and "clamp" in node.attrs
    return unfused_clamp(builder, node) if is_fused and not activation(node) else None


def unfused_clamp(builder: Builder, node: Node) -> Tensor:
    attrs = {name: value for name, value in node.attrs.items() if name != "clamp"}
    return bounded(builder, node, builder.add(node.kind, node.inputs, node.output.like(), **attrs))


def bounded(builder: Builder, node: Node, x: Tensor) -> Tensor:
    y = node.output
    bounds, ends = (
        (node.integer_bounds, integer_range(y.dtype)) if y.qparams else (node.attrs["clamp"], _ACTIVATIONS["NONE"])
    )
    steps = [
        (kind, bound) for kind, bound, end in zip(("maximum", "minimum"), bounds, ends, strict=True) if bound != end
    ]
    for kind, bound in steps:
        limit = builder.constant(np.full((1,) * y.rank, bound), y.dtype, y.q if y.qparams else None)
        x = builder.add(kind, [x, limit], y if kind == steps[-1][0] else y.like())
    return x if steps else builder.reshape(x, y.shape, y)
