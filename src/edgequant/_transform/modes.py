"""Batch norm and dropout: the operators that differ between training and inference."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from edgequant._capture.decompositions.normalization import batch_norm
from edgequant._capture.edits import constant_value, insert, mutates, replace_with, set_constant, substitute
from edgequant._capture.mutation import written_root
from edgequant._ops import arguments, shape_of
from edgequant._torch import aten

from .folds import depthwise, has_statistics, layer_before

_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
# Batch norm as a decomposed program spells it, and whether that spelling has a `training` argument.
_FUNCTIONAL_NORMS = {
    aten._native_batch_norm_legit_no_training.default: False,
    aten._native_batch_norm_legit_functional.default: True,
    aten._native_batch_norm_legit.default: True,
}


def is_dropout(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _DROPOUTS


def mode_position(node: fx.Node) -> int | None:
    """Which argument says whether the operator is training, if it can do without."""
    return 2 if is_dropout(node) else 5 if has_statistics(node) else None


def plain_norms(graph: fx.Graph) -> None:
    """Spell every batch norm as `batch_norm`, which updates its own statistics, and drop the count of its batches."""
    for node in list(graph.nodes):
        if node.target in _FUNCTIONAL_NORMS and node.users:
            _respell(node)
    for node in reversed(graph.nodes):
        if mutates(node) and not node.users and str(written_root(node).target).endswith("num_batches_tracked"):
            graph.erase_node(node)


def _respell(node: Any) -> None:
    given = arguments(node)
    given = given if _FUNCTIONAL_NORMS[node.target] else [*given[:5], False, *given[5:]]
    norm = insert(node, aten.batch_norm.default, *given, False)
    norm.meta["val"] = node.meta["val"][0]
    for item in list(node.users):
        for write in [user for user in item.users if user.target is aten.copy_.default and item.args[1] > 2]:
            substitute(write, write.args[0])
    substitute(node, [norm, *given[3:5], *given[3:5]])


def to_inference(graph: fx.Graph) -> None:
    """Whatever mode the graph was exported in, it becomes what `eval()` would have given."""
    for node in list(graph.nodes):
        if is_dropout(node):
            substitute(node, node.args[0])
        elif has_statistics(node):
            node.update_arg(5, False)


def give_norms_a_layer(graph: fx.Graph) -> None:
    """Put before each batch norm a layer with a bias, which it can fold into once it is trained."""
    for norm in [node for node in graph.nodes if has_statistics(node)]:
        source: Any = norm.args[0]
        zeros = torch.zeros_like(constant_value(arguments(norm)[3]))
        call = layer_before(norm)
        if call and call.roles.bias is None:
            replace_with(source, lambda x, weight: F.linear(x, weight.t()), *call.inputs, call.weight)
            call = layer_before(norm)
        if call and call.roles.bias is not None:
            if call.bias is None:
                set_constant(call.node, call.roles.bias, zeros, "bias")
        elif len(shape_of(norm)) in (3, 4):
            norm.replace_input_with(source, depthwise(source, norm, zeros + 1, zeros))
        else:  # It stays a multiplication and an addition, whose terms are trained on fixed statistics.
            replace_with(norm, batch_norm, *arguments(norm)[:5], False, *arguments(norm)[6:])
