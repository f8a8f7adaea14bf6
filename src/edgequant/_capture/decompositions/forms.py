"""Other forms of operators that have records, for targets that lack their kernels or run them slowly."""

import math
from typing import Any

from torch import Tensor, fx

from edgequant._ops import shape_of
from edgequant._torch import aten

from .registry import form
from .windows import separably


@form(aten.hardsigmoid.default)
def hardsigmoid(x: Tensor) -> Tensor:
    """After a convolution all of this folds away."""
    return (x * (1 / 6) + 0.5).clamp(0, 1)


@form(aten.hardswish.default)
def hardswish(x: Tensor) -> Tensor:
    """The 1/6 is split between both factors, so that it folds into the layer before and two operators remain."""
    root = math.sqrt(6)
    scaled = x * (1 / root)
    return scaled * (scaled + 3 / root).clamp(0, root)


@form(aten.silu.default)
def silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def _sampled_inexactly(node: fx.Node) -> bool:
    """TFLite's integer kernel holds the step between samples in 10 fractional bits, and its error adds up."""
    corners = int(bool(node.args[2]))
    sizes = zip(shape_of(node.all_input_nodes[0])[2:], shape_of(node)[2:], strict=True)
    return any((length - corners) * 512 % max(size - corners, 1) for length, size in sizes)


@form(aten.upsample_bilinear2d.vec, aten.upsample_linear1d.vec, when=_sampled_inexactly)
def inexact_resize(x: Tensor, *rest: Any) -> Tensor:
    return bilinear(x, *rest)


@form(aten.upsample_bilinear2d.vec, aten.upsample_linear1d.vec)
def bilinear(x: Tensor, *rest: Any) -> Tensor:
    overload = aten.upsample_linear1d.vec if x.ndim == 3 else aten.upsample_bilinear2d.vec
    return separably(x, x.ndim - 2, lambda impulses: overload(impulses, *rest))
