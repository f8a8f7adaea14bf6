"""How long a graph takes to run, in multiplications, so that a large model is run on fewer samples."""

from torch import fx

from edgequant._ops import is_constant, is_float, read, shape_of, size_of


def work_of(graph: fx.Graph, a_value: int) -> int:
    """For one run. Besides any weights, each value that is computed counts as `a_value` multiplications."""
    work = 1
    for node in graph.nodes:
        if is_float(node) and not is_constant(node):
            call, each = read(node), a_value
            if call and call.weight and call.roles:
                each += size_of(call.weight) // shape_of(call.weight)[call.roles.channel_axis]
            work += size_of(node) * each
    return work
