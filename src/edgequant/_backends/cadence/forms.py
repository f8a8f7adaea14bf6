"""Operators that a library does not register, or gets wrong, in terms of those that every library has."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._capture.decompositions.windows import separably
from edgequant._ops import Call, arguments, dtype_of, is_float, shape_of
from edgequant._torch import aten

from .functions import LARGEST
from .library import Fault
from .windows import by_products, padded, untransposed

# From a call, the function that stands for it. That takes the call's tensors: its inputs, then any weight and bias.
Form = Callable[[Call], Callable[..., Any]]
_MOST_OPERANDS = 16


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else aten._to_copy.default(x, dtype=dtype)


def _expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    x = x.reshape([*[1] * (len(shape) - x.ndim), *x.shape])
    for axis, size in enumerate(shape):
        if x.shape[axis] != size:
            x = torch.cat([x] * size, axis)
    return x


def _pad(x: Tensor, widths: Sequence[tuple[int, int]], value: float) -> Tensor:
    for axis, (before, after) in enumerate(widths):
        if min(before, after) < 0:
            x = aten.slice.Tensor(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
        shapes = ([*x.shape[:axis], max(width, 0), *x.shape[axis + 1 :]] for width in (before, after))
        first, last = ([torch.full(shape, value, dtype=x.dtype)] if shape[axis] else [] for shape in shapes)
        x = torch.cat([*first, x, *last], axis) if first or last else x
    return x


def _gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    rows = x.movedim(axis, 0)
    found = F.embedding(indices.reshape(-1), rows.reshape(len(rows), -1))
    return found.reshape(-1, *rows.shape[1:]).movedim(0, axis)


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    if x.is_floating_point():
        return aten.hardtanh.default(x, max(low, -LARGEST), min(high, LARGEST))
    return aten.hardtanh.default(x, int(max(low, torch.iinfo(x.dtype).min)), int(min(high, torch.iinfo(x.dtype).max)))


def _compare(a: Tensor, b: Tensor, relation: str) -> Tensor:
    """A cast to bool tells whether a number is zero. Infinities are cut first, so that two of them cancel."""
    if relation in ("eq", "le", "ge"):
        return _compare(a, b, {"eq": "ne", "le": "gt", "ge": "lt"}[relation]).logical_not()
    a, b = (x.clamp(-LARGEST / 2, LARGEST / 2) if x.is_floating_point() else _as(x, torch.float32) for x in (a, b))
    return _as(a - b if relation == "ne" else (a - b if relation == "gt" else b - a).relu(), torch.bool)


def _truth(x: Tensor) -> Tensor:
    return _as(_as(x, torch.bool), torch.float32)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in (a, b))
    return torch.bmm(a, b).reshape(*batch, a.shape[1], b.shape[2])


def _linear(call: Call) -> Callable[..., Tensor]:
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = _matmul(x.reshape(-1, x.shape[-1]), weight if call.roles and call.roles.channel_axis else weight.t())
        return (y if bias is None else y + bias).reshape(shape_of(call.node))

    return linear


def _conv(call: Call) -> Callable[..., Tensor]:
    geometry = [call.attrs[name] for name in ("stride", "padding", "dilation", "groups")]
    return lambda x, weight, bias: by_products(x, weight, bias, *geometry)


def _conv_transpose(call: Call) -> Callable[..., Tensor]:
    stride, crops, dilation, groups = (call.attrs[name] for name in ("stride", "padding", "dilation", "groups"))

    def convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, weight, sides = untransposed(x, weight, stride, crops, dilation, groups)
        return by_products(x, weight, bias, [1] * len(stride), sides, dilation, groups)

    return convolution


def max_pool(x: Tensor, attrs: dict[str, Any], pool: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
    """`pool` takes planes, as [1, N, H, W], and equal padding on both sides. Cadence's miscounts with `ceil_mode`."""
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    x, axes = (
        padded(x, [(0, max(after - before, 0)) for before, after in attrs["padding"]], lowest),
        len(attrs["kernel"]),
    )
    kernel, stride = ([1, *attrs[name]][-2:] for name in ("kernel", "stride"))
    padding = [0, *(before for before, _ in attrs["padding"])][-2:]
    return pool(x.reshape(1, -1, *[1, *x.shape[-axes:]][-2:]), kernel, stride, padding).reshape(shape)


def portable_max_pool(*given: Any) -> Tensor:
    return aten.max_pool2d_with_indices.default(*given)[0]


def _greatest(call: Call, result: int = 0, sign: int = 1) -> Callable[..., Tensor]:
    """A pool as wide as the axes gives the greatest value, and its index."""
    axes = call.attrs["axes"]

    def reduce(x: Tensor) -> Tensor:
        size = math.prod(x.shape[axis] for axis in axes)
        rows = x.permute(*(axis for axis in range(x.ndim) if axis not in axes), *axes).reshape(1, -1, 1, size)
        found = aten.max_pool2d_with_indices.default(rows if sign > 0 else -rows, [1, size])[result]
        return (found if sign > 0 else -found).reshape(shape_of(call.node))

    return reduce


def _mean(call: Call, times_count: bool = False) -> Callable[..., Tensor]:
    """HiFi's needs its axes spelled out."""
    axes = list(call.attrs["axes"])

    def mean(x: Tensor) -> Tensor:
        y = aten.mean.dim(x, axes, True) if axes else x
        return (y * (x.numel() // y.numel()) if times_count else y).reshape(shape_of(call.node))

    return mean


def _avg_pool(call: Call) -> Callable[..., Tensor]:
    """One matrix product an axis. Of the padding that is left after the zeros, a window counts none."""
    attrs = call.attrs

    def pool(x: Tensor) -> Tensor:
        x = padded(x, attrs.get("zeros", ()), 0.0)
        windows = zip(attrs["kernel"], attrs["stride"], attrs["padding"], strict=True)
        for axis, (size, step, (before, _)) in enumerate(windows, -len(attrs["kernel"])):
            offsets = torch.arange(x.shape[axis]) - torch.arange(shape_of(call.node)[axis])[:, None] * step + before
            inside = ((offsets >= 0) & (offsets < size)).float()
            x = F.linear(x.transpose(axis, -1), inside / inside.sum(1, keepdim=True)).transpose(axis, -1)
        return x

    return pool


def _resize(call: Call) -> Callable[..., Tensor]:
    node: Any = call.node
    return lambda x: separably(x, x.ndim - 2, lambda impulses: node.target(impulses, *arguments(node)[1:]))


FORMS: dict[str, Form] = {
    "reshape": lambda call: lambda x: x.reshape(shape_of(call.node)),
    "dropout": lambda _: lambda x: x,
    "transpose": lambda call: lambda x: x.permute(call.attrs["permutation"]),
    "broadcast": lambda call: lambda x: _expand(x, shape_of(call.node)),
    "concat": lambda call: lambda *parts: torch.cat(parts, call.attrs["axis"]),
    "pad": lambda call: lambda x: _pad(x, call.attrs["widths"], call.attrs["value"]),
    "gather": lambda call: lambda x, at: _gather(x, at, call.attrs["axis"]).reshape(shape_of(call.node)),
    **dict.fromkeys(("relu", "relu6", "clamp"), lambda call: lambda x: _clamp(x, *call.attrs["clamp"])),
    "maximum": lambda _: lambda a, b: torch.where(a > b, a, b),
    "minimum": lambda _: lambda a, b: torch.where(a < b, a, b),
    "compare": lambda call: lambda a, b: _compare(a, b, call.attrs["relation"]),
    "logical_not": lambda _: lambda x: _as(_truth(x) - 1, torch.bool),
    "logical_and": lambda _: lambda a, b: _as(_truth(a) * _truth(b), torch.bool),
    "logical_or": lambda _: lambda a, b: _as(_truth(a) + _truth(b), torch.bool),
    "softmax": lambda call: lambda x: aten._softmax.default(x, call.attrs["axis"], False),
    "matmul": lambda _: _matmul,
    "linear": _linear,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": lambda call: lambda x: max_pool(x, call.attrs, portable_max_pool, shape_of(call.node)),
    "avg_pool": _avg_pool,
    "resize": _resize,
    **dict.fromkeys(("mean", "global_pool"), _mean),
    "sum": partial(_mean, times_count=True),
    "reduce_max": _greatest,
    "reduce_min": partial(_greatest, sign=-1),
    "argmax": partial(_greatest, result=1),
}


def _in_sixteens(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(
        [torch.cat(parts[at : at + _MOST_OPERANDS], axis) for at in range(0, len(parts), _MOST_OPERANDS)], axis
    )


def _add_as_floats(a: Tensor, b: Any, alpha: float) -> Tensor:
    total = _as(a, torch.float32) + (_as(b, torch.float32) if isinstance(b, Tensor) else b) * alpha
    return _as(total, torch.result_type(a, b))


def _is_deep(node: fx.Node) -> bool:
    batch, rows, depth = shape_of(node.all_input_nodes[0])
    return depth > batch * rows


# For a registered operator: its fault (None for every library), when that shows, and what takes its ATen arguments.
DETOURS: dict[Any, tuple[Fault | None, Callable[[Any], bool], Callable[..., Tensor]]] = {
    aten.permute.default: (
        Fault.NEGATIVE_AXES,
        lambda node: min(node.args[1], default=0) < 0,
        lambda x, order: x.permute([axis % x.ndim for axis in order]),
    ),
    aten.cat.default: (
        Fault.LONG_CAT,
        lambda node: len(node.args[0]) > _MOST_OPERANDS and dtype_of(node) in (torch.float32, torch.int32),
        _in_sixteens,
    ),
    aten.bmm.default: (Fault.DEEP_BMM, _is_deep, lambda a, b: torch.stack(list(map(torch.mm, a, b)))),
    aten.add.Tensor: (Fault.INTEGER_ADD, lambda node: not is_float(node), _add_as_floats),
    aten.embedding.default: (
        Fault.INT32_INDICES,
        lambda node: dtype_of(node.args[1]) != torch.int64,
        lambda table, indices, *_: F.embedding(_as(indices, torch.int64), table),
    ),
    # HiFi's takes no mean without a list of axes, and its subtraction from a scalar ignores `alpha`.
    aten.mean.dim: (None, lambda node: not node.args[1], lambda x, _, keep, *__: x.mean(list(range(x.ndim)), keep)),
    aten.sub.Tensor: (None, lambda node: arguments(node)[2] != 1, lambda a, b, alpha: a - b * alpha),
}
