"""Arithmetic, clamps and elementwise functions."""

import math
from typing import Any

import numpy as np
import torch
from torch import fx

from .nodes import arguments, is_constant, is_float
from .record import Attrs, Layout, Op, Range, Unsupported

aten: Any = torch.ops.aten


def _two_tensors(node: fx.Node) -> bool:
    return isinstance(node.args[1], fx.Node) and bool(node.kwargs.get("alpha", 1) == 1)


for _name in ("add", "sub", "mul"):
    Op(_name).spelled(getattr(aten, _name).Tensor, when=_two_tensors)(lambda *_: {})
Op("maximum", Range.SHARED, monotone=True).plainly(aten.maximum.default)
Op("minimum", Range.SHARED, monotone=True).plainly(aten.minimum.default)


@Op("prelu", commutes=True).spelled(aten.prelu.default)
def _prelu(_: fx.Node, x: Any, slope: fx.Node) -> Attrs:
    if not is_constant(slope):
        raise Unsupported("its slope depends on the input")
    return {}


@Op("softmax", layout=Layout.LAST_AXIS).spelled(aten.softmax.int, aten._softmax.default)
def _softmax(node: fx.Node, x: Any, axis: int, *_: Any) -> Attrs:
    return {"axis": axis % max(node.meta["val"].ndim, 1)}


def clamp_bounds(node: fx.Node) -> tuple[Any, Any]:
    """The bounds of any spelling of a clamp."""
    given = arguments(node)[1:]
    partial_spellings: dict[Any, list[Any]] = {
        aten.relu.default: [0, None],
        aten.relu6.default: [0, 6],
        aten.clamp_min.default: [*given, None],
        aten.clamp_max.default: [None, *given],
    }
    low, high = partial_spellings.get(node.target, given)
    return -math.inf if low is None else low, math.inf if high is None else high


def _clamp(node: fx.Node, *_: Any) -> Attrs:
    low, high = clamp_bounds(node)
    return {"clamp": (float(min(low, high)), float(high))}


_CLAMPS = (aten.relu, aten.relu6, aten.hardtanh, aten.clamp, aten.clip, aten.clamp_min, aten.clamp_max)
for _op, _when in (
    (Op("relu", commutes=True, kind="clamp"), lambda node: clamp_bounds(node) == (0, math.inf)),
    (Op("relu6", kind="clamp"), lambda node: clamp_bounds(node) == (0, 6)),
    (Op("clamp"), is_float),
):
    _op.spelled(*(packet.default for packet in _CLAMPS), when=_when)(_clamp)


def _function(node: Any, x: fx.Node, *settings: Any) -> Attrs:
    """The ATen operator is its own float definition."""

    def function(values: np.ndarray) -> np.ndarray:
        return node.target(torch.from_numpy(values), *node.args[1:], **node.kwargs).numpy()

    return {"function": function, "settings": settings}


# Beyond these bounds the functions are within a 16-bit step of flat.
_FLAT_BEYOND = {
    "sigmoid": (-11.0, 11.0),
    "tanh": (-5.6, 5.6),
    "erf": (-3.0, 3.0),
    "hardsigmoid": (-3.0, 3.0),
    "hardswish": (-3.0, math.inf),
    "gelu": (-4.5, math.inf),
    "silu": (-12.0, math.inf),
    "mish": (-12.0, math.inf),
}
_FUNCTIONS = (
    "abs elu celu selu softplus log_sigmoid exp exp2 expm1 log log1p log2 log10 logit sqrt rsqrt reciprocal "
    "sin cos tan asin acos atan sinh cosh asinh atanh"
)
for _name in (*_FLAT_BEYOND, *_FUNCTIONS.split()):
    Op(_name, flat_beyond=_FLAT_BEYOND.get(_name)).spelled(getattr(aten, _name).default, when=is_float)(_function)
Op("leaky_relu", commutes=True).spelled(aten.leaky_relu.default)(_function)
Op("pow").spelled(aten.pow.Tensor_Scalar, when=lambda node: is_float(node) and node.args[1] not in (1, 2))(_function)
