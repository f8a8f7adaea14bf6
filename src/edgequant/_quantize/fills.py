"""A mask's infinite or huge fills. They need only stay out of reach, so they need not take a tensor's whole range."""

import math
from typing import NamedTuple

import torch
from torch import fx

from edgequant._capture import constant_value
from edgequant._capture.marks import SCORES
from edgequant._ops import Call, is_constant, is_float, read
from edgequant._ops.elementwise import SOFTMAX
from edgequant._transform.attention import MASK_FILL

_HUGE, _GAP = 9e3, 4.0


class Fill(NamedTuple):
    """On one side, a tensor's readers tell no values apart that lie `depth` beyond all the others."""

    side: int  # -1 for below.
    depth: float


def harmless_fills(graph: fx.Graph) -> dict[fx.Node, Fill]:
    """The tensors in which a fill may saturate."""
    found: dict[fx.Node, Fill] = {}
    for node in filter(is_float, reversed(graph.nodes)):
        wishes = [(call := read(user)) and _wish(call, node, found.get(user)) for user in node.users]
        fills = [fill for fill in wishes if fill]
        if len(fills) == len(wishes) and len({fill.side for fill in fills}) == 1:
            found[node] = max(fills)
    return found


def _wish(call: Call, operand: fx.Node, after: Fill | None) -> Fill | None:
    op = SOFTMAX if SCORES in call.node.meta else call.op
    if op.ignores or after is None:
        return Fill(*op.ignores) if op.ignores else None
    if op.monotone or op.pads:
        return after
    other = call.inputs[call.inputs[0] is operand] if len(call.inputs) == 2 else None
    if op.signs and other:
        if op.signs[1] < 0 and call.inputs[1] is operand:
            return Fill(-after.side, -MASK_FILL)
        return after if _is_made_from(other, operand) else Fill(after.side, -MASK_FILL)
    if op.multiplies and other and is_constant(other) and constant_value(other).numel() == 1:
        factor = float(constant_value(other))
        return Fill(after.side * int(math.copysign(1, factor)), after.depth / abs(factor)) if factor else None
    return None


def _is_made_from(node: fx.Node, source: fx.Node) -> bool:
    """As the peak or the logarithm of the sum that a log-softmax takes away."""
    while node is not source and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return node is source


def without_fills(values: torch.Tensor, side: int, low: float, high: float) -> torch.Tensor | None:
    """The other values, if those at one end are fills: huge or all the same, and set apart by a wide gap."""
    low, high = (low, high) if side < 0 else (-high, -low)
    if not low <= MASK_FILL / 2:
        return None
    values = values * -side
    is_fill = values < -math.sqrt(min(-low, 1e8) * max(high, 1.0))
    rest = values[~is_fill]
    if not (is_fill.any() and len(rest)):
        return rest.new_zeros(1) if high < -1e30 else None
    top = float(values[is_fill].max())
    return rest * -side if (top == low or top < -_HUGE) and top < -_GAP * rest.abs().max() else None
