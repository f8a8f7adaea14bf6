"""In-place operators become their functional twins."""

import operator
from typing import Any

from torch import fx

from edgequant._torch import aten, same_overload, schema_of

from .edits import mutates

# These give back their argument itself in eval mode, though their schemas do not say so.
_PASS_THROUGH = (aten.dropout.default, aten.feature_dropout.default, aten.type_as.default, operator.getitem)


def remove_mutation(graph: fx.Graph) -> list[fx.Node]:
    """Returns the in-place nodes that remain: those whose effect is seen through a view, or on a stored tensor."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    mutations = [node for node in graph.nodes if mutates(node)]
    twins = {node: twin for node in mutations if (twin := _twin(node)) and _is_private(node, position)}
    for node, twin in twins.items():
        written: Any = node.args[0]
        written.replace_all_uses_with(node, lambda user, after=position[node]: position[user] > after)
        node.target = twin
    return [node for node in mutations if node not in twins]


def written_root(node: fx.Node) -> fx.Node:
    """The tensor that owns the memory which an in-place node writes."""
    root = node.all_input_nodes[0]
    while _aliases(root):
        root = root.all_input_nodes[0]
    return root


def _twin(node: Any) -> Any:
    name = node.target.overloadpacket.__name__
    name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    twin = same_overload(node.target, getattr(aten, name, None))
    return None if twin is None or schema_of(twin).is_mutable else twin


def _aliases(node: fx.Node) -> bool:
    schema = schema_of(node.target)
    return node.target in _PASS_THROUGH or bool(schema and schema.returns and schema.returns[0].alias_info)


def _is_private(node: fx.Node, position: dict[fx.Node, int]) -> bool:
    """Whether only the written tensor itself shows the write."""
    child, tensor = node, node.all_input_nodes[0]
    while True:
        for user in tensor.users:
            is_later = position[user] > position[node] and child is not node
            if user is not child and (is_later or (_aliases(user) and position[user] < position[node])):
                return False
        if not _aliases(tensor) or mutates(tensor):
            return tensor.op != "get_attr"
        child, tensor = tensor, tensor.all_input_nodes[0]
