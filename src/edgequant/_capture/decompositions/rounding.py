"""Quotients that are rounded, remainders, and casts to integers."""

import torch
from torch import Tensor, fx

from edgequant._ops import dtype_of, is_float, maker_of, read
from edgequant._torch import aten

from .arithmetic import Operand, alike
from .registry import decomposes

_QUOTIENTS = "a rounded quotient needs more than 8 bits"


def _rounds(node: fx.Node) -> bool:
    return node.kwargs.get("rounding_mode") is not None and read(node) is None


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode, when=_rounds, first=True, wide=_QUOTIENTS)
def rounded_quotient(x: Tensor, y: Operand, mode: str) -> Tensor:
    if torch.result_type(x, y).is_floating_point:
        return (x / y).floor() if mode == "floor" else (x / y).trunc()
    x, y = alike(x, y)
    truncated = torch.div(x, y, rounding_mode="trunc")
    if mode == "trunc":
        return truncated
    left = x - truncated * y
    return truncated - torch.where(y < 0, left > 0, left < 0).to(x.dtype)


decomposes(aten.floor_divide.default, aten.floor_divide.Scalar, wide=_QUOTIENTS)(
    lambda x, y: rounded_quotient(x, y, "floor")
)
decomposes(aten.remainder.Tensor, aten.remainder.Scalar, wide=_QUOTIENTS)(
    lambda x, y: x - rounded_quotient(x, y, "floor") * y
)
decomposes(aten.fmod.Tensor, aten.fmod.Scalar, wide=_QUOTIENTS)(lambda x, y: x - rounded_quotient(x, y, "trunc") * y)
decomposes(aten.fix.default)(torch.trunc)
decomposes(aten.round.decimals)(lambda x, places: (x * 10**places).round() / 10**places)
decomposes(aten.floor.default, aten.ceil.default, aten.round.default, aten.trunc.default)(lambda integers: integers)


def _drops_a_fraction(node: fx.Node) -> bool:
    x = node.all_input_nodes[0]
    is_whole = (maker := maker_of(x)) is not None and maker.op.whole
    return is_float(x) and not is_whole and not is_float(node) and dtype_of(node) != torch.bool


decomposes(aten._to_copy.default, when=_drops_a_fraction)(
    lambda x, dtype, *_: aten._to_copy.default(x.trunc(), dtype=dtype)
)
