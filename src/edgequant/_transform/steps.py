"""Rounding to whole numbers, where the least error before it can become an error of one."""

from torch import fx

from edgequant._capture.marks import widen
from edgequant._ops import is_constant, is_float, read


def widen_steps(graph: fx.Graph) -> None:
    """Mark the way from the inputs to a rounding. Not past a layer, whose own error would remain."""
    from_inputs: dict[fx.Node, set[fx.Node]] = {node: set() for node in graph.find_nodes(op="placeholder")}
    for node in graph.nodes:
        operands = [x for x in node.all_input_nodes if is_float(x) and not is_constant(x)]
        if (call := read(node)) and not call.op.heavy and operands and all(x in from_inputs for x in operands):
            from_inputs[node] = {node}.union(*(from_inputs[x] for x in operands))
            if call.op.whole:
                widen(from_inputs[node], "rounding to whole numbers needs more than 8 bits", ports="inputs")
