"""Modules that give a quantized model integer inputs or outputs.

Each adds the inverse of the model's own boundary node, so that lowering finds a pair that cancels.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from edgequant._quantize.qdq import InvalidValue
from edgequant._quantize.qdq.quant_args import QuantArgs, check_index, checked
from edgequant._torch import pytree

from . import io_parameters

_decomposed = torch.ops.quantized_decomposed


class QuantizedInputWrapper(nn.Module):
    """Takes integers for the chosen inputs and dequantizes them for `module`.

    `input_args` is a list of input names, whose parameters are read from the graph, or a dict from an input's position
    to its (scale, zero point, min, max, dtype) or to a list of names. `expected_inputs` maps positions to the floats
    that `module` should then get, within `atol` and `rtol`. Positions count the flattened arguments.
    """

    def __init__(
        self,
        module: nn.Module,
        input_args: Sequence[str] | Mapping[int, QuantArgs | Sequence[str]] | None = None,
        expected_inputs: Mapping[int, torch.Tensor] | None = None,
        atol: float = 1e-4,
        rtol: float = 1e-4,
    ) -> None:
        super().__init__()
        self.module = module
        self.expected_inputs = expected_inputs
        self.atol, self.rtol = atol, rtol
        inner = _unwrapped(module)
        self.quant_args = _resolve(inner, {} if input_args is None else input_args)
        self.expected_shapes: dict[int, tuple[int | None, ...]] = {}  # None for a dynamic size.
        if isinstance(inner, fx.GraphModule):
            self._check_indices(len(io_parameters.inputs_of(inner)))
            for index, shape in io_parameters.extract_input_shapes_from_graph(inner).items():
                self.expected_shapes[index] = tuple(size if isinstance(size, int) else None for size in shape)

    def forward(self, *args: Any) -> Any:
        inputs, structure = pytree.tree_flatten(args)
        self._check_indices(len(inputs))
        for index, quant_args in self.quant_args.items():
            self._check_integers(index, inputs[index])
            inputs[index] = _decomposed.dequantize_per_tensor.default(inputs[index], *quant_args)
        if self.expected_inputs and not torch.compiler.is_compiling():  # A trace has no values to compare.
            for index, expected in self.expected_inputs.items():
                self._check_floats(index, inputs[index], expected)
        return self.module(*pytree.tree_unflatten(inputs, structure))

    def _check_indices(self, count: int) -> None:
        for index in (*self.quant_args, *(self.expected_inputs or ())):
            check_index(index, count, "input")

    def _check_integers(self, index: int, given: Any) -> None:
        dtype = self.quant_args[index][-1]
        if not isinstance(given, torch.Tensor):
            raise InvalidValue(f"Input {index} is a {type(given).__name__}. Give a tensor of {dtype}.")
        shape = self.expected_shapes.get(index)
        if shape is not None and not _fits(given.shape, shape):
            raise InvalidValue(f"Shape mismatch at input {index}: expected {shape}, got {tuple(given.shape)}.")
        if given.dtype != dtype:
            raise InvalidValue(f"Input {index} is {given.dtype}. Quantize it first, with {self.quant_args[index]}.")

    def _check_floats(self, index: int, actual: torch.Tensor, expected: torch.Tensor) -> None:
        if actual.shape != expected.shape:
            raise InvalidValue(
                f"Shape mismatch at input {index}: expected_inputs holds {tuple(expected.shape)}, "
                f"got {tuple(actual.shape)}."
            )
        actual, expected = actual.double(), expected.double()
        if not torch.allclose(actual, expected, atol=self.atol, rtol=self.rtol):
            difference = (actual - expected).abs()
            raise InvalidValue(
                f"Input {index}, once dequantized, differs from expected_inputs by more than atol={self.atol} and "
                f"rtol={self.rtol} allow: max_abs_diff={difference.max():.6g}, mean_abs_diff={difference.mean():.6g}. "
                "Check the parameters that it was quantized with; rounding alone moves a value by half the scale."
            )


class QuantizedOutputWrapper(nn.Module):
    """Quantizes the results of `module`, and keeps their structure.

    `output_quant_args` is one (scale, zero point, min, max, dtype) for a model with one result, or a list of them in
    the order of the flattened results. None, or the end of the list, leaves a result as it is.
    """

    def __init__(self, module: nn.Module, output_quant_args: QuantArgs | list[QuantArgs | None]) -> None:
        super().__init__()
        self.module = module
        self._single = not isinstance(output_quant_args, list)
        if isinstance(output_quant_args, list):
            self.quant_args = [
                None if args is None else checked(args, f"output {index}")
                for index, args in enumerate(output_quant_args)
            ]
        else:
            self.quant_args = [checked(output_quant_args, "output 0")]
        if isinstance(inner := _unwrapped(module), fx.GraphModule):
            self._check_count(len(pytree.tree_leaves(inner.graph.output_node().args[0])))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs, structure = pytree.tree_flatten(self.module(*args, **kwargs))
        self._check_count(len(outputs))
        for index, quant_args in enumerate(self.quant_args):
            if quant_args is None:
                continue
            if not (isinstance(outputs[index], torch.Tensor) and outputs[index].is_floating_point()):
                raise InvalidValue(f"Output {index} is not a float tensor. Give None as its parameters.")
            outputs[index] = _decomposed.quantize_per_tensor.default(outputs[index], *quant_args)
        return pytree.tree_unflatten(outputs, structure)

    def _check_count(self, count: int) -> None:
        if self._single and count > 1:
            raise InvalidValue(f"The model has {count} outputs. Give a list with parameters, or None, for each.")
        if self.quant_args:
            check_index(len(self.quant_args) - 1, count, "output")


def _unwrapped(module: nn.Module) -> Any:
    while isinstance(module, QuantizedInputWrapper | QuantizedOutputWrapper):
        module = module.module
    return module


def _resolve(module: fx.GraphModule, input_args: Sequence[str] | Mapping[int, Any]) -> dict[int, QuantArgs]:
    if not isinstance(input_args, Mapping):
        return io_parameters.extract_input_quant_params_from_graph(module, input_args)
    return {
        index: io_parameters.quant_args_after(module, given) if _are_names(given) else checked(given, f"input {index}")
        for index, given in input_args.items()
    }


def _are_names(given: object) -> bool:
    return isinstance(given, list | tuple) and len(given) > 0 and all(isinstance(name, str) for name in given)


def _fits(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    if len(shape) != len(pattern):
        return False
    return all(wanted is None or wanted == size for size, wanted in zip(shape, pattern, strict=True))
