"""Taking out of the float graph what need not be computed, and saying what went."""

from collections.abc import Iterator, Sequence

import torch
from torch import fx

from edgequant._capture.marks import FOLDED
from edgequant._ops import is_float, module_of, size_of
from edgequant._quantize.widening import listed
from edgequant._transform.dead_channels import remove_dead_channels
from edgequant._transform.merges import merge_layers
from edgequant._transform.silent_branches import remove_silent_branches

from .options import Options


def slim(module: fx.GraphModule, example: Sequence[torch.Tensor], options: Options) -> Iterator[str]:
    """Gives the report's notes."""
    if options.any_shape:
        return
    selection, layers = options.selection, options.recipe.layers if options.recipe else {}

    def may_merge(part: fx.Node, host: fx.Node) -> bool:
        """Not where the user tells them apart."""
        listed_as = layers.get(module_of(host))
        return selection.choose(part) == selection.choose(host) and layers.get(module_of(part), listed_as) == listed_as

    first = module.graph.find_nodes(op="placeholder")[0]
    if silent := remove_silent_branches(module):
        first.meta[FOLDED] = (*first.meta.get(FOLDED, ()), *silent)
        yield f"Branches that only add zeros were removed: {listed(silent)}."
    if merged := merge_layers(module, may_merge):
        first.meta[FOLDED] = (*first.meta.get(FOLDED, ()), *merged)
        yield f"Linear layers that stood side by side or in a row were merged, into {listed(merged.values())}."
    before = _stored(module)
    if lost := remove_dead_channels(module, example, options.target.channel_multiple):
        gone, whole = map(sum, zip(*lost.values(), strict=True))
        yield (
            f"Channels that are constant, or that nothing reads, were removed: {gone:,} of the {whole:,} in "
            f"{listed(lost)}, with {1 - _stored(module) / before:.0%} of the model's weights. No input can wake them."
        )


def _stored(module: fx.GraphModule) -> int:
    return sum(size_of(node) for node in module.graph.find_nodes(op="get_attr") if is_float(node))
