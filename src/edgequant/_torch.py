"""Every private interface of torch, torchao and transformers that the package uses. Check them when a cap moves."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Registers quantized_decomposed, the operators that convert_pt2e emits.
from torch import fx, nn
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

__all__ = ["FakeTensorMode", "OpOverload", "OpOverloadPacket", "pytree"]

aten: Any = torch.ops.aten
quantized: Any = torch.ops.quantized_decomposed
running_data_parallel = nn.parallel.DistributedDataParallel._get_active_ddp_module


def schema_of(operator: Any) -> Any:
    """The FunctionSchema of an operator's overload; None for any other target of a node."""
    return getattr(operator, "_schema", None)


def same_overload(operator: Any, packet: Any) -> Any:
    """The overload of `packet` that is named as `operator` is, or None."""
    return getattr(packet, operator._overloadname, None)


def unwrapped(target: Any) -> Any:
    """The ATen overload inside an operator of the edge dialect; any other target as it is."""
    inner = None if isinstance(target, OpOverload | OpOverloadPacket) else getattr(target, "_op", None)
    return inner if isinstance(inner, OpOverload) else target


def is_erased(node: fx.Node) -> bool:
    return node._erased


def result_structure(module: fx.GraphModule) -> pytree.TreeSpec | None:
    return getattr(module, "_out_spec", None)


def allow_removal(module: nn.Module) -> None:
    """Let torch.fx drop a call of the module as dead code."""
    module._is_impure = False  # type: ignore[assignment]


def affine_limits(dtype: torch.dtype, qmin: int | None, qmax: int | None) -> tuple[int, int]:
    """The limits that torchao's affine operators take where a node leaves them open."""
    from torchao.quantization.quant_primitives import _get_and_check_qmin_qmax  # torchao takes seconds to import.

    return _get_and_check_qmin_qmax(dtype, qmin, qmax)


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each write in place. A tensor made in inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def hugging_face_attention(config: Any, name: str) -> Iterator[None]:
    """A model's layers share its config, and look their attention up there at each call."""
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before
