"""What each channel, and the smaller half of each layer's weights, is worth to the outputs once the rest is refitted.

The measure is that of optimal brain surgery (Hassibi and Stork, 1993), on the covariance of a layer's input channels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from edgequant._capture import constant_value, run_stacked
from edgequant._ops import Weighted, module_of, shape_of
from edgequant._recover.evidence import Chunk
from edgequant._recover.sparsity import GROUP, greatest_of_each_group
from edgequant._transform.matrices import to_matrix
from edgequant._transform.tracks import Tracks

_ROWS, _DAMPING, _DAMPING_A_COLUMN = 8192, 0.01, 0.25
_LEAST_SHARE = 0.25  # Of a layer's channels, that stay.


@dataclass(frozen=True)
class Family:
    """Channels that go from several layers together. `order` has those of `layer`, the least useful first."""

    layer: str
    ids: Tensor
    order: list[int]
    counts: list[int]  # How many may go, so that the rest suit the kernels. It starts with none.
    errors: list[float]  # For each count.


class Reader:
    """A layer, with what is left of its weight and of the inverse covariance of its input."""

    def __init__(self, call: Weighted, rows: Tensor, weights: Tensor, smoothness: float) -> None:
        # A lost channel is a smooth error. So is sparsity's, unless neighbouring taps make up for each other.
        self.smoothness, self.has_taps = smoothness, math.prod(shape_of(call.weight)[2:]) > 1
        rows = rows.double() - rows.mean(0)
        moments = rows.T @ rows / len(rows)
        power = moments.diagonal()
        power += (power + power.mean() + 1e-30) / 2 * (_DAMPING + _DAMPING_A_COLUMN * len(power) / len(rows))
        self.inverse = torch.linalg.inv(moments).float()
        self.weight = (to_matrix(call, constant_value(call.weight))[0] * weights.sqrt()[:, None, None]).flatten(0, 1)

    def sparse_error(self) -> float:
        losses = self.weight.square() / self.inverse.diagonal() * (1 if self.has_taps else self.smoothness)
        return float(losses[~greatest_of_each_group(losses)].sum()) if losses.shape[1] % GROUP == 0 else torch.inf


def readers_of(
    module: fx.GraphModule,
    layers: Sequence[Weighted],
    chunks: Sequence[Chunk],
    weights: dict[fx.Node, tuple[Tensor, float]],
) -> dict[fx.Node, Reader]:
    rows: dict[tuple[fx.Node, int], list[Tensor]] = {(call.inputs[0], call.axis): [] for call in layers}

    def visit(node: fx.Node, values: Tensor) -> None:
        for (operand, axis), found in rows.items():
            if operand is node:
                every = values.movedim(axis, -1).flatten(0, -2)
                found.append(every[:: len(every) * len(chunks) // _ROWS | 1].clone())

    for chunk in chunks:
        run_stacked(module, chunk, visit)
    seen = ((call, rows[call.inputs[0], call.axis]) for call in layers)
    return {call.node: Reader(call, torch.cat(found), *weights[call.node]) for call, found in seen if found}


def families(tracks: Tracks, readers: dict[fx.Node, Reader], layers: Sequence[Weighted]) -> list[Family]:
    """Only `layers` may change, and each must write all of a family or none of it."""
    found, taken, free = [], tracks.pinned, {call.node for call in layers}
    for call in layers:
        ids = tracks.ids[call.node]
        writers = [node for node in tracks.layers if torch.isin(tracks.ids[node], ids).any()]
        reading = {
            c.node: tracks.ids[c.inputs[0]] for c in tracks.readers() if torch.isin(tracks.ids[c.inputs[0]], ids).any()
        }
        is_plain = len(ids.unique()) == len(ids) and all(torch.equal(tracks.ids[node], ids) for node in writers)
        if is_plain and not taken[ids].any() and reading and free.issuperset([*writers, *reading]):
            taken[ids], counts = True, _counts(len(ids))
            order, errors = _least_useful([(readers[node], read) for node, read in reading.items()], ids, counts[-1])
            found.append(Family(module_of(call.node), ids, order, counts, [sum(errors[:count]) for count in counts]))
    return found


def _counts(width: int) -> list[int]:
    unit = 4 if width <= 32 else 8 if width <= 64 else 16 * -(-width // 512)
    return [0, *(width - kept for kept in range((width - 1) // unit * unit, 0, -unit) if kept >= _LEAST_SHARE * width)]


def _least_useful(readers: Sequence[tuple[Reader, Tensor]], ids: Tensor, count: int) -> tuple[list[int], list[float]]:
    """One at a time: what a channel did passes to those that can stand in for it, which then count for more."""
    states = [
        (reader.weight.T @ reader.weight * reader.smoothness, reader.inverse.clone(), read == ids[:, None])
        for reader, read in readers
    ]
    gone, order, errors = torch.zeros(len(ids), dtype=torch.bool), [], []
    for _ in range(count):
        losses = sum(
            columns.float() @ (power.diagonal() / inverse.diagonal()).nan_to_num(0, 0, 0).clamp(min=0)
            for power, inverse, columns in states
        )
        error, channel = torch.as_tensor(losses).masked_fill(gone, torch.inf).min(0)
        gone[channel] = True
        order.append(int(channel))
        errors.append(float(error))
        for power, inverse, columns in states:
            for column in columns[channel].nonzero()[:, 0].tolist():
                share, own = inverse[column] / inverse[column, column], power[column].clone()
                own -= share * own[column] / 2
                power.addr_(share, own, alpha=-1).addr_(own, share, alpha=-1)
                inverse.addr_(share, inverse[column].clone(), alpha=-1)
    return order, errors
