"""A weighted operator's constants, with the output channel first."""

import numpy as np

from edgequant._capture import constant_value
from edgequant._errors import Error
from edgequant._ir import Origin, Tensor
from edgequant._numerics import ChannelQParams, QParams, integer_range
from edgequant._ops import Weighted
from edgequant._quantize.qdq import parse


def weight_and_bias(call: Weighted, x: Tensor, origin: Origin) -> list[Tensor]:
    """Integers if the input is quantized, and floats if not. An absent bias is zeros."""
    name = origin.module or origin.node
    weight = _integer_weight(call, name, origin) if x.qparams else _float_weight(call, name)
    channels = weight.shape[0]
    bias = constant_value(call.bias).double().flatten().numpy() if call.bias else np.zeros(channels)
    if not x.qparams:
        return [weight, Tensor(f"{name}.bias", (channels,), "float32", None, bias.astype("float32"))]
    dtype, scales = "int32" if x.dtype == "int8" else "int64", weight.scales * np.float32(x.q.scale)
    integers = np.rint(bias / scales)
    if np.abs(integers).max() >= 2**31:
        raise Error(
            f"The bias of {origin} overflows 32 bits at the scale of its input times its weight. "
            "Quantize it with a larger least weight scale (the observer's eps)."
        )
    return [weight, Tensor(f"{name}.bias", (channels,), dtype, _qparams(scales, dtype), integers.astype(dtype))]


def _qparams(scales: np.ndarray, dtype: str, *limits: int) -> QParams | ChannelQParams:
    low, high = limits or integer_range(dtype)
    return QParams(scales[0], 0, dtype, low, high) if len(scales) == 1 else ChannelQParams(scales, 0, dtype, low, high)


def _float_weight(call: Weighted, name: str) -> Tensor:
    data = _channel_first(call, constant_value(call.weight).float().numpy())
    return Tensor(f"{name}.weight", data.shape, "float32", None, data)


def _integer_weight(call: Weighted, name: str, origin: Origin) -> Tensor:
    qdq = parse(call.weight)
    assert qdq
    scales, zeros = (numbers.flatten().numpy() for numbers in qdq.numbers)
    data = constant_value(qdq.input).numpy()
    by_channel = qdq.granularity == "channel" and (qdq.axis or 0) % data.ndim == call.roles.channel_axis
    if zeros.any() or data.dtype != np.int8 or not (by_channel or qdq.granularity == "tensor"):
        raise Error(
            f"The weight of {origin} must be symmetric int8, with one scale in all or one an output channel, "
            "for this target. Quantize it that way."
        )
    data = _channel_first(call, data)
    scales = np.tile(scales, len(data) // len(scales)) if by_channel else scales
    q = _qparams(scales.astype("float32"), "int8", qdq.qmin, qdq.qmax)
    return Tensor(f"{name}.weight", data.shape, "int8", q, data)


def _channel_first(call: Weighted, weight: np.ndarray) -> np.ndarray:
    if call.roles.channel_axis == 0:
        return weight
    grouped = weight.reshape(call.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])
