"""Operators that rearrange values and change none, in every spelling that a user's graph may hold."""

import operator

import torch
from torch import fx

from edgequant._quantize.qdq import operator_of, value_of

_NAMES = (
    *("view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "numpy_T", "mT", "movedim", "moveaxis", "swapaxes", "swapdims", "flip", "roll"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "cat", "concat", "concatenate", "stack", "getitem"),
    *("slice", "select", "narrow", "index", "index_select", "split", "split_with_sizes", "chunk", "unbind"),
    *("clone", "contiguous", "alias", "detach", "expand", "expand_as", "repeat", "tile", "_clone_dim_order"),
    *("to", "_to", "_to_dim_order"),
)


def moved_from(node: fx.Node) -> list[fx.Node]:
    """The nodes whose values `node` passes on unchanged; empty if it computes."""
    if not _moves(node):
        return []
    first = [*node.args, *node.kwargs.values()][0]
    sources = [item for item in (first if isinstance(first, list | tuple) else [first]) if isinstance(item, fx.Node)]
    return sources if all(_keeps_values(source, node) for source in sources) else []


def _moves(node: fx.Node) -> bool:
    op = operator_of(node)
    op = getattr(op, "overloadpacket", op)
    if op is torch.ops.aten.dropout:
        return not node.kwargs.get("train", node.args[-1])
    if op is torch.nn.functional.dropout:
        return not node.kwargs.get("training", True)
    name = str(node.target) if node.op == "call_method" else getattr(op, "__name__", "")
    spaces = torch.ops.aten, torch.ops.dim_order_ops, torch, operator
    is_theirs = op is None or any(getattr(space, name, None) is op for space in spaces)
    return name.removesuffix("_copy") in _NAMES and is_theirs


def _keeps_values(source: fx.Node, node: fx.Node) -> bool:
    """A cast to integers rounds, and a view as another type reinterprets the bits."""
    before, after = value_of(source), value_of(node)
    if not (isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)) or before.dtype == after.dtype:
        return True
    return after.is_floating_point() and operator_of(node) is not torch.ops.aten.view.dtype
