"""Keys of `node.meta` by which one step tells a later one what the graph no longer shows."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import fx

COMPOSITE = "edgequant_composite"  # The name of the operator that the node is a part of.
WIDE = "edgequant_wide"  # A `Wide`: 8 bits are too few for the node.
STATE_OUTPUT = "edgequant_state_output"  # On an input: the index of the output that is fed back to it.
CARRIED = "edgequant_carried"  # On such an input: the build records the pair, so its two ends must be alike.
SOURCE = "edgequant_source"  # On a stored tensor: its name in the model.
FLOAT = "edgequant_float"  # The node was left in float on purpose, whatever is quantized around it.
FOLDED = "edgequant_folded"  # On an input: modules whose operators may have gone into another's layer.
REFUSED = "edgequant_refused"  # Why the node could not be decomposed.
PEAK = "edgequant_peak"  # On a fused function: the greatest magnitude that its input was seen to have.
SCORES = "edgequant_scores"  # On a part of a softmax that reads its scores: their axis.


class Wide(NamedTuple):
    reason: str  # It ends the report's "Widened to 16-bit activations, as ...".
    weighted: bool  # Whether it holds for a convolution or a linear layer too.
    ports: str  # And for the model's "inputs" or "outputs" beside it. Without 16 bits, float is then better than 8.


def widen(nodes: Iterable[fx.Node], reason: str, *, weighted: bool = False, ports: str = "") -> None:
    """Ask for 16-bit activations. The Plan grants them where the target has them and no override says otherwise."""
    for node in nodes:
        node.meta[WIDE] = Wide(reason, weighted, ports)
