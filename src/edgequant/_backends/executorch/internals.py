"""Every private interface of ExecuTorch that the package uses. Check these when the version cap moves.

Callers have made sure that ExecuTorch is installed.
"""

from collections.abc import Callable, Iterator, Mapping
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


@contextmanager
def xnnpack_passes(wanted: Callable[[str, Any], bool]) -> Iterator[None]:
    """Run on each delegate only the passes for which `wanted(name, program)` holds.

    The backend has no setting for this, so its pass manager is swapped while it works.
    """
    from executorch.backends.xnnpack import xnnpack_preprocess

    original = xnnpack_preprocess.XNNPACKPassManager

    def manager(program: Any, passes: Any = None) -> Any:
        made = original(program, passes)
        made.passes = [each for each in made.passes if wanted(each.__name__, program)]
        return made

    xnnpack_preprocess.XNNPACKPassManager = manager
    try:
        yield
    finally:
        xnnpack_preprocess.XNNPACKPassManager = original
