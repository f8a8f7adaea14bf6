"""Outputs that are joined from parts, as a detector's boxes and scores are."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import fx

from edgequant._build.manifest import Join
from edgequant._capture import Captured
from edgequant._capture.edits import insert, tidy
from edgequant._capture.marks import widen
from edgequant._errors import Error
from edgequant._ops import Call, Layout, is_float, read, shape_of
from edgequant._torch import aten

from .channels import axis_after

Tree = fx.Node | tuple[int, list["Tree"]]  # Or the axis, from the end, along which some are joined.
_MOST_RATIO, _DEAD_RATIO = 16.0, 1e6  # Beyond the first, the smallest part would keep under 4 of 8 bits.


def widen_joined_outputs(graph: fx.Graph, observed: Mapping[fx.Node, tuple[float, float]]) -> bool:
    """Mark the way from the parts to an output, where they differ much in range. Whether any did."""
    found = False
    for output in filter(is_float, graph.output_node().all_input_nodes):
        way = list(_joining(output))
        parts = [x for node in way for x in node.all_input_nodes if x not in way and x in observed]
        peaks = [max(map(abs, observed[part])) for part in parts]
        if any(_MOST_RATIO * peak < max(peaks) < _DEAD_RATIO * peak for peak in peaks):
            widen(way, "an output joins parts of very different range", ports="outputs")
            found = True
    return found


def _joining(node: fx.Node) -> Iterator[fx.Node]:
    """The concatenations that make up the node's value, and what rearranges their results."""
    if (call := read(node)) and (call.op.joins or call.op.rearranges):
        before = [each for operand in call.inputs for each in _joining(operand)]
        yield from [*before, node] if before or call.op.joins else ()


def with_split_outputs(captured: Captured) -> Captured:
    """Each part becomes an output, and `joins` says how they make up the model's own."""
    end: Any = captured.module.graph.output_node()
    trees = [_split(node) for node in end.args[0]]
    if all(isinstance(tree, fx.Node) for tree in trees):
        raise Error("No output of the model is a concatenation, so split_outputs would do nothing.")
    names = [
        name if isinstance(tree, fx.Node) else f"{name}_part_{index}"
        for name, tree in zip(captured.output_names, trees, strict=True)
        for index, _ in enumerate(_leaves(tree))
    ]
    end.args, numbers = (tuple(leaf for tree in trees for leaf in _leaves(tree)),), itertools.count()
    tidy(captured.module)

    def described(tree: Tree) -> int | Join:
        return next(numbers) if isinstance(tree, fx.Node) else Join(tree[0], tuple(map(described, tree[1])))

    return replace(captured, output_names=tuple(names), joins=tuple(map(described, trees)))


def _leaves(tree: Tree) -> list[fx.Node]:
    return [tree] if isinstance(tree, fx.Node) else [leaf for branch in tree[1] for leaf in _leaves(branch)]


def _axes(tree: Tree) -> set[int]:
    return set() if isinstance(tree, fx.Node) else {tree[0]}.union(*map(_axes, tree[1]))


def _split(node: fx.Node) -> Tree:
    call = read(node)
    if call and call.op.joins:
        return call.attrs["axis"] - len(shape_of(node)), list(map(_split, call.inputs))
    if not call or call.op.layout not in (Layout.RESHAPE, Layout.TRANSPOSE):
        return node
    tree = _split(call.inputs[0])
    moved = {axis: after for axis in _axes(tree) if (after := axis_after(call, call.inputs[0], axis)) is not None}
    return _mapped(tree, moved, _mover(call, moved)) if moved and len(moved) == len(_axes(tree)) else node


def _mapped(tree: Tree, axes: Mapping[int, int], move: Callable[[fx.Node], fx.Node]) -> Tree:
    return move(tree) if isinstance(tree, fx.Node) else (axes[tree[0]], [_mapped(each, axes, move) for each in tree[1]])


def _mover(call: Call, axes: Mapping[int, int]) -> Callable[[fx.Node], fx.Node]:
    def move(part: fx.Node) -> fx.Node:
        shape = list(shape_of(call.node))
        for before, after in axes.items():
            shape[after] = shape_of(part)[before]
        order = call.attrs.get("permutation")
        target, argument = (aten.permute.default, list(order)) if order else (aten.reshape.default, shape)
        node = insert(call.node, target, part, argument)
        node.meta["val"] = target(part.meta["val"], argument)
        return node

    return move
