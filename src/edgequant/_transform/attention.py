"""What a softmax needs of the operators around it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from edgequant._capture.edits import add_constant, constant_value, replace_with
from edgequant._capture.marks import widen
from edgequant._ops import Layout, Op, Range, is_float, read, shape_of
from edgequant._torch import is_erased

# A score this far down weighs nothing, and an integer addition can still hold it beside the real scores.
MASK_FILL = -256.0
_MASKED_BELOW = -64.0
# With more keys than this, attention weights get too small for steps of 1/256.
_KEYS_AT_8_BITS = 16


def _softmaxes(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if (call := read(node)) and call.op.weighs]


def _score_path(softmax: fx.Node) -> Iterator[fx.Node]:
    """The elementwise operators and data movers that lead to a softmax, and what they read."""
    pending, seen = list(softmax.all_input_nodes), set()
    while pending:
        node = pending.pop()
        if node in seen or not is_float(node):
            continue
        seen.add(node)
        call = read(node)
        if call and (call.op.range is Range.SHARED or call.op.signs or call.op.multiplies):
            pending += call.inputs
        yield node


def soften_masks(graph: fx.Graph, keep: Callable[[fx.Node], bool]) -> None:
    """Infinite and huge fills would take the whole integer range. Replace them with one that does the same job."""
    for softmax in _softmaxes(graph):
        for node in [] if keep(softmax) else list(_score_path(softmax)):
            call = read(node)
            if call and call.weight is None and not is_erased(node):
                for operand in call.inputs:
                    if operand.op == "get_attr" and is_float(operand) and not is_erased(node):
                        _soften(node, call.op, operand)


def _soften(node: fx.Node, op: Op, constant: fx.Node) -> None:
    value = constant_value(constant)
    masked = value < _MASKED_BELOW
    if op.signs == (1, 1) and masked.any() and value.numel() > 1:
        # Selecting leaves the addition with only the finite part, such as a position bias, at its own fine scale.
        scores: Any = node.args[node.args[0] is constant]
        finite = value.masked_fill(masked, 0)
        constants = [
            add_constant(node, each) for each in (masked, torch.tensor(MASK_FILL), finite)[: 2 + bool(finite.any())]
        ]
        replace_with(node, lambda x, mask, fill, *bias: torch.where(mask, fill, sum(bias, x)), scores, *constants)
    elif (value.abs() >= 1e4).any():
        huge = value.abs() >= 1e4
        node.replace_input_with(constant, add_constant(node, torch.where(huge, -MASK_FILL * value.sign(), value)))


def widen_attention(graph: fx.Graph) -> None:
    """Mark a long softmax whose weights go into a sum, with its scores and that sum."""
    for softmax in _softmaxes(graph):
        keys = shape_of(softmax)[softmax.args[1]] if shape_of(softmax) else 1  # type: ignore[index]
        after = list(_up_to_sums(softmax))
        if isinstance(keys, int) and keys > _KEYS_AT_8_BITS and after:
            before = [node for node in _score_path(softmax) if node.op == "call_function"]
            widen((*before, softmax, *after), "attention's weights are too small for 8 bits")


def _up_to_sums(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        call = read(user)
        if call and (call.op.layout is Layout.MATRIX or call.op.averages):
            yield user
        elif call and (call.op.range is Range.SHARED or call.op.multiplies) and (rest := list(_up_to_sums(user))):
            yield from (user, *rest)
