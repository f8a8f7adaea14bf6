"""Passes for `EdgeProgramManager.transform` that move a method's first Q or last DQ out to its caller.

As ExecuTorch's do, they edit the graph in place and add constant methods to the manager that they were given.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from edgequant._errors import needs_extra
from edgequant._quantize.qdq import QDQ, InvalidValue, operator_of, parse
from edgequant._quantize.qdq.quant_args import QuantArgs, check_index, checked, integer_limits, quant_args_of

from .internals import add_constant_methods, edge_dequantize

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager

_FIELDS = ("scale", "zp", "quant_min", "quant_max", "dtype")
_READS_ONLY_SHAPE = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)


def get_config_method_name(
    prefix: str | None = "forward", arg_type: str = "input", index: int = 0, key: str = "scale"
) -> str:
    """The constant method that holds one parameter of an input or output, such as "forward_input0_scale"."""
    if arg_type not in ("input", "output") or index < 0 or key not in _FIELDS:
        raise InvalidValue(
            f"No constant method holds {key!r} of {arg_type!r} {index}. "
            f"Give 'input' or 'output', an index from 0, and one of {_FIELDS}."
        )
    return f"{'' if prefix is None else prefix + '_'}{arg_type}{index}_{key}"


class _BoundaryPass(PassBase):
    """Picks out the method to edit, and publishes the parameters that the edit removed."""

    side: str

    def __init__(
        self, manager: EdgeProgramManager | None, method_name: str | None, program: ExportedProgram | None
    ) -> None:
        self.edge_program_manager = manager
        self.method_name = method_name
        if manager is not None:
            program = _method(manager, method_name)
        if program is None:
            raise InvalidValue(f"{type(self).__name__} has no program. Give the EdgeProgramManager to be transformed.")
        self.exported_program = program
        self._has_run = False

    def edit(self, graph: fx.Graph) -> dict[int, QuantArgs]:
        raise NotImplementedError

    def call(self, graph_module: fx.GraphModule) -> PassResult:
        if self._is_another_method(graph_module):
            return PassResult(graph_module, False)
        if self._has_run:
            raise InvalidValue(
                f"{type(self).__name__} edits one method, once, and was run again. "
                "For a program of several methods, call transform({method name: passes})."
            )
        self._publish(self.edit(graph_module.graph))
        self._has_run = True
        graph_module.recompile()
        return PassResult(graph_module, True)

    def _is_another_method(self, graph_module: fx.GraphModule) -> bool:
        manager = self.edge_program_manager
        if manager is None or graph_module is self.exported_program.graph_module:
            return False
        return any(graph_module is manager.exported_program(name).graph_module for name in manager.methods)

    def _publish(self, removed: dict[int, QuantArgs]) -> None:
        manager = self.edge_program_manager
        if manager is None:
            return
        with needs_extra("executorch", type(self).__name__):
            from executorch.exir.tensor import scalar_type_enum
        for index, (*numbers, dtype) in removed.items():
            names = (get_config_method_name(self.method_name, self.side, index, field) for field in _FIELDS)
            add_constant_methods(manager, dict(zip(names, (*numbers, scalar_type_enum(dtype)), strict=True)))


class QuantizeInputs(_BoundaryPass):
    """Makes the chosen inputs integers, by dropping the Q that reads each.

    `quantized_inputs_idx` lists positions among the user's inputs. As a dict, it maps each to the "scale", "zp" and
    "dtype" that the caller will use, or to None for the model's own; where they differ, the method requantizes.
    """

    side = "input"

    def __init__(
        self,
        edge_program_manager: EdgeProgramManager | None,
        quantized_inputs_idx: Sequence[int] | Mapping[int, Mapping[str, Any] | None],
        method_name: str | None = None,
        exported_program: ExportedProgram | None = None,
    ) -> None:
        super().__init__(edge_program_manager, method_name, exported_program)
        specs = self.exported_program.graph_signature.input_specs
        self._positions = [position for position, spec in enumerate(specs) if spec.kind == InputKind.USER_INPUT]
        self._wanted: dict[int, QuantArgs | None] = {}
        for index in quantized_inputs_idx:
            check_index(index, len(self._positions), "input")
            given = quantized_inputs_idx[index] if isinstance(quantized_inputs_idx, Mapping) else None
            self._wanted[index] = None if given is None else _requested(given, f"input {index}")
        self.quant_args: dict[int, QuantArgs] = {}

    def edit(self, graph: fx.Graph) -> dict[int, QuantArgs]:
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        # Counted from the end, because an earlier pass may have lifted constants in before the user's inputs.
        last = len(self.exported_program.graph_signature.input_specs)
        inputs = {index: placeholders[self._positions[index] - last] for index in self._wanted}
        found = {index: _quantizers_of(node, index) for index, node in inputs.items()}  # All checks before any edit.
        for index, (readers, own) in found.items():
            node, wanted = inputs[index], self._wanted[index]
            if wanted is None or _equivalent(wanted, own):
                self.quant_args[index] = own
                for reader in readers:
                    reader.replace_all_uses_with(node)
                    graph.erase_node(reader)
            else:
                self.quant_args[index] = wanted
                _dequantize_for(readers, node, wanted)
            node.meta["val"] = node.meta["val"].to(self.quant_args[index][-1])
            node.meta.pop("tensor_meta", None)
        return self.quant_args


class QuantizeOutputs(_BoundaryPass):
    """Makes the outputs at the chosen positions integers, by dropping the DQ that makes each."""

    side = "output"

    def __init__(
        self,
        edge_program_manager: EdgeProgramManager | None,
        quantized_outputs_idx_list: Sequence[int],
        method_name: str | None = None,
        exported_program: ExportedProgram | None = None,
    ) -> None:
        super().__init__(edge_program_manager, method_name, exported_program)
        specs = self.exported_program.graph_signature.output_specs
        positions = [position for position, spec in enumerate(specs) if spec.kind == OutputKind.USER_OUTPUT]
        for index in quantized_outputs_idx_list:
            check_index(index, len(positions), "output")
        self._positions = {index: positions[index] for index in quantized_outputs_idx_list}
        self.dequant_args: dict[int, QuantArgs] = {}

    def edit(self, graph: fx.Graph) -> dict[int, QuantArgs]:
        output = graph.output_node()
        results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        found = {index: _dequantizer_of(results[position], index) for index, position in self._positions.items()}
        dropped = {results[position] for position in self._positions.values()}
        for index, (qdq, args) in found.items():
            position = self._positions[index]
            results[position], self.dequant_args[index] = qdq.input, args
            if graph is self.exported_program.graph:  # `transform` renews the signature only on the copy it returns.
                self.exported_program.graph_signature.output_specs[position].arg = TensorArgument(qdq.input.name)
        output.args = (tuple(results),)
        if "val" in output.meta:
            output.meta["val"] = tuple(r.meta.get("val") if isinstance(r, fx.Node) else r for r in results)
        for node in dropped:
            if not node.users:
                graph.erase_node(node)
        return self.dequant_args


def _method(manager: EdgeProgramManager, name: str | None) -> ExportedProgram:
    if len(manager.methods) == 1:  # Then the name is only a prefix, and may be any.
        return manager.exported_program(*manager.methods)
    name = "forward" if name is None else name
    if name not in manager.methods:
        raise InvalidValue(f"The program has no method {name!r}. Give one of {sorted(manager.methods)} as method_name.")
    return manager.exported_program(name)


def _requested(given: Mapping[str, Any], owner: str) -> QuantArgs:
    if set(given) != {"scale", "zp", "dtype"}:
        raise InvalidValue(f"The parameters of {owner} have the keys {list(given)}. Give 'scale', 'zp' and 'dtype'.")
    return checked((given["scale"], given["zp"], *integer_limits(given["dtype"], owner), given["dtype"]), owner)


def _equivalent(a: QuantArgs, b: QuantArgs) -> bool:
    """Equal in zero point and dtype, and in scale as far as float32 tells."""
    return math.isclose(a[0], b[0], rel_tol=2**-23) and (a[1], a[4]) == (b[1], b[4])


def _quantizers_of(node: fx.Node, index: int) -> tuple[list[fx.Node], QuantArgs]:
    readers = [user for user in node.users if operator_of(user) not in _READS_ONLY_SHAPE]
    found = {quant_args_of(qdq) if (qdq := parse(reader)) and qdq.quantizes else None for reader in readers}
    args = found.pop() if len(found) == 1 else None
    if args is None:
        raise InvalidValue(
            f"Input {index} ({node.name}) is read by {[reader.name for reader in readers]}, and can become an integer "
            "only if all its readers are quantize_per_tensor with the same fixed parameters. "
            "Quantize them statically and run this pass before a backend takes them, or leave this input out."
        )
    return readers, args


def _dequantizer_of(result: Any, index: int) -> tuple[QDQ, QuantArgs]:
    qdq = parse(result)
    if qdq is None or qdq.quantizes or (args := quant_args_of(qdq)) is None:
        raise InvalidValue(
            f"Output {index} comes from {result}, which is not a dequantize_per_tensor with fixed parameters. "
            "Quantize it statically and run this pass before a backend takes it, or leave this output out."
        )
    return qdq, args


def _dequantize_for(readers: list[fx.Node], node: fx.Node, args: QuantArgs) -> None:
    """Put a DQ, in the readers' own dialect, between an input and its readers."""
    dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor.default
    if readers[0].target is not operator_of(readers[0]):
        dequantize = edge_dequantize()
    with node.graph.inserting_before(min(readers)):
        floats = node.graph.call_function(dequantize, (node, *args))
    floats.meta["val"] = node.meta["val"].to(torch.float32)
    for reader in readers:
        reader.replace_input_with(node, floats)
