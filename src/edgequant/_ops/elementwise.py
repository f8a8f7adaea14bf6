"""Arithmetic, clamps and elementwise functions."""

import math
from typing import Any

import numpy as np
import torch
from torch import fx

from edgequant._torch import aten

from .nodes import arguments, is_constant, is_float
from .record import Attrs, Layout, Op, Range, Unsupported


def _two_tensors(node: fx.Node) -> bool:
    return isinstance(node.args[1], fx.Node) and bool(node.kwargs.get("alpha", 1) == 1)


for _op in (
    Op("add", signs=(1, 1), rescales=max),
    Op("sub", signs=(1, -1), rescales=max),
    Op("mul", multiplies=True, rescales=math.prod),
):
    _op.spelled(getattr(aten, _op.name).Tensor, when=_two_tensors)(lambda *_: {})
Op("maximum", Range.SHARED, chooses=True, monotone=True).plainly(aten.maximum.default)
Op("minimum", Range.SHARED, chooses=True, monotone=True).plainly(aten.minimum.default)
Op("hypot", rescales=max, slack=0.004).plainly(aten.hypot.default)


@Op("prelu", commutes=True, rescales=max).spelled(aten.prelu.default)
def _prelu(_: fx.Node, x: Any, slope: fx.Node) -> Attrs:
    if not is_constant(slope):
        raise Unsupported("its slope depends on the input")
    return {}


_WEIGHTLESS = (-1, 16.0)
SOFTMAX = Op("softmax", layout=Layout.LAST_AXIS, weighs=True, ignores=_WEIGHTLESS, reads_extremes=True, decides=True)


@SOFTMAX.spelled(aten.softmax.int, aten._softmax.default)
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
for _name, _commutes, _when in (
    ("relu", True, lambda node: clamp_bounds(node) == (0, math.inf)),
    ("relu6", True, lambda node: clamp_bounds(node) == (0, 6)),  # As long as it stays below its ceiling.
    ("clamp", False, is_float),
):
    _op = Op(_name, kind="clamp", clamps=True, commutes=_commutes, rescales=max)
    _op.spelled(*(packet.default for packet in _CLAMPS), when=_when)(_clamp)


def _function(node: Any, x: fx.Node, *settings: Any) -> Attrs:
    """The ATen operator is its own float definition."""

    def function(values: np.ndarray) -> np.ndarray:
        return node.target(torch.from_numpy(values), *node.args[1:], **node.kwargs).numpy()

    return {"function": function, "settings": settings}


_PLAIN = (
    "abs elu celu selu softplus log_sigmoid exp2 log log1p log2 log10 logit sqrt rsqrt reciprocal "
    "sin cos tan asin acos atan sinh cosh asinh atanh"
)
# Beyond their bounds the functions are within a 16-bit step of flat.
for _op in (
    Op("sigmoid", flat_beyond=(-11.0, 11.0), decides=True),
    Op("tanh", flat_beyond=(-5.6, 5.6)),
    Op("erf", flat_beyond=(-3.0, 3.0)),
    Op("hardsigmoid", flat_beyond=(-3.0, 3.0)),
    Op("hardswish", flat_beyond=(-3.0, math.inf), rescales=max),
    Op("gelu", flat_beyond=(-4.5, math.inf)),
    Op("silu", flat_beyond=(-12.0, math.inf)),
    Op("mish", flat_beyond=(-12.0, math.inf)),
    Op("exp", ignores=_WEIGHTLESS, reads_extremes=True),
    Op("expm1", reads_extremes=True),
    *map(Op, _PLAIN.split()),
):
    _op.spelled(getattr(aten, _op.name).default, when=is_float)(_function)
Op("leaky_relu", commutes=True, rescales=max).spelled(aten.leaky_relu.default)(_function)
Op("pow").spelled(aten.pow.Tensor_Scalar, when=lambda node: is_float(node) and node.args[1] not in (1, 2))(_function)


def _step(node: Any, x: fx.Node) -> Attrs:
    """In float32, as the simulation has it: on a step's very edge, float64 may fall on the other side."""
    return {
        "function": lambda values: node.target(torch.from_numpy(values).float()).numpy(),
        "settings": (),
        "steps": True,
    }


for _name in ("floor", "ceil", "round", "trunc"):
    Op(_name, whole=True, reads_extremes=True).spelled(getattr(aten, _name).default, when=is_float)(_step)
