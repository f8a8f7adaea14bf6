"""Sparing each delegate those of ExecuTorch's XNNPACK passes that have nothing to act on in it.

Every pass traces the delegate's graph anew, and two first export patterns of their own. That is most of the time
from graph to file, above all for a transformer, which has hundreds of small delegates.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from edgequant._errors import needs_extra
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


@contextmanager
def only_needed_passes() -> Iterator[None]:
    """The backend has no setting for this, so its pass manager is swapped while it works."""
    with needs_extra("executorch", "Target xnnpack"):
        from executorch.backends.xnnpack import xnnpack_preprocess
        from executorch.backends.xnnpack._passes import XNNPACKPassManager

    def manager(program: Any, passes: Any = None) -> Any:
        operators = map(operator_of, program.graph.nodes)
        present = {operator.overloadpacket.__name__ for operator in operators if hasattr(operator, "overloadpacket")}
        made = XNNPACKPassManager(program, passes)
        made.passes = [each for each in made.passes if _ACTS_ON.get(each.__name__, present) & present]
        return made

    with patch.object(xnnpack_preprocess, "XNNPACKPassManager", manager):
        yield
