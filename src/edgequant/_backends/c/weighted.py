"""Convolutions, linear layers and matrix products."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgequant._errors import Error
from edgequant._ir import Node

from .kernel_set import KernelSet
from .layer import NAME, Layer, code, round_up
from .loops import Loops, broadcast_strides
from .scaling import Result, fixed_points, narrow_scaling, scale_of, span_of, zero_of
from .weights import bits_stored, channels_of, depthwise_words, packed_rows, product_words, weight_rows
from .windows import Window

_LARGEST_SIZE = 2**15 - 1  # The tuned kernels hold sizes in bytes in 16 bits,
_MOST_TAPS = 121  # and unroll a depthwise kernel within the reach of a loop instruction.
_DEPTHWISE_PIXELS = 8  # Fewer at a time would not pay for loading the weights.


@dataclass(frozen=True)
class _Work:
    """What makes `pixels` results from inputs that lie `step` apart."""

    statement: str
    operands: dict[str, Any]
    kernels: tuple[str, ...]
    helper: str = ""
    scratch_bytes: int = 0


def is_pointwise(node: Node) -> bool:
    """Whether each pixel of the result comes from the same pixel of the input, which then needs no gathering."""
    if node.kind == "linear":
        return True
    attrs, has_one_tap = node.attrs, node.inputs[1].shape[1:3] == (1, 1)
    return has_one_tap and tuple(attrs["stride"]) == (1, 1) and not np.any(attrs["padding"])


def weighted(node: Node, kernels: KernelSet, rows_held: int | None) -> Layer:
    x, y = node.inputs[0], node.output
    is_depthwise = node.attrs.get("groups", 1) > 1
    make = _depthwise if is_depthwise else _product
    if not is_pointwise(node):
        fewest, tile = (_DEPTHWISE_PIXELS, 1) if is_depthwise else (1, kernels.tile_pixels)
        window = Window(node, zero_of(x), rows_held, fewest, tile)
        work = make(node, kernels, window.step, y.shape[2], window.bytes)
        return window.layer(
            work.statement, work.operands, *work.kernels, helper=work.helper, scratch=work.scratch_bytes
        )
    pixels = y.size // y.shape[-1]
    work = make(node, kernels, x.size // pixels, pixels, 0)
    before, after = x.nbytes // pixels, y.nbytes // pixels
    # A tile's results are written while its inputs are still read. Any other kernel reads all its inputs to the end.
    lead = max(y.nbytes - x.nbytes, 0) + min(kernels.tile_pixels, pixels) * max(before, after)
    leads = {x: lead} if work.helper and not is_depthwise else {}
    body = code("weighted", "pointwise", x, pixels, work.statement)
    return Layer(node, body, {"x": x, **work.operands}, work.kernels, work.helper, work.scratch_bytes, leads)


def _product(node: Node, kernels: KernelSet, step: int, pixels: int, scratch_at: int) -> _Work:
    """`pixels` is the count of a whole row, which calls may take a few tiles at a time."""
    count, depth = weight_rows(node).shape
    if max(count, depth, step) > _LARGEST_SIZE or (channels := channels_of(node)) is None:
        return _in_64_bits(node, step, scratch_at)
    tiles, rest = divmod(pixels, kernels.tile_pixels)
    sizes = channels.size, depth, count, step, channels.bits, min(tiles, 1), rest, channels.ending
    scratch = 2 * min(pixels, kernels.tile_pixels) * round_up(depth, 32 // channels.bits) * kernels.widens
    statement = code("weighted", "product", scratch_at if scratch else None)
    helper = f"PRODUCT({NAME}_kernel, {', '.join(map(str, sizes))})"
    return _Work(statement, {"weights": product_words(channels, kernels)}, ("product",), helper, scratch)


def _depthwise(node: Node, kernels: KernelSet, step: int, pixels: int, scratch_at: int) -> _Work:
    count, taps = weight_rows(node).shape
    if max(count, step) > _LARGEST_SIZE or taps > _MOST_TAPS or (channels := channels_of(node)) is None:
        return _in_64_bits(node, step, scratch_at)
    helper = f"DEPTHWISE({NAME}_kernel, {channels.size}, {taps}, {count}, {step}, {channels.ending})"
    return _Work(code("weighted", "depthwise"), {"weights": depthwise_words(channels, kernels)}, ("depthwise",), helper)


def _in_64_bits(node: Node, step: int, scratch_at: int) -> _Work:
    """For float layers, and for the few integer ones whose sums or scales the tuned kernels cannot hold."""
    (x, weight, bias), rows = node.inputs, weight_rows(node)
    _require_short(node, rows.shape[1])
    operands: dict[str, Any] = {"weights": rows, "biases": bias.values}
    bits = bits_stored(rows) if x.qparams else 8
    if x.qparams:
        biases = bias.values - zero_of(x) * rows.sum(1, dtype=np.int64)
        ratios = np.broadcast_to(weight.scales.astype(float) * x.q.scale / node.output.q.scale, len(rows))
        multipliers, shifts = fixed_points(ratios[:, None], np.abs(biases) + 128.0 * span_of(x) * rows.shape[1])
        operands["biases"] = biases.astype(np.int32) if np.abs(biases).max() < 2**31 else biases
        operands |= {"multipliers": multipliers, "shifts": shifts.astype(np.uint8)}
    if bits < 8:
        operands["weights"] = packed_rows(rows, bits)
    sizes = *rows.shape, operands["weights"].shape[1], bits, step, scratch_at
    statement = code("weighted", "by_channel", node, Result.of(node), *sizes)
    kernels = ("dot", "unpack") if x.qparams else ("float",)
    return _Work(statement, operands, kernels, "", round_up(rows.shape[1], 4) * (bits < 8))


def row_products(node: Node, kernels: KernelSet, rows_held: int | None) -> Layer:
    """[..., M, K] and [..., N, K] give [..., M, N]."""
    (a, b), y = node.inputs, node.output
    depth, batches = a.shape[-1], y.shape[:-2]
    loops = Loops.over(batches, {name: broadcast_strides(x)[:-2] for name, x in zip("yab", (y, a, b), strict=True)})
    scale, largest = scale_of(a) * scale_of(b), depth * span_of(a) * span_of(b)
    _require_short(node, depth)
    endings = Result.of(node, [scale], float(largest)), narrow_scaling(node, scale, largest)
    body = code("weighted", "row_products", loops, a, b, zero_of(a), zero_of(b), *endings)
    scratch = (4 if endings[1] else 8) * b.shape[-2] * (zero_of(a) != 0)
    return Layer(node, body, {"a": a, "b": b}, ("dot",) if a.qparams else ("float",), scratch_bytes=scratch)


def _require_short(node: Node, depth: int) -> None:
    if node.inputs[0].dtype == "int8" and depth >= 2**17:
        raise Error(
            f"{node.origin} sums {depth:,} products, which may overflow at 8 bits. Give it 'a16w8' with overrides=."
        )
