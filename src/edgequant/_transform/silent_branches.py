"""A branch whose last layer is all zeros adds nothing, as a block that was initialized so and never trained."""

from torch import fx

from edgequant._capture.edits import constant_value, substitute, tidy
from edgequant._ops import Weighted, is_constant, module_of, read, shape_of


def remove_silent_branches(module: fx.GraphModule) -> list[str]:
    """Gives the modules that went."""
    sums = [node for node in module.graph.nodes if _beside_silence(node)]
    if not sums:
        return []
    before = [module_of(node) for node in module.graph.nodes if node.op == "call_function"]
    for node in sums:
        substitute(node, _beside_silence(node))  # Asked anew, since its operand may be a sum that just went.
    tidy(module)
    left = {module_of(node) for node in module.graph.nodes}
    return [name for name in dict.fromkeys(before) if name not in left]


def _beside_silence(node: fx.Node) -> fx.Node | None:
    """If the node adds a silent branch to a tensor: that tensor."""
    if (call := read(node)) and call.op.signs == (1, 1):
        for branch, rest in (call.inputs, call.inputs[::-1]):
            if _is_silent(branch) and shape_of(rest) == shape_of(node) and not is_constant(rest):
                return rest
    return None


def _is_silent(node: fx.Node) -> bool:
    if not (isinstance(call := read(node), Weighted) and call.is_stored):
        return False
    return not any(constant_value(x).any() for x in (call.weight, call.bias) if x)
