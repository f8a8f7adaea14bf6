"""In-place operators become their functional twins."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from edgequant._torch import aten, pytree, same_overload, schema_of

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


@contextmanager
def assignments_as_writes(model: nn.Module) -> Iterator[None]:
    """Export sees a new value that is assigned to a buffer only in the outermost module. A write it sees anywhere."""
    held: list[tuple[nn.Module, str, Tensor]] = []

    def note(*_: Any) -> None:
        inner = (part for part in model.modules() if part is not model)
        held[:] = [
            (part, *each) for part in inner for each in part.named_buffers(recurse=False, remove_duplicate=False)
        ]

    def write(_: nn.Module, __: Any, result: Any) -> Any:
        now = [(part, name, old, getattr(part, name)) for part, name, old in held]
        assigned = [(part, name, old, new.clone()) for part, name, old, new in now if _is_new_value(new, old)]
        result = pytree.tree_map_only(Tensor, torch.clone, result) if assigned else result  # It may be an old value.
        for part, name, old, new in assigned:
            setattr(part, name, old.copy_(new))
        return result

    with model.register_forward_pre_hook(note), model.register_forward_hook(write):
        yield


def _is_new_value(new: Any, old: Tensor) -> bool:
    return isinstance(new, Tensor) and new is not old and new.shape == old.shape
