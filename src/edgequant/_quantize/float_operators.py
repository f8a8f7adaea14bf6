"""Which operators capture leaves as they are, for a target that runs in float whatever it has no integer kernel for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from edgequant._capture.decompositions import decomposition_of
from edgequant._ops import read
from edgequant._targets import Target
from edgequant._torch import pytree, schema_of

from .selection import Selection

# These vanish, fold into a neighbour, or hide a weight.
_ALWAYS_REWRITTEN = {
    *("clone", "contiguous", "alias", "detach", "lift_fresh_copy", "dropout", "feature_dropout"),
    *("batch_norm", "_native_batch_norm_legit_no_training", "convolution", "addmm"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}


def runs_float(target: Target) -> bool:
    """Whether the target runs any ATen operator, so that none need be refused."""
    return target.quantizes is not None


def keep_for(target: Target, selection: Selection | None = None) -> Callable[[fx.Node], bool]:
    """The `keep` of `canonicalize`. Without a selection, it is for a graph that is already quantized."""

    def keep(node: Any) -> bool:
        name = operator_name(node)
        if not runs_float(target) or name in _ALWAYS_REWRITTEN:
            return False
        precision = selection.choose(node)[0] if selection else None
        if precision is None or precision.dynamic or name in target.keeps_whole or not gives_floats(node):
            return True
        rule = decomposition_of(node, training=False) if schema_of(node.target) else None
        if rule is None:
            return False
        # Attention is worth opening only for its products. Other rules are written for fixed sizes.
        is_futile = name == "scaled_dot_product_attention" and "matmul" not in (target.quantizes or ())
        return rule.wide or is_futile or (_has_symbolic_sizes(node) and read(node) is None)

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
