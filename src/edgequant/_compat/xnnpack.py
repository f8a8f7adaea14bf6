"""What ExecuTorch's XnnpackPartitioner needs of a Q/DQ graph. It checks little of this, and then miscomputes."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import fx

from edgequant._backends.xnnpack.forms import RATIOS
from edgequant._capture.edits import replace_with
from edgequant._numerics import QParams
from edgequant._ops import Call, shape_of
from edgequant._quantize.plan import Layer, Plan, Step
from edgequant._quantize.pt2e.dialect import Dialect
from edgequant._torch import aten

from .forms import as_linear, as_relu_or_hardtanh, pooled_image, same_as_padding, without_cuts


def _global_pool(call: Call) -> list[fx.Node]:
    """Only an image's mean that keeps its axes is delegated."""
    is_image = len(shape_of(call.inputs[0])) == len(shape_of(call.node)) == 4
    if is_image and call.node.target is not aten.avg_pool2d.default:
        return []
    return pooled_image(call, lambda image: image.mean((2, 3), keepdim=True))


def _matmul(call: Call) -> list[fx.Node]:
    """The partitioner takes a product of two matrices for a linear layer, whose weight it reads once."""
    if len(shape_of(call.inputs[1])) > 2:
        return []

    def batched(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.bmm(a.reshape(1, -1, a.shape[-1]), b.reshape(1, *b.shape)).reshape(-1, *shape_of(call.node)[1:])

    return replace_with(call.node, batched, *call.inputs)


class XnnpackDialect(Dialect):
    float_bias = True  # The serializer rounds it.
    forms: ClassVar = {
        **dict.fromkeys(("relu", "relu6", "clamp"), as_relu_or_hardtanh),
        "linear": as_linear,
        "conv": same_as_padding,
        "global_pool": _global_pool,
        "pad": without_cuts,
        "matmul": _matmul,
    }

    def has_channel_scales(self, layer: Layer) -> bool:
        return layer.per_channel and not (layer.call.roles.channel_axis and layer.call.groups > 1)

    def reads_at(self, step: Step, plan: Plan, operands: list[QParams | None], result: QParams) -> list[QParams | None]:
        """An operand far finer than the result is made coarser, or XNNPACK would refuse the ratio of their scales."""
        if step.operator not in RATIOS:
            return operands
        least = result.scale * 2.0 ** (RATIOS[step.operator][0] + 1)
        if step.op.multiplies:
            least /= max(q.scale for q in operands if q)
        return [replace(q, scale=least) if q and q.scale < least else q for q in operands]
