"""An activation's range, by least error: rare extremes are given up for a finer step on all the rest."""

from collections.abc import Sequence

import torch
from torch import fx

from edgequant._numerics import QParams

from .plan import Grid, Group, Interval, Plan
from .ranges import flattened

_BINS, _MOST_VALUES = 512, 2 << 20
_STRIDES = (1, 5, 11, 17, 23, 37, 53, 101, 211)  # Primes, so that every channel is visited.
# Clipped values lie together and err the same way, so later layers do not average their error out as they do noise.
_CLIPPING_WEIGHT = 3.0


def clippable(plan: Plan, output: fx.Node) -> set[Group]:
    """Not the model's inputs and outputs, nor what is read for its extremes, nor what has bits to spare."""
    kept = {group for node, group in plan.results.items() if node.op == "placeholder"}
    for (operand, user), group in plan.edges.items():
        if user is output or plan.steps[user].op.reads_extremes:
            kept |= {group, plan.results.get(operand, group)}
    kept |= {plan.results[node] for node in output.all_input_nodes if node in plan.results}
    return (
        {group for group in plan.results.values() if not group.fixed and group.grid.dtype == "int8"}
        - kept
        - plan.whole_groups
    )


def least_error_range(
    chunks: Sequence[torch.Tensor], grid: Grid, seen: Interval, clipping_weight: float = _CLIPPING_WEIGHT
) -> Interval:
    """`seen` is the range on all the data, of which the chunks are a part."""
    low, high = min(seen[0], 0.0), max(seen[1], 0.0)
    if not 1e-30 < high - low < 1e30:
        return seen
    total = sum(chunk.numel() for chunk in chunks)
    stride = next((stride for stride in _STRIDES if total / stride <= _MOST_VALUES), _STRIDES[-1])
    values = torch.cat([flattened(chunk)[index % stride :: stride] for index, chunk in enumerate(chunks)])
    rounded = int(values.count_nonzero())  # Zero is exact at any scale.
    counts = values.clamp_(low, high).histc(_BINS, low, high).double().cpu()
    counts[[0, -1]] += 1 / stride
    edges = torch.linspace(low, high, _BINS + 1, dtype=torch.float64)
    outward = torch.where(edges[1:] > 0, edges[1:], edges[:-1])  # Each bin counts as its far side.
    lows, highs = (torch.linspace(1, 1 / 8, 57, dtype=torch.float64)[:, None] * end for end in (low, high))
    below, above = (lows - outward).clamp(min=0).square() @ counts, (outward - highs).clamp(min=0).square() @ counts
    spans = 2 * torch.maximum(-lows, highs.T) if grid.symmetric else highs.T - lows
    errors = rounded * (spans / (grid.qmax - grid.qmin)).square() / 12 + clipping_weight * (below[:, None] + above)
    at_low, at_high = divmod(int(errors.argmin()), len(highs))
    return float(lows[at_low]), float(highs[at_high])


def own_lattice(chunks: Sequence[torch.Tensor], grid: Grid, seen: Interval) -> QParams | None:
    """Data that once was integers, as pixels and sensor readings were, loses nothing at the scale that it had."""
    levels, values = grid.qmax - grid.qmin, torch.zeros(1)
    for chunk in chunks:
        for part in (chunk.flatten()[: 8 * levels], chunk):  # A glance rules out most data.
            if len(values := torch.cat([values, part.unique().cpu()]).unique()) > levels + 1:
                return None
    if len(values) < 16 or grid.symmetric:
        return None
    values = values.double()
    rough = values.diff().min()
    scale = float((values[-1] - values[0]) / ((values[-1] - values[0]) / rough).round())
    first, last = round(min(seen[0], 0) / scale), round(max(seen[1], 0) / scale)
    if last - first > levels or (values / scale - (values / scale).round()).abs().max() > 0.01:
        return None
    scale /= levels // (last - first)  # Spare integers go to steps between, in case other data is finer.
    return QParams(scale, grid.qmin - round(min(seen[0], 0) / scale), grid.dtype, grid.qmin, grid.qmax)
