"""Reductions along axes."""

from functools import partial
from typing import Any

from torch import fx

from edgequant._torch import aten

from .nodes import arguments, is_float, shape_of
from .record import Attrs, Op, Range


def _axes(_: fx.Node, x: fx.Node, axes: Any = None, *rest: Any) -> Attrs:
    rank = len(shape_of(x))
    axes = [axes] if isinstance(axes, int) else axes if isinstance(axes, list | tuple) and axes else range(rank)
    return {"axes": tuple(sorted(axis % rank for axis in axes if rank))}


def _of_floats(node: fx.Node) -> bool:
    return is_float(node.all_input_nodes[0])


def _over_an_image(node: fx.Node) -> bool:
    return len(shape_of(node.all_input_nodes[0])) == 4 and _axes(node, *arguments(node))["axes"] == (2, 3)


_linear = partial(Op, along=lambda call: call.attrs["axes"], averages=True, commutes=True, rescales=max)
_extreme = partial(Op, range=Range.SHARED, monotone=True, reads_extremes=True)

GLOBAL_POOL = _linear("global_pool", kind="mean", divides=True)
GLOBAL_POOL.spelled(aten.mean.dim, when=_over_an_image)(_axes)
_linear("mean", divides=True).spelled(aten.mean.dim, aten.mean.default, when=_of_floats)(_axes)
_linear("sum").spelled(aten.sum.dim_IntList, aten.sum.default, when=_of_floats)(_axes)
_extreme("reduce_max", ignores=(-1, 0.0)).spelled(aten.amax.default, aten.max.default, when=_of_floats)(_axes)
_extreme("reduce_min", ignores=(1, 0.0)).spelled(aten.amin.default, aten.min.default, when=_of_floats)(_axes)
ARGMAX = Op("argmax", ignores=(-1, 0.0), reads_extremes=True, decides=True)
ARGMAX.spelled(aten.argmax.default, when=lambda node: _of_floats(node) and arguments(node)[1] is not None)(_axes)
