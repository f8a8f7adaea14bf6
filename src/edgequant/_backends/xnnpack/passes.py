"""Sparing each delegate those of ExecuTorch's XNNPACK passes that have nothing to act on in it.

Every pass traces the delegate's graph anew, and two first export patterns of their own. That is most of the time
from graph to file, above all for a transformer, which has hundreds of small delegates.
"""

from typing import Any

from edgequant._quantize.qdq import operator_of

_NORMS = {"native_batch_norm", "_native_batch_norm_legit_no_training"}
_ON_IMAGES = {
    *("convolution", "upsample_bilinear2d", "mean", "amax", "max", "prelu", "_prelu_kernel", "_to_copy"),
    *("max_pool2d", "max_pool2d_with_indices", "avg_pool2d"),
}
# A pass that is not named here always runs.
_ACTS_ON: dict[str, set[str]] = {
    "XNNPACKRemoveCloneOpsTransform": {"clone", "_clone_dim_order"},
    "DimOrderOpsRevertPass": {"_to_dim_order_copy", "_clone_dim_order"},
    "ConvertToUpsampleBilinear2d": {"index"},
    "ConvertToLinearPass": {"mm", "addmm"},
    "PropagateCustomMetaPass": set(),  # It serves weights in separate files.
    "ConvertToSDPAPass": set(),  # The serializer has no such operator.
    "ConstPropPass": set(),  # Capture has folded the constants.
    "FuseBatchNormPass": _NORMS,
    "DecomposeBatchNorm": _NORMS,
    "FuseActivationPass": {"relu", "hardtanh"},
    "DecomposeConcatenate": {"cat"},
    "RemoveGetItemPass": {"max", "max_pool2d_with_indices"},
    "InsertPadQDQPass": {"constant_pad_nd"},
    "Conv1dUnsqueezePass": {"convolution"},
    "PReLUReshapePass": {"prelu", "_prelu_kernel"},
    "ChannelsLastTaggedReshapePass": _ON_IMAGES,
    "RemoveRedundantCopyPass": _ON_IMAGES,
}


def is_needed(name: str, program: Any) -> bool:
    operators = map(operator_of, program.graph.nodes)
    present = {operator.overloadpacket.__name__ for operator in operators if hasattr(operator, "overloadpacket")}
    return bool(_ACTS_ON.get(name, present) & present)
