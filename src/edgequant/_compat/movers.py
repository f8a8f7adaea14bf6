"""Operators that rearrange values and change none, in every spelling that a user's graph may hold."""

import operator

import torch
from torch import fx

from edgequant._quantize.qdq import operator_of, value_of

_RESHAPES = ("view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
_REORDERS = (
    "permute",
    "transpose",
    "t",
    "numpy_T",
    "mT",
    "movedim",
    "moveaxis",
    "swapaxes",
    "swapdims",
    "flip",
    "roll",
)
_SHUFFLES = ("pixel_shuffle", "pixel_unshuffle", "channel_shuffle")
_PARTS = ("slice", "select", "narrow", "index", "index_select", "split", "split_with_sizes", "chunk", "unbind")
_COPIES = ("clone", "contiguous", "alias", "detach", "expand", "expand_as", "repeat", "tile", "_clone_dim_order")
_CASTS = ("to", "_to_copy", "_to_dim_order_copy")
_JOINS = ("cat", "concat", "concatenate", "stack")
_NAMES = (*_RESHAPES, *_REORDERS, *_SHUFFLES, *_PARTS, *_COPIES, *_CASTS, *_JOINS)


class Movers:
    """Made for each search, because ExecuTorch registers its dim-order operators only when it is imported."""

    def __init__(self) -> None:
        spaces = (torch.ops.aten, torch.ops.dim_order_ops, torch)
        spellings = [name + suffix for name in _NAMES for suffix in ("", "_copy")]
        self._operators = {getattr(space, name) for space in spaces for name in spellings if hasattr(space, name)}
        self._operators.add(operator.getitem)

    def sources(self, node: fx.Node) -> list[fx.Node]:
        """The nodes whose values `node` passes on unchanged; empty if it computes."""
        if not self._moves(node):
            return []
        first = [*node.args, *node.kwargs.values()][0]
        sources = [
            item for item in (first if isinstance(first, list | tuple) else [first]) if isinstance(item, fx.Node)
        ]
        return sources if all(_keeps_values(source, node) for source in sources) else []

    def _moves(self, node: fx.Node) -> bool:
        if node.op == "call_method":
            return node.target in _NAMES
        op = operator_of(node)
        op = getattr(op, "overloadpacket", op)
        if op is torch.ops.aten.dropout:
            return not node.kwargs.get("train", node.args[-1])
        if op is torch.nn.functional.dropout:
            return not node.kwargs.get("training", True)
        return op in self._operators


def _keeps_values(source: fx.Node, node: fx.Node) -> bool:
    """A cast to integers rounds, and a view as another type reinterprets the bits."""
    before, after = value_of(source), value_of(node)
    if not (isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor)) or before.dtype == after.dtype:
        return True
    return after.is_floating_point() and operator_of(node) is not torch.ops.aten.view.dtype
