"""The arithmetic of Cadence's operators, as the C++ of ExecuTorch's generic kernels defines it.

No host runtime has those kernels. ExecuTorch's Python references cannot stand in: those of linear, matmul and relu
negate their results, since `1 << 31` does not overflow in Python.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .legalize import STANDS_FOR


class Evaluator(fx.Interpreter):
    """Runs a fused graph. `values` then holds each tensor that the simulation also has, under its name there."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.values: dict[str, Tensor] = {}

    @torch.no_grad()
    def __call__(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self.run(*map(torch.from_numpy, inputs))]

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if STANDS_FOR in node.meta:
            self.values[node.meta[STANDS_FOR]] = value
        return value

    def call_function(self, target: Any, args: tuple, kwargs: dict) -> Any:
        if getattr(target, "namespace", None) == "cadence":
            target = _KERNELS[target.overloadpacket.__name__]
        return target(*args, **kwargs)


def _round(x: Tensor, factor: float, zero_point: int, dtype: torch.dtype = torch.int8) -> Tensor:
    """In float32, with halves away from zero, and saturating at the limits of the type."""
    x = (x.float() * factor + zero_point).double()
    return (x + 0.5 * x.sign()).trunc().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _factor(multiplier: int, shift: int) -> float:
    return -multiplier / -(2**31) * 2.0**shift  # `1 << 31` is the least int32.


def _centred(x: Tensor, zero_point: int) -> Tensor:
    """Doubles hold every sum of these exactly."""
    return x.double() - zero_point


def _wrapped(sums: Tensor) -> Tensor:
    return sums.long().int()


def _dequantize(x: Tensor, scale: float, zero_point: int, *_: Any) -> Tensor:
    return (x.float() - zero_point) * scale


def _quantize(x: Tensor, scale: float, zero_point: int, low: int, high: int, dtype: torch.dtype) -> Tensor:
    return _round(x, 1 / scale, zero_point, dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor, x_zero: int, weight_zero: int, *result: Any) -> Tensor:
    multiplier, shift, zero_point, _ = result
    sums = F.linear(_centred(x, x_zero), _centred(weight, weight_zero), bias.double())
    return _round(_wrapped(sums), _factor(multiplier, shift), zero_point)


def _conv(x: Tensor, weight: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    """It takes its factor from the two float scales, and ignores the multiplier."""
    *geometry, x_zero, weight_zero, bias_scale, scale, zero_point, _, _ = settings
    weight_zero, bias_scale = int(weight_zero), float(bias_scale)  # One overload takes them as tensors.
    convolve = F.conv1d if x.ndim == 3 else F.conv2d
    sums = convolve(_centred(x, x_zero), _centred(weight, weight_zero), bias.double(), *geometry)
    return _round(sums.float() * bias_scale, 1 / scale, zero_point)


def _matmul(a: Tensor, a_zero: int, b: Tensor, b_zero: int, bias: Tensor, *result: Any) -> Tensor:
    """It steps through both batches together, and ignores the bias."""
    multiplier, shift, zero_point, transposed = result
    left, right = (_centred(x, zero).reshape(-1, *x.shape[-2:]) for x, zero in ((a, a_zero), (b, b_zero)))
    sums = torch.bmm(left, right.mT if transposed else right)
    return _round(_wrapped(sums), _factor(multiplier, shift), zero_point).reshape(*a.shape[:-1], -1)


def _add(a: Tensor, a_scale: float, a_zero: int, b: Tensor, b_scale: float, b_zero: int, *result: Any) -> Tensor:
    scale, zero_point = result
    return _round(_dequantize(a, a_scale, a_zero) + _dequantize(b, b_scale, b_zero), 1 / scale, zero_point)


def _relu(x: Tensor, x_zero: int, zero_point: int, multiplier: int, shift: int) -> Tensor:
    return _round(_centred(x, x_zero).relu(), _factor(multiplier, shift), zero_point)


def _max_pool(x: Tensor, *geometry: Any) -> Tensor:
    return F.max_pool2d(x.float(), *geometry).to(x.dtype)


def _max_pool_channels_last(x: Tensor, *geometry: Any) -> Tensor:
    return _max_pool(x.movedim(-1, 1), *geometry).movedim(1, -1)


def _layer_norm(x: Tensor, x_scale: float, x_zero: int, shape: Sequence[int], *rest: Any) -> Tensor:
    """Along the last axis, whatever `shape` says. Its statistics are exact sums of the integers."""
    weight, bias, eps, scale, zero_point = rest
    variance, mean = torch.var_mean(_centred(x, x_zero) * x_scale, -1, correction=0, keepdim=True)
    standard = (_dequantize(x, x_scale, x_zero) - mean.float()) * (variance + eps).rsqrt().float()
    return _round(standard * weight + bias, 1 / scale, zero_point)


_KERNELS: dict[str, Any] = {
    "quantize_per_tensor": _quantize,
    "dequantize_per_tensor": _dequantize,
    "quantized_linear": _linear,
    "quantized_conv1d_ncl": _conv,
    "quantized_conv2d_nchw": _conv,
    "quantized_matmul": _matmul,
    "quantized_add": _add,
    "quantized_add_asym8sxasym8s_asym8s": _add,
    "quantized_max_pool2d_nhwc": _max_pool_channels_last,
    "quantized_relu": _relu,
    "quantized_max_pool2d_nchw": _max_pool,
    "quantized_layer_norm": _layer_norm,
}
