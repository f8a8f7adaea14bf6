"""Elementwise operators. Scalars become tensors, and operands get one type."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from edgequant._capture.marks import WIDE
from edgequant._ops import Unsupported, arguments, dtype_of, is_float
from edgequant._ops.integers import RELATIONS
from edgequant._torch import aten

from .registry import decomposes

Operand = Tensor | float
_LEAST_BASE = 1e-12
_FAINTEST = 2.0**-12


def _as(value: Operand, dtype: torch.dtype) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=dtype)
    return value if value.dtype == dtype else value.to(dtype)


def alike(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    dtype = torch.result_type(a, b)
    dtype = torch.float32 if dtype.is_floating_point else dtype
    return _as(a, dtype), _as(b, dtype)


def _unlike(node: fx.Node) -> bool:
    """Whether the last two operands are anything but two tensors of one type, unscaled."""
    a, b = node.args[1:3] if node.target.overloadpacket is aten.where else node.args[:2]  # type: ignore[union-attr]
    if not (isinstance(a, fx.Node) and isinstance(b, fx.Node)):
        return True
    return dtype_of(a) != dtype_of(b) or bool(node.kwargs.get("alpha", 1) != 1)


def _unlike_or_masks(node: fx.Node) -> bool:
    return _unlike(node) or dtype_of(node) == torch.bool


def _is(value: Operand, number: float, x: Tensor) -> bool:
    return not isinstance(value, Tensor) and value == number and torch.result_type(x, value) == x.dtype


@decomposes(aten.add.Tensor, aten.add.Scalar, when=_unlike_or_masks)
def add(x: Tensor, y: Operand, alpha: float) -> Tensor:
    if _is(y, 0, x):
        return x
    x, y = alike(x, y if alpha == 1 else y * alpha)
    return x | y if x.dtype == torch.bool else x + y


@decomposes(aten.sub.Tensor, aten.sub.Scalar, when=_unlike)
def sub(x: Tensor, y: Operand, alpha: float) -> Tensor:
    return torch.sub(*alike(x, y if alpha == 1 else y * alpha))


@decomposes(aten.rsub.Scalar, aten.rsub.Tensor)
def rsub(x: Tensor, y: Operand, alpha: float) -> Tensor:
    return torch.sub(*alike(y, x if alpha == 1 else x * alpha))


@decomposes(aten.mul.Tensor, aten.mul.Scalar, when=_unlike_or_masks)
def mul(x: Tensor, y: Operand) -> Tensor:
    if _is(y, 1, x):
        return x
    x, y = alike(x, y)
    return x & y if x.dtype == torch.bool else x * y


@decomposes(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(x: Tensor, y: Operand, *_: None) -> Tensor:
    """A table of reciprocals saturates where a division kernel would abort on a zero."""
    return _as(x, torch.float32) * (_as(y, torch.float32).reciprocal() if isinstance(y, Tensor) else 1 / y)


@decomposes(aten.pow.Tensor_Scalar)
def power(x: Tensor, exponent: float) -> Tensor:
    if torch.result_type(x, exponent) != x.dtype:
        return x.float() ** exponent
    if exponent not in range(1, 9):
        raise Unsupported("it raises integers to a power that is not from 1 to 8")
    return math.prod([x] * (int(exponent) - 1), start=x)


@decomposes(aten.pow.Tensor_Tensor, wide=True)
def power_of_tensors(x: Tensor, y: Tensor) -> Tensor:
    """A negative base has only whole exponents, and the cosine gives their sign."""
    if not torch.result_type(x, y).is_floating_point:
        raise Unsupported("it raises integers to the power of a tensor")
    x, y = x.float(), y.float()
    return (y * x.abs().clamp(min=_LEAST_BASE).log()).exp() * torch.where(x < 0, (y * math.pi).cos(), 1.0)


@decomposes(aten.atan2.default, wide=True)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """In the first octant. Both sides are roughly brought to 1 first, and that division's own error cancels."""
    small, large = torch.minimum(x.abs(), y.abs()), torch.maximum(x.abs(), y.abs())
    root = (large + large.amax() * _FAINTEST + 1e-12).rsqrt()
    angle = (small * root * root / (large * root * root).clamp(min=_FAINTEST)).atan()
    angle = torch.where(x.abs() < y.abs(), math.pi / 2 - angle, angle)
    angle = torch.where(x < 0, math.pi - angle, angle)
    return torch.where(y < 0, -angle, angle)


@decomposes(aten.xlogy.Tensor, wide=True)
def xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.where(x == 0, 1.0, y).log()


@decomposes(aten.pow.Scalar)
def power_of(base: float, x: Tensor) -> Tensor:
    if base <= 0 or not x.is_floating_point():
        raise Unsupported("it needs a positive base and a float exponent")
    return (x * math.log(base)).exp()


@decomposes(aten.rrelu.default, inference_only=True)
def rrelu(x: Tensor, least: float, most: float, training: bool, *_: Any) -> Tensor:
    if training:
        raise Unsupported("it is in training mode; call model.eval() before exporting")
    return torch.nn.functional.leaky_relu(x, (least + most) / 2)


@decomposes(aten.neg.default)
def neg(x: Tensor) -> Tensor:
    return x * -1


@decomposes(aten.clamp.default, aten.clamp.Tensor)
def clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else torch.maximum(*alike(x, low))
    return x if high is None else torch.minimum(*alike(x, high))


decomposes(aten.abs.default)(lambda x: x if x.dtype == torch.uint8 else torch.maximum(x, -x))
decomposes(aten.clamp_min.default, aten.clamp_min.Tensor)(lambda x, low: clamp(x, low, None))
decomposes(aten.clamp_max.default, aten.clamp_max.Tensor)(lambda x, high: clamp(x, None, high))


@decomposes(aten.hypot.default, when=lambda node: WIDE not in node.meta, always=True)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    """Spelled out, so that one pass finds every magnitude. Those that it joins again are marked as wide."""
    return (x * x + y * y).sqrt()


@decomposes(aten.glu.default)
def glu(x: Tensor, axis: int) -> Tensor:
    value, gate = x.chunk(2, axis)
    return value * gate.sigmoid()


decomposes(aten.threshold.default)(lambda x, edge, value: torch.where(x > edge, x, value))
decomposes(aten.hardshrink.default)(lambda x, edge: torch.where(x.abs() > edge, x, 0.0))
decomposes(aten.softshrink.default)(lambda x, edge: x - x.clamp(-edge, edge))
decomposes(aten.lerp.Scalar, aten.lerp.Tensor)(lambda start, end, weight: start + (end - start) * weight)
decomposes(aten.addcmul.default)(lambda x, a, b, value: x + a * b * value)
decomposes(aten.addcdiv.default)(lambda x, a, b, value: x + a / b * value)
decomposes(aten.nan_to_num.default)(lambda x, *_: x)  # Calibration refuses a model that gives it any work.
decomposes(aten.sign.default)(lambda x: torch.where(x > 0, 1.0, torch.where(x < 0, -1.0, 0.0)).to(x.dtype))


@decomposes(aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf, aten.where.Scalar, when=_unlike)
def where(mask: Tensor, a: Operand, b: Operand) -> Tensor:
    return torch.where(mask, *alike(a, b))


@decomposes(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if x.dtype == torch.bool and not isinstance(value, Tensor):
        return x | mask if value else x & ~mask
    return torch.where(mask, _as(value, x.dtype), x)


def _comparison(relation: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    return lambda x, y: relation(*alike(x.int() if x.dtype == torch.bool else x, y))


for _name in RELATIONS:
    decomposes(getattr(aten, _name).Scalar, getattr(aten, _name).Tensor, when=_unlike)(
        _comparison(getattr(torch, _name))
    )


def _is_mask(node: fx.Node) -> bool:
    return dtype_of(node) == torch.bool


decomposes(aten.bitwise_and.Tensor, when=_is_mask)(torch.logical_and)
decomposes(aten.bitwise_or.Tensor, when=_is_mask)(torch.logical_or)
decomposes(aten.bitwise_not.default, when=_is_mask)(torch.logical_not)


@decomposes(aten.any.default, aten.any.dim, aten.any.dims)
def any_of(x: Tensor, axes: Any = None, keep: bool = False) -> Tensor:
    return x.bool().float().amax(() if axes is None else axes, keep) > 0.5


decomposes(aten.all.default, aten.all.dim, aten.all.dims)(lambda x, *rest: ~any_of(~x.bool(), *rest))


def _convert(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Every float type counts as float32: the model is about to lose far more."""
    dtype = torch.float32 if dtype and dtype.is_floating_point else dtype
    if dtype in (None, x.dtype):
        return x
    if dtype == torch.bool:
        return x != 0
    if x.dtype == torch.bool:
        return torch.where(x, torch.full((), 1, dtype=dtype), torch.full((), 0, dtype=dtype))
    return aten._to_copy.default(x, dtype=dtype)


def _needs_no_cast(node: fx.Node) -> bool:
    source = node.all_input_nodes[0]
    same = dtype_of(node) == dtype_of(source) or (is_float(node) and is_float(source))
    return same or torch.bool in (dtype_of(node), dtype_of(source))


decomposes(aten.to.dtype, aten.to.dtype_layout)(lambda x, dtype, *_: _convert(x, dtype))
decomposes(aten.to.device)(lambda x, device, dtype, *_: _convert(x, dtype))
decomposes(aten.to.other, aten.type_as.default)(lambda x, other, *_: _convert(x, other.dtype))
decomposes(aten._to_copy.default, when=_needs_no_cast)(lambda x, dtype, *_: _convert(x, dtype))


@decomposes(
    aten.dropout.default,
    aten.feature_dropout.default,
    aten.alpha_dropout.default,
    aten.feature_alpha_dropout.default,
    when=lambda _: True,
    always=True,
    inference_only=True,
)
def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    if training and rate:
        raise Unsupported("it is in training mode; call model.eval() before exporting")
    return x


decomposes(aten.max.dim)(lambda x, axis, keep: (x.amax(axis, keep), x.argmax(axis, keep)))
decomposes(aten.min.dim)(lambda x, axis, keep: (x.amin(axis, keep), (-x).argmax(axis, keep)))
decomposes(aten.argmin.default)(lambda x, axis, keep: (-x).argmax(axis, keep))


@decomposes(aten.argmax.default, when=lambda node: arguments(node)[1] is None)
def argmax_of_all(x: Tensor, axis: None, keep: bool) -> Tensor:
    return x.flatten().argmax(0).reshape([1] * x.ndim * keep)
