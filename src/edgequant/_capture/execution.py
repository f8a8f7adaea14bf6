"""Running a graph on many samples at once, whatever batch size its shapes were exported with.

A value that depends on the inputs carries one extra leading axis, with an entry for each run of the graph.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from edgequant._torch import aten, pytree

from .edits import constant_value

Visitor = Callable[[fx.Node, torch.Tensor], torch.Tensor | None]

# The first axis of these is a batch already, and they are much faster on channels-last memory.
_ON_IMAGES = (
    *(aten.conv2d.default, aten.conv2d.padding),
    *(aten.max_pool2d.default, aten.avg_pool2d.default, aten.adaptive_avg_pool2d.default),
)
_UNBATCHED = (aten.adaptive_avg_pool1d.default, aten.scaled_dot_product_attention.default, aten.sym_size.int)
_VIEWS = (aten.view.default, aten._unsafe_view.default)  # They fail on such memory.


def run_node(node: Any, stacked: Mapping[fx.Node, Any], device: torch.device | str = "cpu") -> Any:
    """One node's stacked result, from the stacked values of those of its operands that are not constants."""
    varying = [operand for operand in node.all_input_nodes if operand in stacked]

    def call(*values: Any) -> Any:
        known = dict(zip(varying, values, strict=True))
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), lambda n: known[n] if n in known else constant_value(n).to(device)
        )
        return (aten.reshape.default if node.target in _VIEWS else node.target)(*args, **kwargs)

    first = stacked[varying[0]]
    if node.target in _ON_IMAGES and varying == [node.args[0]] and first.ndim == 5:
        return call(first.flatten(0, 1).contiguous(memory_format=torch.channels_last)).unflatten(0, first.shape[:2])
    operands = [stacked[operand] for operand in varying]
    count = len(pytree.tree_leaves(first)[0])
    # One run needs no batching, and only ATen's operators have rules for it, though not all.
    has_rule = getattr(node.target, "namespace", None) == "aten" and node.target not in _UNBATCHED
    if count > 1 and has_rule and not any(isinstance(operand, np.ndarray) for operand in operands):
        return torch.vmap(call)(*operands)
    results = [call(*pytree.tree_map(operator.itemgetter(run), operands)) for run in range(count)]
    return pytree.tree_map(_stack, *results)


def _stack(*values: Any) -> Any:
    if not isinstance(values[0], torch.Tensor):  # A size, in a graph with dynamic shapes.
        return np.array(values, object)
    return values[0][None] if len(values) == 1 else torch.stack(values)


@torch.no_grad()
def run_stacked(
    module: fx.GraphModule, inputs: Sequence[torch.Tensor], visit: Visitor | None = None
) -> list[torch.Tensor]:
    """The stacked outputs. `visit` sees each stacked tensor, and may return another to go on with in its place."""
    nodes = list(module.graph.nodes)
    last_use = {operand: node for node in nodes for operand in node.all_input_nodes}
    feed, device = iter(inputs), inputs[0].device
    values: dict[fx.Node, Any] = {}
    for node in nodes[:-1]:
        if node.op == "placeholder":
            values[node] = next(feed)
        elif any(operand in values for operand in node.all_input_nodes):
            values[node] = run_node(node, values, device)
        else:
            continue
        if visit and isinstance(values[node], torch.Tensor) and (other := visit(node, values[node])) is not None:
            values[node] = other
        for operand in node.all_input_nodes:
            if last_use[operand] is node:
                values.pop(operand, None)

    def result(node: fx.Node) -> torch.Tensor:
        return values[node] if node in values else torch.stack([constant_value(node).to(device)] * len(inputs[0]))

    return [result(node) for node in nodes[-1].args[0]]
