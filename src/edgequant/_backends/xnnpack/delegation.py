"""Handing operators to XNNPACK through ExecuTorch's partitioner, and saying why it did not get the others."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from edgequant._backends.executorch.clusters import parameters_of
from edgequant._backends.executorch.interface import Interface
from edgequant._backends.executorch.internals import unmark_implicit, xnnpack_passes
from edgequant._backends.executorch.program import Finding, Program, module_of, write
from edgequant._errors import needs_extra
from edgequant._quantize.qdq import operator_of

from .passes import is_needed

_MOST_AXES = 6
_RESHAPES = ("view_copy", "unsqueeze_copy", "squeeze_copy")
_CHANNELS_LAST = ("prelu", "max_pool2d", "avg_pool2d")


def delegate(module: fx.GraphModule, interface: Interface) -> Program:
    with needs_extra("executorch", "Target xnnpack"):
        import executorch.runtime  # noqa: I001  (the order matters: the kernels register with a loaded runtime)
        import executorch.kernels.quantized  # noqa: F401  Declares the forms of Q/DQ that run outside the delegate.
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    for node in list(module.graph.nodes):
        if parameters_of(node, quantizes=False):
            _give_each_reader_its_own(node)
    with xnnpack_passes(is_needed):
        return write(module, interface, XnnpackPartitioner([_stricter(config) for config in _configs()]))


def undelegated(program: Program) -> Iterator[Finding]:
    known = {config.target_name.partition(".")[0] for config in _configs()}
    for node in program.kernels:
        name = _name(node)
        if name.startswith(("sym_", "_assert")):
            continue
        if name not in known:
            reason = "XNNPACK has no such operator"
        elif refusal := _refusal(node):
            reason = refusal
        elif not all(value.is_floating_point() for value in _tensors(node)):
            reason = "XNNPACK takes no plain integers or masks"
        else:
            sizes = " and dynamic sizes" if any(map(_dynamic_axes, _tensors(node))) else ""
            reason = f"XNNPACK does not take it with these arguments{sizes}"
        yield Finding(name.removesuffix("_copy").lstrip("_"), module_of(node), reason)


def _configs() -> list[Any]:
    with needs_extra("executorch", "Target xnnpack"):
        from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
    return ALL_PARTITIONER_CONFIGS


def _stricter(config: Any) -> type:
    class Stricter(config):
        def check_constraints(self, node: fx.Node, program: Any) -> bool:
            return not _refusal(node) and super().check_constraints(node, program)

        def get_deps(self, node: fx.Node, program: Any) -> tuple[bool, list[fx.Node]]:
            """It marks a product's Q/DQ as part of it even if it refuses it, and they would then convert nothing."""
            is_taken, parts = super().get_deps(node, program)
            if not is_taken:
                unmark_implicit(parts)
            return is_taken, parts

    return Stricter


def _refusal(node: fx.Node) -> str | None:
    """What the partitioner would take, though the file could then not be written or loaded."""
    if any(value.ndim > _MOST_AXES for value in _tensors(node)):
        return f"XNNPACK's tensors have at most {_MOST_AXES} axes"
    if _name(node) in _RESHAPES and _dynamic_axes(node.meta["val"]) > 1:
        return "XNNPACK reshapes with at most one dynamic size"
    if _name(node) in _CHANNELS_LAST and node.all_input_nodes[0].meta["val"].ndim != 4:
        return "XNNPACK takes it only on a batch of images"
    if _name(node) == "quantize_per_tensor" and not node.meta["val"].ndim:
        return "ExecuTorch fails to delegate it on a tensor without axes"
    return None


def _name(node: fx.Node) -> str:
    return operator_of(node).overloadpacket.__name__


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    values = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    return [value for value in values if isinstance(value, torch.Tensor)]


def _dynamic_axes(value: torch.Tensor) -> int:
    return sum(isinstance(size, torch.SymInt) for size in value.shape)


def _give_each_reader_its_own(dequantize: fx.Node) -> None:
    """The partitioner marks a dequantize as part of an integer operator or as a conversion, for all its readers."""
    for reader in list(dequantize.users)[1:]:
        with dequantize.graph.inserting_before(reader):
            reader.replace_input_with(dequantize, dequantize.graph.node_copy(dequantize))
