"""Reductions along axes."""

from typing import Any

import torch
from torch import fx

from .nodes import arguments, is_float, shape_of
from .record import Attrs, Op, Range

aten: Any = torch.ops.aten


def _axes(_: fx.Node, x: fx.Node, axes: Any = None, *rest: Any) -> Attrs:
    rank = len(shape_of(x))
    axes = [axes] if isinstance(axes, int) else axes if isinstance(axes, list | tuple) and axes else range(rank)
    return {"axes": tuple(sorted(axis % rank for axis in axes if rank))}


def _of_floats(node: fx.Node) -> bool:
    return is_float(node.all_input_nodes[0])


def _over_an_image(node: fx.Node) -> bool:
    return len(shape_of(node.all_input_nodes[0])) == 4 and _axes(node, *arguments(node))["axes"] == (2, 3)


GLOBAL_POOL = Op("global_pool", commutes=True, kind="mean")
GLOBAL_POOL.spelled(aten.mean.dim, when=_over_an_image)(_axes)
Op("mean", commutes=True).spelled(aten.mean.dim, aten.mean.default, when=_of_floats)(_axes)
Op("sum", commutes=True).spelled(aten.sum.dim_IntList, aten.sum.default, when=_of_floats)(_axes)
Op("reduce_max", Range.SHARED, monotone=True).spelled(aten.amax.default, aten.max.default, when=_of_floats)(_axes)
Op("reduce_min", Range.SHARED, monotone=True).spelled(aten.amin.default, aten.min.default, when=_of_floats)(_axes)
Op("argmax").spelled(aten.argmax.default, when=lambda node: _of_floats(node) and arguments(node)[1] is not None)(_axes)
