"""Masks and plain integers."""

from typing import Any

from torch import fx

from edgequant._torch import aten

from .nodes import is_float
from .record import Attrs, Op, Range, Unsupported

RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")


@Op("compare", Range.SHARED).spelled(*(getattr(aten, relation).Tensor for relation in RELATIONS))
def _compare(node: Any, *_: Any) -> Attrs:
    return {"relation": node.target.overloadpacket.__name__}


Op("logical_and").plainly(aten.logical_and.default)
Op("logical_or").plainly(aten.logical_or.default)
Op("logical_not").plainly(aten.logical_not.default)
Op("select", Range.SHARED, chooses=True, masks=True, monotone=True).plainly(aten.where.self)


@Op("cast").spelled(aten._to_copy.default)
def _cast(_: fx.Node, x: fx.Node, *options: Any) -> Attrs:
    if is_float(x):
        raise Unsupported("it turns floats into another type")
    return {}
