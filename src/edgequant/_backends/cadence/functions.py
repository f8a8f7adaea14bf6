"""Float functions from the few that every library has: arithmetic, a clamp, sigmoid, GELU and rsqrt.

Each is within about 1e-5 of torch's, which is far inside a step of the int8 tensor that follows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from edgequant._torch import aten

LARGEST = torch.finfo(torch.float32).max


def _series(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """An odd polynomial, from its lowest power up."""
    square, total = x * x, x * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * square + x * coefficient
    return total


def _log(x: Tensor) -> Tensor:
    """The 256th root is near 1, where the logarithm is almost a line. One step of Halley's method does the rest."""
    root = x = x.clamp(1e-37, 1e37)
    for _ in range(8):
        root = root.rsqrt()
    guess = (root - 1) / (root + 1) * 512
    power = guess.exp()
    return guess + (x - power) / (x + power) * 2


def _sin(x: Tensor) -> Tensor:
    turns = torch.div(x + math.pi, x.new_full((), 2 * math.pi), rounding_mode="floor")
    return _series(x - turns * (2 * math.pi), [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)])


def _angle(y: Tensor, x: Tensor) -> Tensor:
    """Of the point (x, y), for x from 0 up. Halved three times, it is small enough for a short series."""
    for _ in range(3):
        x = x + (x * x + y * y).sqrt()
    return _series(y / x, [8, -8 / 3, 8 / 5, -8 / 7])


def _erf(x: Tensor) -> Tensor:
    size = x.abs().clamp(1e-20, 8) * math.sqrt(2)
    return (F.gelu(size) / size * 2 - 1) * (x / x.abs().clamp(min=1e-20))


def _pow(x: Tensor, exponent: float) -> Tensor:
    if exponent < 0:
        return x.rsqrt() if exponent == -0.5 else _pow(x, -exponent).reciprocal()
    if exponent % 1:
        return x.sqrt() if exponent == 0.5 else (x.log() * exponent).exp()
    if exponent < 2:
        return x if exponent else torch.ones_like(x)
    half = _pow(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _elu(x: Tensor, alpha: float, scale: float = 1, input_scale: float = 1) -> Tensor:
    return (x.relu() + (x.clamp(max=0) * input_scale).expm1() * alpha) * scale


def _softplus(x: Tensor, beta: float = 1, *_: Any) -> Tensor:
    return ((x * beta).relu() + (x * beta).abs().neg().exp().log1p()) / beta


def _logit(x: Tensor, eps: float | None) -> Tensor:
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return (x / (1 - x)).log()


_BY_NAME: dict[str, Callable[..., Tensor]] = {
    "neg": lambda x: x * -1,
    "abs": lambda x: x.relu() * 2 - x,
    "reciprocal": lambda x: x.new_ones(()) / x,
    "sqrt": lambda x: x.rsqrt().reciprocal(),
    "exp": lambda x: x.sigmoid() / x.neg().sigmoid(),
    "expm1": lambda x: x.exp() - 1,
    "log": _log,
    "log1p": lambda x: (x + 1).log(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "logit": _logit,
    "erf": _erf,
    "sin": _sin,
    "cos": lambda x: (x + math.pi / 2).sin(),
    "tan": lambda x: x.sin() / x.cos(),
    "atan": lambda x: _angle(x, x.new_ones(())),
    "asin": lambda x: _angle(x, ((1 - x) * (1 + x)).sqrt()),
    "acos": lambda x: x.asin().neg() + math.pi / 2,
    "tanh": lambda x: (x * 2).sigmoid() * 2 - 1,
    "sinh": lambda x: (x.exp() - x.neg().exp()) / 2,
    "cosh": lambda x: (x.exp() + x.neg().exp()) / 2,
    "asinh": lambda x: (x.abs() + (x * x + 1).sqrt()).log() * (x / x.abs().clamp(min=1e-20)),
    "atanh": lambda x: ((1 + x) / (1 - x)).log() / 2,
    "leaky_relu": lambda x, slope: x.relu() + x.clamp(max=0) * slope,
    "prelu": lambda x, slope: x.relu() + x.clamp(max=0) * slope.reshape([-1, *[1] * (x.ndim - 2)]),
    "hardsigmoid": lambda x: (x / 6 + 0.5).clamp(0, 1),
    "hardswish": lambda x: x * F.hardsigmoid(x),
    "silu": lambda x: x * x.sigmoid(),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "selu": lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805),
    "softplus": _softplus,
    "log_sigmoid": lambda x: _softplus(x.neg()).neg(),
    "mish": lambda x: x * _softplus(x).tanh(),
}
FUNCTIONS = {getattr(aten, name).default: form for name, form in _BY_NAME.items()} | {aten.pow.Tensor_Scalar: _pow}
