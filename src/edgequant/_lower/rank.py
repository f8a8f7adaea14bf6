"""Most kernels stop at four axes, so neighbouring axes that a node treats alike are merged."""

import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace

from edgequant._ir import Builder, Node, Tensor, kind_of

_MOST_AXES = 4
Runs = list[list[int]]


def reduce_rank(builder: Builder, node: Node) -> Tensor | None:
    if node.output.rank <= _MOST_AXES or node.kind == "reshape":
        return None
    if node.kind == "transpose":
        return _transpose(builder, node)
    runs = [list(axes) for _, axes in itertools.groupby(range(node.output.rank), _treatment(node))]
    if len(runs) == node.output.rank:
        return None
    inputs = [builder.reshape(x, _merged(x, runs)) if x.rank == node.output.rank else x for x in node.inputs]
    output = replace(node.output, shape=_merged(node.output, runs))
    builder.put(node.but(*inputs, output=output, **_merged_attrs(node, runs, output)))
    return builder.reshape(output, node.output.shape, node.output)


def _merged(tensor: Tensor, runs: Runs) -> tuple[int, ...]:
    return tuple(math.prod(tensor.shape[axis] for axis in run) for run in runs)


def _treatment(node: Node) -> Callable[[int], Hashable]:
    """Axes with equal keys may merge."""
    rank, x, kind = node.output.rank, node.inputs[0], kind_of(node.kind)
    alone = [node.attrs.get("axis"), *range(rank - kind.inner_axes, rank)]
    if "ranges" in node.attrs or "widths" in node.attrs:
        alone = [axis for axis in range(rank) if x.shape[axis] != node.output.shape[axis]]
    broadcasting = node.inputs if kind.same_rank else ()

    def key(axis: int) -> Hashable:
        if axis in alone:
            return axis
        if not kind.one_axis and x.shape[axis] == node.output.shape[axis] == 1 and axis + 1 < rank:
            return key(axis + 1) if axis + 1 not in alone else None
        return axis in node.attrs.get("axes", ()), tuple(t.shape[axis] == 1 for t in broadcasting)

    return key


def _merged_attrs(node: Node, runs: Runs, output: Tensor) -> dict:
    attrs, place = node.attrs, {axis: index for index, run in enumerate(runs) for axis in run}
    if "axis" in attrs:
        return {"axis": place[attrs["axis"]]}
    if "axes" in attrs:
        real = [axis for axis in attrs["axes"] if node.inputs[0].shape[axis] > 1]
        return {
            "axes": tuple(sorted({place[axis] for axis in real or attrs["axes"][:1] * kind_of(node.kind).one_axis}))
        }
    if "ranges" in attrs:
        kept = zip(runs, output.shape, strict=True)
        return {"ranges": tuple(attrs["ranges"][run[0]] if len(run) == 1 else range(size) for run, size in kept)}
    return {"widths": tuple(attrs["widths"][run[0]] for run in runs)} if "widths" in attrs else {}


def _transpose(builder: Builder, node: Node) -> Tensor | None:
    x = node.inputs[0]
    runs: list[list[int]] = []
    real = [axis for axis, size in enumerate(x.shape) if size != 1]
    for axis in (axis for axis in node.attrs["permutation"] if axis in real):
        if runs and real.index(axis) == real.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    if len(runs) == x.rank:
        return None
    stored = sorted(runs)
    moved = builder.transpose(builder.reshape(x, _merged(x, stored)), [stored.index(run) for run in runs])
    return builder.reshape(moved, node.output.shape, node.output)
