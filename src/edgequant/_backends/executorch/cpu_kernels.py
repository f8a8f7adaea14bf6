"""Nodes of a graph that is legal for TFLite, in terms of ExecuTorch's portable kernels.

Those compute in float, so a quantized node is dequantized, computed and quantized again. Data movers work on the stored
integers. Views are spelled as copies, so that every tensor stays contiguous, as the delegates need it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from edgequant._ir import Node, Tensor
from edgequant._numerics import ChannelQParams, integer_range
from edgequant._torch import aten, quantized, schema_of

Value = torch.Tensor


def compute(node: Node, stored: Sequence[Value]) -> Value:
    """`stored` holds the value of each input, constants included."""
    if node.kind in _ON_STORED:
        return _ON_STORED[node.kind](node, *stored)
    result = _ON_REAL.get(node.kind, _function)(node, *map(_real, node.inputs, stored))
    y = node.output
    if y.qparams:
        return quantized.quantize_per_tensor(result, y.q.scale, y.q.zero_point, *node.integer_bounds, dtype_of(y))
    bounds = [bound if math.isfinite(bound) else None for bound in node.attrs.get("clamp", ())]
    return result.clamp(*bounds) if any(bound is not None for bound in bounds) else result


def constant(tensor: Tensor) -> Value:
    """A bias is stored as the floats that it stands for: no kernel dequantizes so wide a type."""
    data = tensor.values
    if tensor.qparams and data.itemsize > 2:
        data = (data * tensor.scales.astype("float64")).astype("float32")
    return torch.from_numpy(np.array(data, order="C"))


def dtype_of(tensor: Tensor) -> torch.dtype:
    return getattr(torch, tensor.dtype)


def _real(tensor: Tensor, stored: Value) -> Value:
    if not tensor.qparams or stored.is_floating_point():
        return stored
    limits = (*integer_range(tensor.dtype), stored.dtype)
    if isinstance(tensor.qparams, ChannelQParams):
        scales = torch.tensor(tensor.scales.tolist(), dtype=torch.float64)
        return quantized.dequantize_per_channel(stored, scales, None, tensor.qparams.axis, *limits)
    return quantized.dequantize_per_tensor(stored, tensor.q.scale, tensor.q.zero_point, *limits)


def _on_images(run: Callable[..., Value]) -> Callable[..., Value]:
    """The kernels take channels first."""

    def kernel(node: Node, x: Value, *constants: Value) -> Value:
        return aten.permute_copy(run(node, aten.permute_copy(x, [0, 3, 1, 2]), *constants), [0, 2, 3, 1])

    return kernel


def _padded(node: Node, x: Value, value: float = 0.0) -> Value:
    rows, columns = node.attrs["padding"]
    return aten.constant_pad_nd(x, [*columns, *rows], value) if any((*rows, *columns)) else x


def _conv(node: Node, x: Value, weight: Value, bias: Value) -> Value:
    stride, dilation, groups = (node.attrs[name] for name in ("stride", "dilation", "groups"))
    return F.conv2d(_padded(node, x), aten.permute_copy(weight, [0, 3, 1, 2]), bias, stride, 0, dilation, groups)


def _conv_transpose(node: Node, x: Value, weight: Value, bias: Value) -> Value:
    whole = F.conv_transpose2d(x, aten.permute_copy(weight, [3, 0, 1, 2]), bias, node.attrs["stride"])
    for axis, (before, _), size in zip((2, 3), node.attrs["padding"], node.output.shape[1:3], strict=True):
        whole = aten.slice_copy(whole, axis, before, before + size)
    return whole


def _max_pool(node: Node, x: Value) -> Value:
    return F.max_pool2d(_padded(node, x, torch.finfo(x.dtype).min), node.attrs["kernel"], node.attrs["stride"])


def _avg_pool(node: Node, x: Value) -> Value:
    def pooled(values: Value) -> Value:
        return F.avg_pool2d(_padded(node, values), node.attrs["kernel"], node.attrs["stride"])

    # The share of each window that is not padding divides it.
    return pooled(x) / pooled(torch.ones(1, 1, *x.shape[2:])) if np.any(node.attrs["padding"]) else pooled(x)


def _resize(node: Node, x: Value) -> Value:
    size = node.output.shape[1:3]
    if node.attrs["mode"] == "bilinear":
        return F.interpolate(x, size, mode="bilinear", align_corners=node.attrs["align_corners"])
    for axis, new in zip((2, 3), size, strict=True):
        x = x.index_select(axis, torch.tensor([index * x.shape[axis] // new for index in range(new)]))
    return x


def _function(node: Node, x: Value) -> Value:
    operator = getattr(aten, node.kind).default
    names = (argument.name for argument in schema_of(operator).arguments[1:])
    result = operator(x, **dict(zip(names, node.attrs.get("settings", ()), strict=False)))
    # The quantize kernel does not saturate an infinity.
    return result.clamp(*node.output.q.real_range) if node.output.qparams else result


def _slice(node: Node, x: Value) -> Value:
    for axis, kept in enumerate(node.attrs["ranges"]):
        if len(kept) < x.shape[axis]:
            x = aten.slice_copy(x, axis, kept.start, kept.stop, kept.step)
    return x


def _pad(node: Node, x: Value) -> Value:
    value = node.output.q.quantize(node.attrs["value"]).item() if node.output.qparams else node.attrs["value"]
    value = max(value, torch.finfo(x.dtype).min) if x.is_floating_point() else int(value)
    return aten.constant_pad_nd(x, [width for pair in reversed(node.attrs["widths"]) for width in pair], value)


def _plain(operator: Callable[..., Value]) -> Callable[..., Value]:
    return lambda _, *values: operator(*values)


def _reduction(operator: Callable[..., Value]) -> Callable[..., Value]:
    return lambda node, x: operator(x, node.attrs["axes"], keepdim=True).to(x.dtype)


_ON_REAL: dict[str, Callable[..., Value]] = {
    "conv": _on_images(_conv),
    "conv_transpose": _on_images(_conv_transpose),
    "max_pool": _on_images(_max_pool),
    "avg_pool": _on_images(_avg_pool),
    "resize": _on_images(_resize),
    "linear": _plain(F.linear),
    **{kind: _plain(getattr(torch, kind)) for kind in ("add", "sub", "mul", "div", "matmul")},
    **dict.fromkeys(("convert", "clamp"), _plain(lambda x: x)),
    "prelu": _plain(lambda x, slope: torch.where(x > 0, x, x * slope)),
    "softmax": lambda node, x: x.softmax(node.attrs["axis"]),
    "mean": _reduction(torch.mean),
    "sum": _reduction(torch.sum),
}
_ON_STORED: dict[str, Any] = {
    "quotient": _plain(lambda a, b: torch.div(a, b, rounding_mode="trunc")),
    "maximum": _plain(torch.maximum),
    "minimum": _plain(torch.minimum),
    "logical_and": _plain(torch.logical_and),
    "logical_or": _plain(torch.logical_or),
    "logical_not": _plain(torch.logical_not),
    "reduce_max": _reduction(torch.amax),
    "reduce_min": _reduction(torch.amin),
    "argmax": lambda node, x: x.argmax(node.attrs["axes"][0], keepdim=node.output.rank == x.dim()).to(torch.int32),
    "reshape": lambda node, x: aten.view_copy(x, node.output.shape),
    "transpose": lambda node, x: aten.permute_copy(x, node.attrs["permutation"]),
    "broadcast": lambda node, x: aten.expand_copy(x, node.output.shape),
    "concat": lambda node, *parts: torch.cat(parts, node.attrs["axis"]),
    "slice": _slice,
    "pad": _pad,
    "gather": lambda node, x, indices: x.index_select(node.attrs["axis"], indices.flatten().long()).view(
        node.output.shape
    ),
    "compare": lambda node, a, b: getattr(torch, node.attrs["relation"])(a, b),
    "select": _plain(torch.where),
    "cast": lambda node, x: x.to(dtype_of(node.output)),
}
