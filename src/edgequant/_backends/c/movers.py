"""Kinds that only move data, as copies between strided views."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgequant._ir import Node, Tensor

from .kernel_set import KernelSet
from .layer import Layer, code
from .loops import Loops, broadcast_strides, strides_of


def mover(node: Node, kernels: KernelSet, rows_held: int | None) -> Layer:
    x, y, attrs = node.inputs[0], node.output, node.attrs
    source, target = strides_of(x.shape), strides_of(y.shape)
    operands: dict[str, Any] = {"x": x}
    match node.kind:
        case "reshape":
            parts = [_copy(y, [y.size], "x", [1], [1])]
        case "broadcast":
            parts = [_copy(y, y.shape, "x", broadcast_strides(x), target)]
        case "transpose":
            parts = [_copy(y, y.shape, "x", [source[axis] for axis in attrs["permutation"]], target)]
        case "slice":
            steps = [stride * kept.step for stride, kept in zip(source, attrs["ranges"], strict=True)]
            start = np.dot(source, [kept.start for kept in attrs["ranges"]])
            parts = [_copy(y, y.shape, "x", steps, target, source_at=int(start))]
        case "pad":
            start = np.dot(target, [before for before, _ in attrs["widths"]])
            value = y.q.quantize(attrs["value"]) if y.qparams else np.array(attrs["value"]).astype(y.dtype)
            parts = [code("movers", "fill", y, value.item()), _copy(y, x.shape, "x", source, target, int(start))]
        case _:
            operands, parts, start = {f"x{index}": part for index, part in enumerate(node.inputs)}, [], 0
            for name, part in operands.items():
                parts.append(_copy(y, part.shape, name, strides_of(part.shape), target, int(start)))
                start += part.shape[attrs["axis"]] * target[attrs["axis"]]
    return Layer(node, "\n".join(parts), operands, ("copy",))


def _copy(
    y: Tensor,
    shape: Sequence[int],
    name: str,
    source: Sequence[int],
    target: Sequence[int],
    target_at: int = 0,
    source_at: int = 0,
) -> str:
    loops = Loops.over(shape, {"y": target, name: source})
    return code("movers", "strided", loops, name, target_at, source_at, np.dtype(y.dtype).itemsize)


def gather(node: Node, kernels: KernelSet, rows_held: int | None) -> Layer:
    (x, indices), axis = node.inputs, node.attrs["axis"]
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    body = code("movers", "gather", outer, x.shape[axis], inner, indices.size)
    return Layer(node, body, {"x": x, "indices": indices}, ("copy",))


def bilinear(node: Node, kernels: KernelSet, rows_held: int | None) -> Layer:
    x, y = node.inputs[0], node.output
    operands: dict[str, Any] = {"x": x}
    for name, before, after in zip(("rows", "columns"), x.shape[1:3], y.shape[1:3], strict=True):
        if node.attrs["align_corners"]:
            places = np.linspace(0, before - 1, after)
        else:
            places = ((np.arange(after) + 0.5) * before / after - 0.5).clip(0, before - 1)
        shares = np.rint(places % 1 * 2**20) if y.qparams else places % 1
        operands[name] = np.stack([np.floor(places), np.ceil(places)], 1).astype(np.int32)
        operands[f"{name}_share"] = shares.astype(np.int32 if y.qparams else np.float32)
    return Layer(node, code("movers", "bilinear", x, y), operands, () if y.qparams else ("float",))
