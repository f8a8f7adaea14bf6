"""What ExecuTorch's TOSAPartitioner and EthosUPartitioner need of a Q/DQ graph."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._capture.edits import constant_value, replace_with
from edgequant._capture.marks import SCORES, widen
from edgequant._numerics import QParams
from edgequant._ops import Call, arguments, dtype_of, example_shape, is_constant, shape_of
from edgequant._quantize.plan import Plan, Step
from edgequant._quantize.pt2e.dialect import Dialect, Form
from edgequant._targets import Target
from edgequant._torch import aten

from .forms import as_linear, as_relu_or_hardtanh, pooled_image, same_as_padding, without_cuts

_TERMS_AT_8_BITS = 16  # A longer sum of weights needs 16 bits, where the specification has them.
_ON_IMAGES: dict[Any, Callable[..., Tensor]] = {
    aten.max_pool1d.default: lambda x, k, s, p, _, ceil: F.max_pool2d(x, [1, *k], [1, *(s or k)], [0, *p], 1, ceil),
    aten.avg_pool1d.default: lambda x, k, s, p, *rest: F.avg_pool2d(x, [1, *k], [1, *(s or k)], [0, *p], *rest),
    aten.adaptive_avg_pool1d.default: lambda x, size: F.adaptive_avg_pool2d(x, (1, size[0])),
    aten.upsample_nearest1d.vec: lambda x, size, by: F.interpolate(x, size and [1, *size], by and [1.0, *by]),
    aten.upsample_linear1d.vec: lambda x, size, corners, by: F.interpolate(
        x, size and [1, *size], by and [1.0, *by], "bilinear", corners
    ),
}


def _as(function: Callable[..., Tensor]) -> Form:
    return lambda call: replace_with(call.node, function, *arguments(call.node))


def _softmax(call: Call) -> list[fx.Node]:
    axis = call.attrs["axis"]

    def in_parts(x: Tensor) -> Tensor:
        weights = (x - x.amax(axis, keepdim=True)).exp()
        return weights * weights.sum(axis, keepdim=True).reciprocal()

    is_long = math.prod(example_shape(call.node)[axis : axis + 1]) > _TERMS_AT_8_BITS
    parts = replace_with(call.node, in_parts, *call.inputs)
    for part in parts[:3]:
        part.meta[SCORES] = axis
    widen(parts if is_long else (), "the terms of a long softmax are too small for 8 bits")
    return parts


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return x.relu() + x.clamp(max=0) * slope.reshape(-1, *[1] * (x.ndim - 2))


def _softplus(x: Tensor, beta: float = 1, *_: Any) -> Tensor:
    if beta != 1:
        return _softplus(x * beta) * (1 / beta)
    return x.relu() + (x.abs() * -1).exp().log1p()


def _logit(x: Tensor, eps: float | None) -> Tensor:
    x = x if eps is None else x.clamp(eps, 1 - eps)
    return x.log() - (1 - x).log()


def _matmul(call: Call) -> list[fx.Node]:
    def batched(a: Tensor, b: Tensor) -> Tensor:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (a, b))
        if len(batch) < 2:
            return torch.bmm(a, b) if batch else torch.mm(a, b)
        return torch.bmm(a.flatten(0, -3), b.flatten(0, -3)).unflatten(0, (-1, *batch[1:]))

    return replace_with(call.node, batched, *call.inputs) if call.node.target is aten.matmul.default else []


def _gather(call: Call) -> list[fx.Node]:
    """Stored indices become slices, which every Ethos-U has."""
    x, indices = call.inputs
    if not is_constant(indices):
        return []
    runs: list[list[int]] = []
    for index in constant_value(indices).flatten().tolist():
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
        else:
            runs.append([index, index + 1])
    axis = call.attrs["axis"]
    return replace_with(call.node, lambda x: torch.cat([aten.slice.Tensor(x, axis, *run) for run in runs], axis), x)


def _embedding(call: Call) -> list[fx.Node]:
    """TOSA has no int64, so the CPU casts the indices."""
    table, indices = call.inputs
    if dtype_of(indices) == torch.int32:
        return []
    return replace_with(call.node, lambda w, i: F.embedding(aten._to_copy(i, dtype=torch.int32), w), table, indices)


def _mean(call: Call) -> list[fx.Node]:
    (x,), axes = call.inputs, call.attrs["axes"]
    keeps, count = len(shape_of(call.node)) == len(shape_of(x)), math.prod(example_shape(x)[axis] for axis in axes)
    return replace_with(call.node, lambda x: x.sum(axes, keepdim=keeps) * (1 / count), x)


def _global_pool(call: Call) -> list[fx.Node]:
    if call.node.target is aten.avg_pool2d.default:
        return []
    return pooled_image(call, lambda image: F.avg_pool2d(image, image.shape[-2:], 1))


def _of_a_signal(call: Call) -> list[fx.Node]:
    """A pool or resize of a signal, as one of an image of height 1."""
    if (lifted := _ON_IMAGES.get(call.node.target)) is None:
        return []
    return replace_with(call.node, lambda x, *rest: lifted(x.unsqueeze(-2), *rest).squeeze(-2), *arguments(call.node))


def _avg_pool(call: Call) -> list[fx.Node]:
    if call.node.target is aten.adaptive_avg_pool2d.default:
        return replace_with(call.node, F.avg_pool2d, *call.inputs, call.attrs["kernel"])
    return _of_a_signal(call)


class ArmDialect(Dialect):
    tags: ClassVar = {"_arm_annotation_info": {"quantized": True}}
    forms: ClassVar = {
        **dict.fromkeys(("relu", "relu6"), as_relu_or_hardtanh),
        **dict.fromkeys(("max_pool", "resize"), _of_a_signal),
        "avg_pool": _avg_pool,
        "global_pool": _global_pool,
        "mean": _mean,
        "linear": as_linear,
        "conv": same_as_padding,
        "matmul": _matmul,
        "gather": _gather,
        "pad": without_cuts,
        "softmax": _softmax,
        "embedding": _embedding,
        "prelu": _as(_prelu),
        # The functions that it has no table for.
        "sqrt": _as(lambda x: x**0.5),
        "exp2": _as(lambda x: (x * math.log(2)).exp()),
        "log2": _as(lambda x: x.log() * (1 / math.log(2))),
        "celu": _as(lambda x, alpha: F.elu(x * (1 / alpha)) * alpha),
        "logit": _as(_logit),
        "softplus": _as(_softplus),
        "log_sigmoid": _as(lambda x: _softplus(x * -1) * -1),
        "mish": _as(lambda x: x * _softplus(x).tanh()),
    }

    def adapted(self, target: Target) -> Target:
        return replace(target, shared_range=("global_pool",), int8_only=("matmul",) * ("+u55" in str(target.tosa)))

    def reads_at(self, step: Step, plan: Plan, operands: list[QParams | None], result: QParams) -> list[QParams | None]:
        """A clamp that it does not fuse must read at its result's parameters, which changes no value."""
        assert step.call
        if not step.op.clamps:
            return operands
        layer, (low, high) = plan.steps.get(step.call.inputs[0]), step.call.attrs["clamp"]
        is_plain = step.node.target in (aten.relu.default, aten.hardtanh.default)
        saturates = low == 0 and result.quantize(high) == result.qmax and result.zero_point == result.qmin
        is_fused = layer and layer.fused_into and layer.call and layer.call.weight and is_plain and saturates
        return operands if is_fused else [result]
