"""Convolutions and matrix products."""

import math
from typing import Any

from torch import fx

from edgequant._torch import aten

from .nodes import is_constant, shape_of
from .record import Attrs, Layout, Op, Roles
from .windows import per_axis

CONV = Op("conv", layout=Layout.CHANNELS_LAST, heavy=True)
CONV_TRANSPOSE = Op("conv_transpose", layout=Layout.CHANNELS_LAST, heavy=True)
LINEAR = Op("linear", layout=Layout.LAST_AXIS, heavy=True, dynamic=True)
MATMUL = Op("matmul", layout=Layout.MATRIX, heavy=True, rescales=math.prod)


def _stored_matrix(node: Any) -> bool:
    return is_constant(node) and len(shape_of(node)) == 2


@CONV.spelled(aten.conv1d.default, aten.conv2d.default, aten.conv1d.padding, aten.conv2d.padding, roles=Roles())
def _conv(_: fx.Node, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Attrs:
    kernel = shape_of(weight)[2:]
    dilation = per_axis(dilation, len(kernel))
    if isinstance(padding, str):
        totals = [step * (size - 1) * (padding == "same") for size, step in zip(kernel, dilation, strict=True)]
        sides = tuple((total // 2, total - total // 2) for total in totals)
    else:
        sides = tuple((width, width) for width in per_axis(padding, len(kernel)))
    return {"stride": per_axis(stride, len(kernel)), "dilation": dilation, "padding": sides, "groups": groups}


@CONV_TRANSPOSE.spelled(aten.conv_transpose1d.default, aten.conv_transpose2d.input, roles=Roles(channel_axis=1))
def _conv_transpose(_: fx.Node, x: Any, weight: Any, bias: Any, *geometry: Any) -> Attrs:
    stride, padding, extra, groups, dilation = geometry
    stride, padding, extra, dilation = (
        per_axis(v, len(shape_of(weight)) - 2) for v in (stride, padding, extra, dilation)
    )
    sides = tuple((crop, crop - more) for crop, more in zip(padding, extra, strict=True))
    return {"stride": stride, "dilation": dilation, "padding": sides, "groups": groups}


def _is_plain_addmm(node: Any) -> bool:
    bias, _, weight = node.args
    unscaled = node.kwargs.get("alpha", 1) == node.kwargs.get("beta", 1) == 1
    width = shape_of(weight)[1]
    return unscaled and is_constant(weight) and is_constant(bias) and shape_of(bias) in ((width,), (1, width))


LINEAR.spelled(aten.linear.default, when=lambda node: _stored_matrix(node.args[1]), roles=Roles())(lambda *_: {})
LINEAR.spelled(aten.addmm.default, when=_is_plain_addmm, roles=Roles(1, 2, 0, channel_axis=1))(lambda *_: {})
LINEAR.spelled(
    aten.mm.default,
    aten.matmul.default,
    when=lambda node: _stored_matrix(node.args[1]),
    roles=Roles(bias=None, channel_axis=1),
)(lambda *_: {})
MATMUL.spelled(
    aten.mm.default,
    aten.bmm.default,
    aten.matmul.default,
    when=lambda node: all(len(shape_of(operand)) > 1 for operand in node.all_input_nodes),
)(lambda *_: {})
