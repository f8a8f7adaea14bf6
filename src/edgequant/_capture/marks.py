"""Keys of `node.meta` by which one step tells a later one what the graph no longer shows."""

COMPOSITE = "edgequant_composite"  # The name of the operator that the node is a part of.
WIDE = "edgequant_wide"  # 8 bits are too few for the node.
STATE_OUTPUT = "edgequant_state_output"  # On an input: the index of the output that is fed back to it.
FLOAT = "edgequant_float"  # The node was left in float on purpose, whatever is quantized around it.
FOLDED = "edgequant_folded"  # On an input: the modules whose arithmetic on it may have gone into the first layer.
REFUSED = "edgequant_refused"  # Why the node could not be decomposed.
PEAK = "edgequant_peak"  # On a fused function: the greatest magnitude that its input was seen to have.
SCORES = "edgequant_scores"  # On a part of a softmax that reads its scores: their axis.
