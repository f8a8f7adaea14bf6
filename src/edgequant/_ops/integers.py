"""Masks and plain integers."""

from typing import Any

import torch
from torch import fx

from edgequant._numerics import QParams
from edgequant._torch import aten

from .nodes import dtype_of, is_float
from .record import Attrs, Op, Range

RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")


@Op("compare", Range.SHARED).spelled(*(getattr(aten, relation).Tensor for relation in RELATIONS))
def _compare(node: Any, *_: Any) -> Attrs:
    return {"relation": node.target.overloadpacket.__name__}


Op("logical_and").plainly(aten.logical_and.default)
Op("logical_or").plainly(aten.logical_or.default)
Op("logical_not").plainly(aten.logical_not.default)
Op("select", Range.SHARED, chooses=True, masks=True, monotone=True).plainly(aten.where.self)


def _centres_bytes(node: Any) -> bool:
    return is_float(node) and node.args[0].op == "placeholder" and dtype_of(node.args[0]) in (torch.uint8, torch.int8)


@Op("from_bytes", kind="cast", casts=True).spelled(aten.sub.Scalar, when=_centres_bytes)
def _from_bytes(_: fx.Node, x: fx.Node, zero: float, *rest: Any) -> Attrs:
    return {"grid": QParams.of(1.0, int(zero), str(dtype_of(x)).removeprefix("torch."))}


@Op("cast", casts=True).spelled(aten._to_copy.default)
def _cast(*_: Any) -> Attrs:
    """Floats have been made whole before."""
    return {}


def _truncates_integers(node: Any) -> bool:
    is_alike = isinstance(node.args[1], fx.Node) and dtype_of(node.args[0]) == dtype_of(node.args[1])
    return is_alike and not is_float(node) and node.kwargs.get("rounding_mode") == "trunc"


Op("quotient").spelled(aten.div.Tensor_mode, when=_truncates_integers)(lambda *_: {})
