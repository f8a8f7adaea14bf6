"""For people who write passes: questions about quantize and dequantize nodes, in the ATen or the edge dialect."""

from edgequant._quantize.qdq.queries import (
    extract_qdq_affine_op_args_for_decomposed_ops,
    is_affine_qdq,
    is_dequant,
    is_dynamic_qdq,
    is_per_channel,
    is_per_channel_group,
    is_per_tensor,
    is_per_token,
    is_qparam,
    is_quant,
    is_tagged_as_implicit_q_dq,
    tag_as_implicit_q_dq,
)
from edgequant._quantize.qdq.validation import validate_quant_scales, validate_quant_zeropoints

__all__ = [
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
    "tag_as_implicit_q_dq",
    "validate_quant_scales",
    "validate_quant_zeropoints",
]
