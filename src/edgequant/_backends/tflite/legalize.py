"""Rewrites after which every node is one TFLite operator."""

import math

import numpy as np

from edgequant._ir import Builder, Graph, Node, Tensor, matches, rewrite
from edgequant._lower.integers import through
from edgequant._lower.rewrites import REWRITES
from edgequant._numerics import QParams, integer_range
from edgequant._targets import Target

from .functions import fixed_results, function_without_kernel, wide_prelu
from .gathers import gather_without_kernel
from .integers import without_plain_select, without_unsigned_kernels
from .windows import average_by_regions, crop_after_transposing, explicit_padding, extreme_by_pooling

_ACTIVATIONS = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}


def legalize(graph: Graph, target: Target) -> Graph:
    def missing_kernel(builder: Builder, node: Node) -> Tensor | None:
        if "function" in node.attrs:
            return function_without_kernel(builder, node, target)
        if node.kind in ("reduce_max", "reduce_min") and not target.has_kernel(node.kind, node.output.dtype):
            return extreme_by_pooling(builder, node)
        is_gathered = node.output.dtype in ("int8", "float32") or target.has_kernel("gather", "int16")
        return gather_without_kernel(builder, node) if node.kind == "gather" and not is_gathered else None

    windows = explicit_padding, crop_after_transposing, average_by_regions
    wide = wide_prelu, _wide_argmax, _wide_comparison
    needed = {
        REWRITES["concat_in_tens"]: "concat_in_tens" in target.rewrites,  # The rules here make joins of their own.
        without_unsigned_kernels: not target.has_kernel("cast", "uint8"),
        without_plain_select: not target.has_kernel("select", "int32"),
    }
    own = (rule for rule, is_needed in needed.items() if is_needed)
    return rewrite(graph, *windows, *wide, _lone_clamp, _unfused_clamp, fixed_results, missing_kernel, *own)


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
def _lone_clamp(builder: Builder, node: Node) -> Tensor | None:
    if activation(node) in ("RELU", "RELU6"):
        return None
    x, y = node.inputs[0], node.output
    if y.qparams and node.integer_bounds == integer_range(y.dtype):
        return builder.add("convert", [x], y)
    return _bounded(builder, node, builder.convert(x, y.q) if y.qparams else x)


def _unfused_clamp(builder: Builder, node: Node) -> Tensor | None:
    if node.kind == "clamp" or "clamp" not in node.attrs or activation(node):
        return None
    attrs = {name: value for name, value in node.attrs.items() if name != "clamp"}
    return _bounded(builder, node, builder.add(node.kind, node.inputs, node.output.like(), **attrs))


def _bounded(builder: Builder, node: Node, x: Tensor) -> Tensor:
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


@matches("argmax")
def _wide_argmax(builder: Builder, node: Node) -> Tensor | None:
    """There is no 16-bit kernel. But the distance below the maximum is zero in just the same places at 8 bits."""
    x = node.inputs[0]
    if x.dtype != "int16":
        return None
    top = builder.add("reduce_max", [x], x.like(node.output.shape), axes=node.attrs["axes"])
    below = builder.convert(builder.add("sub", [x, top], x.like()), QParams.of(x.q.scale, 0, "int8"))
    return builder.put(node.but(below))


@matches("compare")
def _wide_comparison(builder: Builder, node: Node) -> Tensor | None:
    """TFLite Micro's 16-bit kernels give wrong results. Both sides have one scale, so their integers compare alike."""
    if node.inputs[0].dtype != "int16":
        return None
    return through(builder, node, "int16", "int32")
