"""Every private interface of ExecuTorch that the package uses. Check these when the version cap moves.

Callers have made sure that ExecuTorch is installed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def unchecked_config(*, dim_order: bool, **more: Any) -> Any:
    """An EdgeCompileConfig without the check that knows neither a vendor's operators nor ATen's on integers."""
    from executorch.exir import EdgeCompileConfig

    return EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=not dim_order, **more)


def add_constant_methods(manager: Any, methods: Mapping[str, Any]) -> None:
    manager._config_methods = {**(manager._config_methods or {}), **methods}


def edge_dequantize() -> Any:
    from executorch.exir.dialects._ops import ops

    return ops.edge.quantized_decomposed.dequantize_per_tensor.default


def unmark_implicit(nodes: Iterable[Any]) -> None:
    """Undo the XNNPACK partitioner's mark on the Q/DQ nodes that it holds to be part of an integer operator."""
    for node in nodes:
        node.meta.pop("IS_IMPLICIT_Q_DQ_TAG", None)


@contextmanager
def xnnpack_passes(wanted: Callable[[str, Any], bool]) -> Iterator[None]:
    """Run on each delegate only the passes for which `wanted(name, program)` holds.

    The backend has no setting for this, so its pass manager is swapped while it works. Its layout pass is also told
    that a softmax needs torch's order of axes: after a convolution, it would run along the channels.
    """
    from executorch.backends.xnnpack import xnnpack_preprocess
    from executorch.backends.xnnpack._passes import ChannelsLastTaggedReshapePass as Theirs
    from executorch.exir.dialects._ops import ops

    class Layouts(Theirs):
        memory_sensitive_ops_nchw = Theirs.memory_sensitive_ops_nchw | {ops.edge.aten._softmax.default}

    original = xnnpack_preprocess.XNNPACKPassManager

    def manager(program: Any, passes: Any = None) -> Any:
        made = original(program, passes)
        made.passes = [Layouts if each is Theirs else each for each in made.passes if wanted(each.__name__, program)]
        return made

    xnnpack_preprocess.XNNPACKPassManager = manager
    try:
        yield
    finally:
        xnnpack_preprocess.XNNPACKPassManager = original
