"""Elementwise functions of a float tensor, as formulas over the FP profile's operators."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from edgequant._ir import Node

from .program import Program, Value
from .scales import clip


@dataclass(frozen=True)
class Term:
    """A value whose arithmetic adds operators to the program."""

    p: Program
    value: Value

    def __add__(self, other: "Term | float") -> "Term":
        return Term(self.p, self.p.binary("ADD", self.value, other.value if isinstance(other, Term) else other))

    def __mul__(self, other: "Term | float") -> "Term":
        return Term(self.p, self.p.multiply(self.value, other.value if isinstance(other, Term) else other))

    def apply(self, name: str) -> "Term":
        return Term(self.p, self.p.add(name, [self.value]))

    def clip(self, low: float = -math.inf, high: float = math.inf) -> "Term":
        return Term(self.p, clip(self.p, self.value, low, high))


def _power(x: Term, exponent: float) -> Term:
    if exponent != int(exponent):
        return Term(x.p, x.p.binary("POW", x.value, exponent))
    # POW is undefined below zero.
    if exponent <= 0:
        return _power(x, -exponent).apply("RECIPROCAL") if exponent else x.clip(1, 1)
    return x if exponent == 1 else _power(x, exponent - 1) * x if exponent % 2 else _power(x * x, exponent // 2)


def _elu(x: Term, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Term:
    return (x.clip(low=0) + ((x.clip(high=0) * input_scale).apply("EXP") + -1) * alpha) * scale


def _softplus(x: Term, beta: float = 1.0, threshold: float = 20.0) -> Term:
    p, scaled = x.p, x * beta
    curve = (scaled.clip(low=0) + ((scaled.apply("ABS") * -1).apply("EXP") + 1).apply("LOG")) * (1 / beta)
    return Term(p, p.select(p.binary("GREATER", scaled.value, threshold, "bool"), x.value, curve.value))


def _gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        return x * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("TANH") + 1) * 0.5
    return x * ((x * math.sqrt(0.5)).apply("ERF") + 1) * 0.5


def _hardsigmoid(x: Term) -> Term:
    return (x * (1 / 6) + 0.5).clip(0, 1)


_NATIVE = {"abs", "ceil", "cos", "erf", "exp", "floor", "log", "reciprocal", "rsqrt", "sigmoid", "sin", "tanh"}
# After x, each takes its node's `settings`.
_FORMULAS: dict[str, Callable[..., Term]] = {
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "elu": _elu,
    "expm1": lambda x: x.apply("EXP") + -1,
    "gelu": _gelu,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "leaky_relu": lambda x, slope=0.01: x.clip(low=0) + x.clip(high=0) * slope,
    "log10": lambda x: x.apply("LOG") * math.log10(math.e),
    "log1p": lambda x: (x + 1).apply("LOG"),
    "log2": lambda x: x.apply("LOG") * math.log2(math.e),
    "log_sigmoid": lambda x: _softplus(x, -1),
    "mish": lambda x: x * _softplus(x).apply("TANH"),
    "pow": _power,
    "selu": lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805),
    "silu": lambda x: x * x.apply("SIGMOID"),
    "softplus": _softplus,
    "sqrt": lambda x: x.apply("RSQRT").apply("RECIPROCAL"),
}


def float_function(p: Program, node: Node) -> Value:
    x = Term(p, p[node.inputs[0]])
    if node.kind in _NATIVE:
        return x.apply(node.kind.upper()).value
    if node.kind not in _FORMULAS:
        raise p.refuse("TOSA has no float operator for it", "Let it be quantized, which makes it a table.")
    return _FORMULAS[node.kind](x, *node.attrs.get("settings", ())).value
