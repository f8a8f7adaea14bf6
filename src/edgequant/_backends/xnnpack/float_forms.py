"""Float operators in forms that XNNPACK takes, also with dynamic sizes. Each that it leaves cuts a delegate in two."""

from typing import Any

import torch
from torch import fx

from edgequant._backends.executorch.clusters import store
from edgequant._capture.edits import insert, rewrite, substitute
from edgequant._capture.spelling import is_quantization
from edgequant._ops import Layout, arguments, dtype_of, is_float, read, shape_of
from edgequant._torch import aten

_CASTS = (aten.to.dtype, aten.to.dtype_layout, aten.to.device)
_WIDEST_SHUFFLE = 128  # Beyond this, the product takes longer than the cut.


def respell_floats(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    rewrite(graph, _respell)


def _respell(node: Any) -> None:
    if not is_float(node) or any(map(is_quantization, (*node.all_input_nodes, *node.users))):
        return
    call, shape = read(node), shape_of(node)
    dynamic_axes = sum(not isinstance(size, int) for size in shape)
    if node.target in _CASTS and dtype_of(node.args[0]) == dtype_of(node):
        substitute(node, node.args[0])
    elif call and call.op.layout is Layout.RESHAPE and dynamic_axes == 1:
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        substitute(node, insert(node, aten.reshape.default, call.inputs[0], sizes, like=node))
    elif found := _mean_of_rows(node) or (dynamic_axes and _shuffle(node)):
        x, matrix = found
        substitute(node, insert(node, aten.linear.default, x, store(node, matrix), like=node))


def _mean_of_rows(node: fx.Node) -> tuple[fx.Node, torch.Tensor] | None:
    """The operand and a weight that gives the same."""
    if node.target is not aten.mean.dim:
        return None
    x, axes, keeps_axis, _ = arguments(node)
    *others, width = shape_of(x) or (None,)
    is_last = axes in ([-1], [len(others)]) and keeps_axis and isinstance(width, int)
    return (x, torch.full((1, width), 1 / width)) if is_last and others and dtype_of(x) == torch.float32 else None  # type: ignore[arg-type, operator]


def _shuffle(node: Any) -> tuple[fx.Node, torch.Tensor] | None:
    """Likewise, for pieces of one tensor's last axis, some negated, that are joined again, as in a rotary embedding."""
    if node.target is not aten.cat.default or arguments(node)[1] not in (-1, len(shape_of(node)) - 1):
        return None
    sources, rows = set(), []
    for part in node.args[0]:
        sign, part = (-1, part.args[0]) if part.target is aten.neg.default else (1, part)
        if part.target is not aten.slice.Tensor or len(part.all_input_nodes) > 1:
            return None
        x, axis, *bounds = arguments(part)
        width = shape_of(x)[-1]
        if axis not in (-1, len(shape_of(x)) - 1) or not isinstance(width, int) or width > _WIDEST_SHUFFLE:
            return None
        sources.add(x)
        rows.append(sign * torch.eye(width)[slice(*bounds)])
    turns = any(row.min() < 0 for row in rows)  # Other joins may hold a mask's infinities.
    return (sources.pop(), torch.cat(rows)) if turns and len(sources) == 1 and dtype_of(node) == torch.float32 else None
