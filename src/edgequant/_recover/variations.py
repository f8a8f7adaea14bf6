"""Where the fitted runs are joined by variations of themselves.

Late layers see few rows in a run, and learn them by heart. Their tensors are small too, so more runs fit there.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import fx

from edgequant._ops import is_constant, is_float, shape_of, size_of
from edgequant._quantize.plan import Layer, Plan

from .augmentation import augmented
from .evidence import MOST_FITTED_BYTES, Chunk, Pool
from .layers import rows_wanted

_OF_EACH_RUN = 16


def variations(pool: Pool, generator: torch.Generator) -> Iterator[Chunk]:
    for chunk in [*pool.fitted] * _OF_EACH_RUN:
        if (varied := augmented(chunk, generator)) is not chunk:
            yield varied


def first_to_vary(nodes: Sequence[fx.Node], plan: Plan, pool: Pool) -> fx.Node | None:
    """The first layer that lacks rows, of those from which on memory allows the variations."""
    traced = sum(size_of(node) for node in nodes if node.op == "placeholder") or 1
    runs = sum(x.numel() for chunk in pool.fitted for x in chunk) / traced  # Of the traced size.
    first = None
    for node in reversed(nodes):
        held = [size_of(x) for x in (node, *node.all_input_nodes) if is_float(x) and not is_constant(x)]
        if 4 * max(held, default=0) * runs * (1 + _OF_EACH_RUN) > MOST_FITTED_BYTES:
            break
        if isinstance(step := plan.steps.get(node), Layer) and not step.op.table:
            rows = runs * size_of(node) / shape_of(node)[step.call.axis]
            first = node if rows < rows_wanted(step) / 2 else first
    return first
