"""The parameters of one integer input or output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .parser import QDQ, value_of
from .validation import InvalidValue, validate_quant_scales

QuantArgs = tuple[float, int, int, int, torch.dtype]  # Scale, zero point, minimum, maximum, dtype.


def quant_args_of(qdq: QDQ) -> QuantArgs | None:
    """A node's parameters, if they are one set for the whole tensor and known before the graph runs."""
    given = (qdq.scale, 0 if qdq.zero_point is None else qdq.zero_point, qdq.qmin, qdq.qmax)
    if qdq.granularity != "tensor" or any(isinstance(value, fx.Node) and value.op != "get_attr" for value in given):
        return None
    scale, zero_point, qmin, qmax = (value_of(value) if isinstance(value, fx.Node) else value for value in given)
    return float(scale), int(zero_point), int(qmin), int(qmax), qdq.dtype


def checked(args: Any, owner: str) -> QuantArgs:
    """Parameters that a user gave for `owner`, such as "input 0"."""
    if not (isinstance(args, Sequence) and len(args) == 5 and isinstance(args[4], torch.dtype)):
        raise InvalidValue(f"The parameters of {owner} are {args!r}. Give (scale, zero point, min, max, torch dtype).")
    scale, zero_point, qmin, qmax, dtype = args
    low, high = integer_limits(dtype, owner)
    try:
        validate_quant_scales(scale)
    except InvalidValue as error:
        raise InvalidValue(f"The scale of {owner} is {scale}. Give one that is finite, normal and positive.") from error
    if not (qmin < qmax and all(low <= value <= high and value == int(value) for value in (zero_point, qmin, qmax))):
        raise InvalidValue(
            f"The zero point of {owner} is {zero_point} and its range is [{qmin}, {qmax}]. "
            f"Give integers that {dtype} holds, with the minimum below the maximum."
        )
    return float(scale), int(zero_point), int(qmin), int(qmax), dtype


def integer_limits(dtype: torch.dtype, owner: str) -> tuple[int, int]:
    if dtype not in (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32):
        raise InvalidValue(f"The dtype of {owner} is {dtype!r}. Use torch.int8, uint8, int16, uint16 or int32.")
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def check_index(index: object, count: int, side: str) -> None:
    """`side` is "input" or "output"."""
    if not (isinstance(index, int) and 0 <= index < count):
        raise InvalidValue(f"There is no {side} at index {index!r}: the model has {count}, counted from 0.")
