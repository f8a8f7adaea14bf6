"""Each operator's nodes, where its form in the integer graph is narrower than torch's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from edgequant._errors import Error
from edgequant._ir import Builder, Probe, Tensor, kind_of
from edgequant._numerics import QParams

from .magnitudes import hypot

Attrs = dict[str, Any]
_UNIT_HEIGHT = {"kernel": 1, "stride": 1, "dilation": 1, "padding": (0, 0), "zeros": (0, 0)}


def emit(builder: Builder, kind: str, inputs: list[Tensor], result: Tensor, attrs: Attrs) -> Tensor:
    if kind in _EMITTERS:
        return _EMITTERS[kind](builder, kind, inputs, result, attrs)
    if kind_of(kind).same_rank:
        inputs = [builder.reshape(x, (1,) * (result.rank - x.rank) + x.shape) for x in inputs]
    return builder.add(kind, inputs, result, **attrs)


def _shaped(builder: Builder, result: Tensor, shape: tuple[int, ...], write: Callable[[Tensor], Tensor]) -> Tensor:
    """Write the result in another shape of the same values, and reshape that."""
    if shape == result.shape:
        return write(result)
    probe = result.probe and Probe(result.probe.node, shape, tuple(range(len(shape))))
    return builder.reshape(write(replace(result, shape=shape, probe=probe)), result.shape, result)


def _on_images(builder: Builder, kind: str, inputs: list[Tensor], result: Tensor, attrs: Attrs) -> Tensor:
    """One spatial axis becomes an image of height 1, and a missing batch axis one of size 1."""
    spatial = len(attrs["stride"]) if "stride" in attrs else result.rank - 2

    def image(shape: tuple[int, ...]) -> tuple[int, ...]:
        shape = shape if spatial == 2 else (*shape[:-1], 1, shape[-1])
        return (1,) * (4 - len(shape)) + shape

    if spatial == 1:
        attrs = attrs | {name: (unit, *attrs[name]) for name, unit in _UNIT_HEIGHT.items() if name in attrs}
    inputs = [builder.reshape(x, image(x.shape)) for x in inputs[:2]] + inputs[2:]
    if zeros := attrs.pop("zeros", None):
        inputs[0] = builder.pad(inputs[0], dict(enumerate(zeros, 2)))
    write = _conv_transpose if kind == "conv_transpose" else lambda b, xs, y, a: b.add(kind, xs, y, **a)
    return _shaped(builder, result, image(result.shape), lambda output: write(builder, inputs, output, attrs))


def _conv_transpose(builder: Builder, inputs: list[Tensor], result: Tensor, attrs: Attrs) -> Tensor:
    x, weight, bias = inputs
    groups, dilation = attrs.pop("groups"), attrs.pop("dilation")
    spans = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilation, strict=True)]
    if groups == 1:
        dilated = np.zeros((*weight.shape[:2], *spans), weight.dtype)
        dilated[:, :, :: dilation[0], :: dilation[1]] = weight.values
        return builder.add("conv_transpose", [x, weight.holding(dilated), bias], result, **attrs)
    # No kernel has groups, so put zeros between the pixels and convolve with the mirrored weight.
    widths = []
    for axis, step, span, (before, after) in zip((2, 3), attrs["stride"], spans, attrs["padding"], strict=True):
        if step > 1:
            rows = builder.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
            spread = (*x.shape[:axis], x.shape[axis] * step, *x.shape[axis + 1 :])
            x = builder.reshape(builder.pad(rows, {axis + 1: (0, step - 1)}), spread)
        widths.append((span - 1 - before, span - step - after))
    x = _cropped(builder, x, ((0, 0), (0, 0), *widths))
    attrs |= {"stride": (1, 1), "padding": tuple((max(a, 0), max(b, 0)) for a, b in widths)}
    mirrored = weight.holding(weight.values[:, :, ::-1, ::-1])
    return builder.add("conv", [x, mirrored, bias], result, **attrs, groups=groups, dilation=dilation)


def _cropped(builder: Builder, x: Tensor, widths: Any) -> Tensor:
    """Without what the negative widths take away."""
    sides = enumerate(zip(x.shape, widths, strict=True))
    return builder.slice(x, {axis: range(max(-a, 0), size + min(b, 0)) for axis, (size, (a, b)) in sides})


def _pad(builder: Builder, kind: str, inputs: list[Tensor], result: Tensor, attrs: Attrs) -> Tensor:
    x = _cropped(builder, inputs[0], attrs["widths"])
    if x.shape == result.shape:
        return builder.reshape(x, x.shape, result)
    widths = {axis: (max(a, 0), max(b, 0)) for axis, (a, b) in enumerate(attrs["widths"])}
    return builder.pad(x, widths, attrs["value"], result)


def _slice(builder: Builder, kind: str, inputs: list[Tensor], result: Tensor, attrs: Attrs) -> Tensor:
    return _shaped(builder, result, tuple(map(len, attrs["ranges"])), lambda y: builder.add(kind, inputs, y, **attrs))


def _reduction(builder: Builder, kind: str, inputs: list[Tensor], result: Tensor, attrs: Attrs) -> Tensor:
    x, axes = inputs[0], attrs["axes"]
    if x.rank == 0:
        x, axes = builder.reshape(x, (1,)), (0,)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return _shaped(builder, result, shape, lambda y: builder.add(kind, [x], y, axes=axes))


def _linear(builder: Builder, kind: str, inputs: list[Tensor], result: Tensor, attrs: Attrs) -> Tensor:
    inputs = [builder.reshape(inputs[0], (1, inputs[0].size)), *inputs[1:]] if result.rank == 1 else inputs
    shape = (*inputs[0].shape[:-1], result.shape[-1])
    return _shaped(builder, result, shape, lambda y: builder.add(kind, inputs, y, **attrs))


def _prelu(builder: Builder, kind: str, inputs: list[Tensor], result: Tensor, attrs: Attrs) -> Tensor:
    x, slope = inputs
    return builder.add(kind, [x, builder.reshape(slope, [slope.size if a == 1 else 1 for a in range(x.rank)])], result)


def _gather(builder: Builder, kind: str, inputs: list[Tensor], result: Tensor, attrs: Attrs) -> Tensor:
    x, indices = inputs[0], builder.reshape(inputs[1], (inputs[1].size,))
    if indices.data is not None and indices.size > x.shape[attrs["axis"]]:
        result = replace(result, probe=None)  # It may be padding, which merges with the next. Its readers check it.
    shape = tuple(indices.size if axis == attrs["axis"] else size for axis, size in enumerate(x.shape))
    return _shaped(builder, result, shape, lambda y: builder.add(kind, [x, indices], y, **attrs))


def _cast(builder: Builder, kind: str, inputs: list[Tensor], result: Tensor, attrs: Attrs) -> Tensor:
    x, whole = inputs[0], QParams.of(1.0, 0, "int16")
    if x.qparams and not result.qparams and result.dtype != "float32":
        if max(map(abs, x.q.real_range)) > 2**16:
            raise Error(f"{builder.origin} turns floats beyond 16 bits into integers. Do that outside the model.")
        return builder.add("cast", [builder.convert(x, whole)], result)
    if x.qparams:  # An input that is read only as real numbers.
        return builder.add("reshape" if x.qparams == result.qparams else "convert", inputs, result)
    if not result.qparams:
        return builder.add("reshape" if x.dtype == result.dtype else "cast", inputs, result)
    if x.dtype == "int32" and max(map(abs, result.q.real_range)) > 1.01 * 2**15:
        raise Error(f"{builder.origin} turns integers beyond 16 bits into floats. Pass them in as floats instead.")
    return builder.add("convert", [builder.add("cast", [x], x.like(qparams=whole))], result)


_EMITTERS = {
    **dict.fromkeys(("conv", "conv_transpose", "avg_pool", "max_pool", "resize"), _on_images),
    **dict.fromkeys(("mean", "sum", "reduce_max", "reduce_min", "argmax"), _reduction),
    "pad": _pad,
    "slice": _slice,
    "linear": _linear,
    "prelu": _prelu,
    "gather": _gather,
    "cast": _cast,
    "hypot": hypot,
}
