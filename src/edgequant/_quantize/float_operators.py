"""Which operators capture leaves as they are, for a target that runs in float whatever it has no integer kernel for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from edgequant._capture.decompositions import decomposition_of, is_always_rewritten, touches_complex
from edgequant._ops import read
from edgequant._targets import Target
from edgequant._torch import pytree

from .selection import Selection


def runs_float(target: Target) -> bool:
    """Whether the target runs any ATen operator, so that none need be refused."""
    return target.quantizes is not None


def keep_for(target: Target, selection: Selection | None = None) -> Callable[[fx.Node], bool]:
    """The `keep` of `canonicalize`. Without a selection, it is for a graph that is already quantized."""

    def keep(node: Any) -> bool:
        if not runs_float(target) or is_always_rewritten(node) or touches_complex(node):
            return False
        precision = selection.choose(node)[0] if selection else None
        if (
            precision is None
            or precision.dynamic
            or operator_name(node) in target.keeps_whole
            or not gives_floats(node)
        ):
            return True
        if (rule := decomposition_of(node, training=False)) is None:
            return False
        is_futile = bool(rule.needs) and rule.needs not in (target.quantizes or ())
        # Rules are written for fixed sizes.
        return bool(rule.wide) or is_futile or (_has_symbolic_sizes(node) and read(node) is None)

    return keep


def operator_name(node: fx.Node) -> str:
    """Its ATen name, without the overload."""
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", str(node.target))


def _values(node: fx.Node) -> list[Any]:
    return pytree.tree_leaves(node.meta.get("val"))


def gives_floats(node: fx.Node) -> bool:
    return any(isinstance(value, torch.Tensor) and value.is_floating_point() for value in _values(node))


def _has_symbolic_sizes(node: fx.Node) -> bool:
    values = [value for each in (node, *node.all_input_nodes) for value in _values(each)]
    return any(isinstance(size, torch.SymInt) for value in values for size in getattr(value, "shape", [value]))
