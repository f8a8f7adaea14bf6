"""Weights, biases and multipliers as the tuned kernels read them. kernels/portable/ describes each order."""

from dataclasses import dataclass

import numpy as np

from edgequant._ir import Node

from .kernel_set import KernelSet
from .layer import round_up
from .scaling import ending_of, span_of

_SILENT_STEPS = 2.0**-8  # Weights that cannot move their result by this much are left out.
_MOST_ERROR_STEPS = 0.25


@dataclass(frozen=True)
class Channels:
    """Channel c gives (rows[c] . stored inputs + biases[c]) * multipliers[c] / 2**31 + zero_point."""

    rows: np.ndarray  # Shifted to the top of their bytes, so that only the top `bits` need be stored.
    bits: int
    biases: np.ndarray
    multipliers: np.ndarray
    zero_point: int
    size: int  # The bytes of an input or a result.
    ending: str  # As kernels/common.c names it.


def weight_rows(node: Node) -> np.ndarray:
    """A row a channel, in the order that a window is gathered: column by column."""
    weight = node.inputs[1].values
    return (weight.swapaxes(1, 2) if node.kind == "conv" else weight).reshape(len(weight), -1)


def bits_needed(rows: np.ndarray) -> int:
    return max(int(rows.max()), -int(rows.min()) - 1, 1).bit_length() + 1


def bits_stored(rows: np.ndarray) -> int:
    return 1 << (bits_needed(rows) - 1).bit_length()


def channels_of(node: Node) -> Channels | None:
    """None if 32-bit sums and one multiplication cannot give the node's result closely enough."""
    if not (ending := ending_of(node)):
        return None
    (x, weight, bias), y = node.inputs, node.output
    rows, gain, span = weight_rows(node), 1 << 8 - bits_needed(weight.values), span_of(y)
    ratios = np.broadcast_to(weight.scales.astype(float) * x.q.scale / y.q.scale, len(rows))
    heights = np.abs(rows, dtype=np.int16).sum(1, dtype=np.int64)
    reach = heights * (span // 2 + abs(x.q.zero_point)) * ratios  # How far the inputs can move a result, in steps.
    offsets = np.clip(bias.values * ratios, -reach - span, reach + span)
    gains = gain * (reach >= _SILENT_STEPS)
    rows, heights = rows * gains.astype(np.int16)[:, None], heights * gains
    ratios = np.where(gains, ratios / gain, 2.0**-16)
    multipliers = np.maximum(np.rint(ratios * 2**31), np.floor(2 * np.abs(offsets)) + 1)  # Keeps a bias in 31 bits.
    errors = np.minimum(reach, np.abs(offsets) + span) * np.abs(multipliers / 2**31 / ratios - 1)
    biases = np.rint(offsets * 2**31 / multipliers).astype(np.int64) - x.q.zero_point * rows.sum(1, dtype=np.int64)
    largest_sum = (np.abs(biases) + heights * span // 2).max()
    if multipliers.max() >= 2**30 or errors.max() > _MOST_ERROR_STEPS or largest_sum >= 2**31:
        return None
    if y.dtype == "int8" and (reach + np.abs(offsets)).max() < 2**15 - span:
        ending = "SMALL"
    fields = bits_stored(weight.values), biases, multipliers.astype(np.int64), y.q.zero_point, y.nbytes // y.size
    return Channels(rows.astype(np.int8), *fields, ending)


def product_words(channels: Channels, kernels: KernelSet) -> np.ndarray:
    share, tile, width = 8 // channels.bits, kernels.tile_channels, max(kernels.vector_bytes // channels.size, 4)
    depth = round_up(channels.rows.shape[1], 4 * max(share // tile, 1))
    rows, whole = _tiled(_padded(channels.rows, depth), tile), depth // width * width
    vectors = rows[..., :whole].reshape(len(rows), tile, -1, width).swapaxes(1, 2).reshape(len(rows), -1, width)
    parts = [packed(part, channels.bits).view("<u4") for part in (vectors, rows[..., whole:]) if part.size]
    return _words(channels, _tiled(channels.biases, tile), parts, _multipliers(channels, kernels, tile))


def depthwise_words(channels: Channels, kernels: KernelSet) -> np.ndarray:
    lanes, taps = kernels.depthwise_lanes, channels.rows.shape[1]
    rows, biases = _tiled(channels.rows, lanes).swapaxes(1, 2), _tiled(channels.biases, lanes)
    multipliers, paired = _multipliers(channels, kernels, lanes), taps // 2 * 2 * kernels.pairs_taps
    if kernels.product_lift:
        even, odd = biases[:, ::2], biases[:, 1::2]
        if channels.size == 1:
            odd = odd - taps * kernels.product_lift
            even = even - taps * kernels.product_lift + (odd << 16)
        biases, multipliers = np.hstack([even, odd]), np.hstack([multipliers[:, ::2], multipliers[:, 1::2]])
    pairs = rows[:, :paired].reshape(len(rows), paired // 2, 2, lanes // 2, 2).swapaxes(2, 3)
    parts = [
        np.ascontiguousarray(part.reshape(len(rows), -1)).view("<u4") for part in (pairs, rows[:, paired:]) if part.size
    ]
    return _words(channels, biases, parts, multipliers)


def packed(vectors: np.ndarray, bits: int) -> np.ndarray:
    """[group, vector, byte] as bytes, in which 8 / bits vectors in a row keep their top bits, the first highest."""
    fields = vectors.astype(np.uint8).reshape(len(vectors), -1, 8 // bits, vectors.shape[-1])
    shifted = fields >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.ascontiguousarray(np.bitwise_or.reduce(shifted, 2).reshape(len(vectors), -1))


def packed_rows(rows: np.ndarray, bits: int) -> np.ndarray:
    """For kernels/unpack.c."""
    return packed(_padded(rows << 8 - bits, round_up(rows.shape[1], 8 // bits))[..., None], bits)


def _padded(rows: np.ndarray, length: int) -> np.ndarray:
    return np.pad(rows, ((0, 0), (0, length - rows.shape[1])))


def _tiled(channels: np.ndarray, tile: int) -> np.ndarray:
    filler = np.zeros((-len(channels) % tile, *channels.shape[1:]), channels.dtype)
    return np.concatenate([channels, filler]).reshape(-1, tile, *channels.shape[1:])


def _multipliers(channels: Channels, kernels: KernelSet, tile: int) -> np.ndarray:
    return _tiled(channels.multipliers << kernels.multiplier_bits - 31, tile)


def _words(channels: Channels, biases: np.ndarray, weights: list[np.ndarray], multipliers: np.ndarray) -> np.ndarray:
    tiles = np.hstack([part.astype(np.uint32) for part in (biases, *weights, multipliers)])
    return np.concatenate([np.array([channels.zero_point]).astype(np.uint32), tiles.ravel()])
