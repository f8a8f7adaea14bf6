"""Removing channels that are constant, or that nothing reads, as weight decay leaves them.

No data decides this. Bounds are carried through the weights: forwards, on how much each channel can vary beside the
others of its tensor, and backwards, on how much that can matter. A channel goes if the product is below what float32
resolves, or if intervals show that a clamp never lets it through.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, fx

from edgequant._capture import constant_value, run_stacked
from edgequant._ops import Call, Range, Weighted, is_constant, is_float, module_of, read, shape_of

from .matrices import to_matrix
from .tracks import Tracks, is_elementwise, remove, rounded_up, size_along, takes_constants, trace

_NOTHING = 1e-7
_FAR = 1e30  # No input goes beyond it.
_MOST_ROUNDS = 4


class Bounds(NamedTuple):
    """For each channel. The greatest `variation` in a tensor is about 1."""

    variation: Tensor
    low: Tensor
    high: Tensor


def remove_dead_channels(
    module: fx.GraphModule, example: Sequence[Tensor], multiple: int
) -> dict[str, tuple[int, int]]:
    """For each module that lost some: how many, and of how many. The example only gives the constant ones' values."""
    widths = {node: shape_of(node)[call.axis] for node, call in trace(module.graph).layers.items()}
    for _ in range(_MOST_ROUNDS):  # What only dead channels read shows once they are gone.
        if not _remove_some(module, example, multiple):
            break
    left = {node: shape_of(node)[call.axis] for node, call in trace(module.graph).layers.items()}
    return {module_of(node): (width - left[node], width) for node, width in widths.items() if left[node] < width}


def _remove_some(module: fx.GraphModule, example: Sequence[Tensor], multiple: int) -> bool:
    tracks = trace(module.graph)
    if not (readers := tracks.readers()):
        return False
    with torch.inference_mode(False), torch.enable_grad():
        columns, sums = _weigh(tracks)
    worth = torch.where(tracks.pinned, torch.inf, 0.0).double()
    for call in readers:
        matters = columns[call.node].detach() * _gradient(columns[call.node])
        worth.scatter_reduce_(0, tracks.ids[call.inputs[0]], matters.nan_to_num(torch.inf), "amax")
    if all((worth[ids] > _NOTHING).all() for ids in tracks.ids.values()):
        return False
    seen = _extremes(module, tracks, example)
    for call in readers:
        (low, high), peaks = seen[call.inputs[0]], seen[call.node].abs().amax(0)
        missed = high - low if takes_constants(call) else high.maximum(-low)
        whole = (_gradient(sums[call.node]) * peaks).sum()
        is_missed = ~(_gradient(columns[call.node]) * missed <= _NOTHING * whole)
        worth[tracks.ids[call.inputs[0]][is_missed]] = torch.inf
    kept = rounded_up(tracks, worth > _NOTHING, worth, multiple)
    if all(kept[ids].all() for ids in tracks.ids.values()):
        return False
    remove(module, tracks, kept, {node: extremes.mean(0) for node, extremes in seen.items()})
    return True


def _gradient(value: Tensor) -> Tensor:
    return torch.zeros_like(value) if value.grad is None else value.grad


def _weigh(tracks: Tracks) -> tuple[dict[fx.Node, Tensor], dict[fx.Node, Tensor]]:
    """The variation of each layer's input, and of its sums. The gradient of each says how much it matters."""
    bounds: dict[fx.Node, Bounds] = {}
    columns, sums = {}, {}
    for node, ids in tracks.ids.items():
        call, axis = read(node), tracks.axes[node]
        assert call
        if not isinstance(call, Weighted):
            bounds[node] = _through(
                call, [bounds.get(x) or _free(x, axis) for x in call.inputs if is_float(x)], len(ids)
            )
            continue
        x = call.inputs[0]
        given = bounds[x] if tracks.axes.get(x) == axis else _free(x, axis)
        columns[node] = given.variation.clone().requires_grad_()
        sums[node], low, high = _weighted(call, given._replace(variation=columns[node]))
        variation = sums[node] / sums[node].detach().max().clamp(min=1e-200)
        variation.register_hook(partial(_renewed, variation.detach()))
        columns[node].retain_grad()
        sums[node].retain_grad()
        bounds[node] = Bounds(variation, low, high)
    if tracks.ends:
        torch.stack([bounds[node].variation.sum() for node in tracks.ends]).sum().backward()
    return columns, sums


def _renewed(variation: Tensor, gradient: Tensor) -> Tensor:
    """A layer's most important channel counts as 1, or long chains would drift towards nothing."""
    return gradient / (gradient * variation).max().clamp(min=1e-100)


def _free(node: fx.Node, axis: int) -> Bounds:
    ones = torch.ones(size_along(node, axis), dtype=torch.float64)
    if not is_constant(node):
        return Bounds(ones, -_FAR * ones, _FAR * ones)
    value = constant_value(node).double()
    rows = (value.movedim(axis, 0) if len(ones) > 1 else value).reshape(len(ones), -1)
    return Bounds(0 * ones, rows.amin(1), rows.amax(1))


def _weighted(call: Weighted, x: Bounds) -> Bounds:
    matrix = to_matrix(call, constant_value(call.weight))
    up, down = matrix.clamp(min=0).sum(2).double(), matrix.clamp(max=0).sum(2).double()
    bias = constant_value(call.bias).flatten().double() if call.bias else 0.0
    low, high = (x.low, x.high) if takes_constants(call) else (x.low.clamp(max=0), x.high.clamp(min=0))

    def times(weights: Tensor, values: Tensor) -> Tensor:
        return (weights @ values.reshape(len(weights), -1, 1)).flatten()

    ends = (
        (times(up, a) + times(down, b) + bias).clamp(-_FAR * 1e30, _FAR * 1e30) for a, b in ((low, high), (high, low))
    )
    return Bounds(times(up - down, x.variation), *ends)


def _through(call: Call, operands: list[Bounds], width: int) -> Bounds:
    op, first = call.op, operands[0]
    if op.joins and sum(len(x.low) for x in operands) == width:
        return Bounds(*map(torch.cat, zip(*operands, strict=True)))
    if not is_elementwise(call):
        operands = [Bounds(*(each.repeat_interleave(width // len(each)) for each in x)) for x in operands]
    variations, lows, highs = (
        torch.stack([each.expand(width) for each in side]) for side in zip(*operands, strict=True)
    )
    total = variations.sum(0)
    variation = total + (variations.amax(0) - total).detach()  # The greater counts, and both matter.
    low, high = (
        torch.full_like(first.low[:1], -_FAR * 1e30).expand(width),
        torch.full_like(first.low[:1], _FAR * 1e30).expand(width),
    )
    if op.multiplies and (factors := [x for x, node in zip(operands, call.inputs, strict=True) if is_constant(node)]):
        variation = total * factors[0].high.maximum(-factors[0].low)
        variation = variation / variation.detach().max().clamp(min=1e-200)
    elif op.clamps:
        low, high = (each[0].clamp(*call.attrs["clamp"]) for each in (lows, highs))
    elif op.signs == (1, 1):
        low, high = lows.sum(0), highs.sum(0)
    elif op.range is Range.SHARED:  # An average may count its padding.
        fill = call.attrs["value"] if op.pads else 0.0
        low, high = lows.amin(0).clamp(max=fill), highs.amax(0).clamp(min=fill)
    return Bounds(variation - torch.where(low == high, variation.detach(), 0), low, high)


def _extremes(module: fx.GraphModule, tracks: Tracks, example: Sequence[Tensor]) -> dict[fx.Node, Tensor]:
    """[2, channels]: the least and the greatest value of what each layer reads and writes."""
    wanted = {node for call in tracks.readers() for node in (call.node, call.inputs[0])}
    found = {}

    def visit(node: fx.Node, values: Tensor) -> None:
        if node in wanted:
            found[node] = torch.stack(values.movedim(tracks.axes[node], 0).flatten(1).aminmax(dim=1)).double()

    run_stacked(module, [tensor[None] for tensor in example], visit)
    return found
