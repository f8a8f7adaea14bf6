"""Pools and resizes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import fx

from edgequant._torch import aten

from .nodes import arguments, shape_of
from .record import Attrs, Layout, Op, Range
from .reductions import GLOBAL_POOL

_on_images = partial(Op, range=Range.SHARED, layout=Layout.CHANNELS_LAST, commutes=True)
_pool = partial(_on_images, along=lambda call: range(len(shape_of(call.node)))[-_axes(call.node) :])
AVG_POOL, MAX_POOL = _pool("avg_pool"), _pool("max_pool", monotone=True, ignores=(-1, 0.0))
RESIZE = _on_images("resize", along=lambda call: range(2, len(shape_of(call.node))))

_ADAPTIVE = (aten.adaptive_avg_pool1d.default, aten.adaptive_avg_pool2d.default)
_POOLS_1D = (aten.avg_pool1d.default, aten.max_pool1d.default, aten.adaptive_avg_pool1d.default)


def per_axis(value: int | Sequence[int], axes: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axes if len(values) == 1 else values


def _axes(pool: fx.Node) -> int:
    return 1 if pool.target in _POOLS_1D else 2


def _sizes(node: fx.Node, axes: int) -> list[tuple[int, int]]:
    """The (input, output) size along each of the last axes."""
    return list(zip(shape_of(node.all_input_nodes[0])[-axes:], shape_of(node)[-axes:], strict=True))


def _window(node: fx.Node, kernel: Any, stride: Any, padding: Any) -> Attrs:
    """The far side gets the padding that the last window reaches, which covers `ceil_mode` too."""
    axes = _axes(node)
    kernel, stride, padding = (per_axis(value, axes) for value in (kernel, stride or kernel, padding))
    sides = tuple(
        (before, max(0, (out - 1) * step + size - before - length))
        for (length, out), size, step, before in zip(_sizes(node, axes), kernel, stride, padding, strict=True)
    )
    return {"kernel": kernel, "stride": stride, "padding": sides}


@MAX_POOL.spelled(
    aten.max_pool1d.default, aten.max_pool2d.default, when=lambda node: set(per_axis(arguments(node)[4], 1)) == {1}
)
def _max_pool(node: fx.Node, x: Any, kernel: Any, stride: Any, padding: Any, *_: Any) -> Attrs:
    return _window(node, kernel, stride, padding)


def _covers_everything(node: fx.Node) -> bool:
    if node.target in _ADAPTIVE:
        return set(per_axis(arguments(node)[1], 1)) == {1}
    _, kernel, _, padding, _, _, *divisor = arguments(node)
    axes = _axes(node)
    return per_axis(kernel, axes) == shape_of(node.all_input_nodes[0])[-axes:] and not any(
        (*per_axis(padding, 1), *divisor)
    )


@GLOBAL_POOL.spelled(*_ADAPTIVE, aten.avg_pool1d.default, aten.avg_pool2d.default, when=_covers_everything)
def _global_pool(node: fx.Node, *_: Any) -> Attrs:
    return {"axes": tuple(range(len(shape_of(node))))[-_axes(node) :]}


@AVG_POOL.spelled(aten.avg_pool1d.default, aten.avg_pool2d.default, when=lambda node: not any(arguments(node)[6:]))
def _avg_pool(
    node: fx.Node, x: Any, kernel: Any, stride: Any, padding: Any, ceil: bool, counts: bool, *_: Any
) -> Attrs:
    """`zeros` is the part of the padding that the average counts."""
    attrs = _window(node, kernel, stride, padding)
    zeros = tuple((before * counts, min(before, after) * counts) for before, after in attrs["padding"])
    unseen = tuple((p[0] - z[0], p[1] - z[1]) for p, z in zip(attrs["padding"], zeros, strict=True))
    return attrs | {"padding": unseen, "zeros": zeros}


@AVG_POOL.spelled(*_ADAPTIVE, when=lambda node: all(length % out == 0 for length, out in _sizes(node, _axes(node))))
def _adaptive_avg_pool(node: fx.Node, *_: Any) -> Attrs:
    kernel = tuple(length // out for length, out in _sizes(node, _axes(node)))
    return {"kernel": kernel, "stride": kernel, "padding": ((0, 0),) * len(kernel)}


def _factors_are_exact(node: fx.Node) -> bool:
    """torch samples by the factor that it was given, and the runtimes by the ratio of the sizes."""
    factors = arguments(node)[-1]
    return not factors or all(n * f == out for (n, out), f in zip(_sizes(node, len(factors)), factors, strict=True))


def _repeats_pixels(node: fx.Node) -> bool:
    return _factors_are_exact(node) and all(out % n == 0 for n, out in _sizes(node, len(shape_of(node)) - 2))


@RESIZE.spelled(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, when=_repeats_pixels)
def _nearest(*_: Any) -> Attrs:
    return {"mode": "nearest", "align_corners": False}


@RESIZE.spelled(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, when=_factors_are_exact)
def _bilinear(_: fx.Node, x: Any, size: Any, align_corners: bool, factors: Any) -> Attrs:
    return {"mode": "bilinear", "align_corners": align_corners}
