"""For people who write passes: questions about any node of the ATen or the edge dialect, under ExecuTorch's names."""

from typing import Any

import torch
from torch import fx

from edgequant._quantize.qdq.parser import chooses_qparams, parse
from edgequant._quantize.qdq.validation import validate_quant_scales, validate_quant_zeropoints

__all__ = [
    "IS_IMPLICIT_Q_DQ_TAG",
    "extract_qdq_affine_op_args_for_decomposed_ops",
    "is_affine_qdq",
    "is_dequant",
    "is_dynamic_qdq",
    "is_per_channel",
    "is_per_channel_group",
    "is_per_tensor",
    "is_per_token",
    "is_qparam",
    "is_quant",
    "is_tagged_as_implicit_q_dq",
    "is_tensor_subnormal",
    "tag_as_implicit_q_dq",
    "validate_quant_scales",
    "validate_quant_zeropoints",
]

IS_IMPLICIT_Q_DQ_TAG = "IS_IMPLICIT_Q_DQ_TAG"  # The key that ExecuTorch's XNNPACK backend reads.


def is_quant(node: fx.Node) -> bool:
    """Whether the node turns floats into integers."""
    return (qdq := parse(node)) is not None and qdq.quantizes


def is_dequant(node: fx.Node) -> bool:
    """Whether the node turns integers into floats."""
    return (qdq := parse(node)) is not None and not qdq.quantizes


def is_qparam(node: fx.Node) -> bool:
    """Whether the node chooses a scale and zero point from its input."""
    return chooses_qparams(node)


def is_affine_qdq(node: fx.Node) -> bool:
    """Whether the node is torchao's quantize_affine or dequantize_affine."""
    return (qdq := parse(node)) is not None and qdq.blocks is not None


def is_dynamic_qdq(node: fx.Node) -> bool:
    """Whether the node's parameters are chosen from the data on every run."""
    return (qdq := parse(node)) is not None and qdq.dynamic


def is_per_tensor(node: fx.Node) -> bool:
    """Whether one scale serves the whole tensor. Never true together with `is_per_channel`."""
    return (qdq := parse(node)) is not None and qdq.granularity == "tensor" and not is_per_channel(node)


def is_per_channel(node: fx.Node) -> bool:
    """Whether each channel has its own scale, or its own groups of them."""
    return (qdq := parse(node)) is not None and (qdq.granularity == "channel" or is_per_channel_group(node))


def is_per_channel_group(node: fx.Node) -> bool:
    """Whether each run of elements in a row of a fixed-size matrix has its own scale."""
    if (qdq := parse(node)) is None:
        return False
    return qdq.blocks.per_channel_group if qdq.blocks else qdq.granularity == "group"


def is_per_token(node: fx.Node) -> bool:
    """Whether each row of the last axis has its own scale."""
    if (qdq := parse(node)) is None:
        return False
    return qdq.blocks.per_token if qdq.blocks else qdq.granularity == "token"


def extract_qdq_affine_op_args_for_decomposed_ops(node: fx.Node) -> list[Any] | tuple[None, None]:
    """An int8 affine node's arguments in the decomposed operators' order; (None, None) for any other node.

    They are the input, scale, zero point, minimum, maximum and dtype, the group size if the node is per channel group,
    and last, as ExecuTorch's callers expect, the node's own last argument.
    """
    qdq = parse(node)
    if qdq is None or qdq.blocks is None or qdq.dtype != torch.int8:
        return None, None
    group_size = qdq.blocks.sizes[-1:] if qdq.blocks.per_channel_group else ()
    last = [*node.args, *node.kwargs.values()][-1]
    return [qdq.input, qdq.scale, qdq.zero_point, qdq.qmin, qdq.qmax, qdq.dtype, *group_size, last]


def is_tensor_subnormal(tensor: torch.Tensor) -> torch.Tensor:
    """Which scales are too small to use: zero, or positive and below the least normal number of their type."""
    return (tensor >= 0) & (tensor < torch.finfo(tensor.dtype).smallest_normal)


def tag_as_implicit_q_dq(node: fx.Node) -> None:
    """Mark a node as only describing its neighbour's integers, so that a backend emits no conversion for it."""
    node.meta[IS_IMPLICIT_Q_DQ_TAG] = True


def is_tagged_as_implicit_q_dq(node: fx.Node) -> bool:
    """Whether `tag_as_implicit_q_dq` marked the node."""
    return bool(node.meta.get(IS_IMPLICIT_Q_DQ_TAG, False))
