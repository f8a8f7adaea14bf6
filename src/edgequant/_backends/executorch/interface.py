"""A program's inputs and outputs: their types, the sizes that they may take, and the methods that tell of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import Dim

from edgequant._build.manifest import PortSpec
from edgequant._capture.edits import EXAMPLE_SHAPE, insert, substitute
from edgequant._capture.marks import CARRIED, STATE_OUTPUT
from edgequant._errors import Error
from edgequant._numerics import QParams
from edgequant._torch import aten

from .clusters import parameters_of
from .io_passes import get_config_method_name

_SCALAR_TYPES = {"uint8": 0, "int8": 1, "int16": 2}  # As ExecuTorch numbers them.
_UNBOUNDED = 2**31


@dataclass(frozen=True)
class Interface:
    """`examples` are inputs to trace with. `bounds` has, for each, the greatest size of each of its dynamic axes."""

    inputs: tuple[PortSpec, ...]
    outputs: tuple[PortSpec, ...]
    examples: tuple[torch.Tensor, ...]
    bounds: tuple[dict[int, int], ...]
    constant_methods: dict[str, float | int]
    notes: tuple[str, ...]

    def dynamic_shapes(self) -> tuple | None:
        """Export finds again which of the sizes must be equal."""
        dims = tuple({axis: Dim.DYNAMIC(max=most) for axis, most in bounds.items()} for bounds in self.bounds)
        return dims if any(dims) else None


def set_interface(
    graph: fx.Graph, io: str, names: tuple[Sequence[str], Sequence[str]], seen: Sequence[Sequence[np.ndarray]]
) -> Interface:
    """Move the first quantize and the last dequantize out to the caller, unless `io` is "float".

    `seen` are the inputs of some runs, which bound the sizes that the user left unbounded.
    """
    inputs = graph.find_nodes(op="placeholder")
    results: list[fx.Node] = list(graph.output_node().args[0])  # type: ignore[arg-type]
    values = [node.meta["val"] for node in inputs], [node.meta["val"] for node in results]
    # A state stays as the graph has it, so that its bytes can be fed back.
    forms = {
        node: "integer"
        if _taken_as(node) == parameters_of(results[node.meta[STATE_OUTPUT]], quantizes=False)
        else "float"
        for node in inputs
        if CARRIED in node.meta
    }
    fed = {node.meta[STATE_OUTPUT]: form for node, form in forms.items()}
    chosen: tuple[list[QParams | None], ...] = (
        [_take_integers(node, forms.get(node, io)) for node in inputs],
        [_give_integers(graph, index, fed.get(index, io)) for index in range(len(results))],
    )
    sizes = {
        size.expr: node.meta[EXAMPLE_SHAPE][axis]
        for node in inputs
        for axis, size in _symbolic(node.meta["val"]).items()
        if EXAMPLE_SHAPE in node.meta
    }
    ports = [tuple(map(partial(_port, sizes), *side)) for side in zip(names, values, chosen, strict=True)]
    examples = tuple(
        torch.zeros(_shape(value, {}), dtype=getattr(torch, port.dtype))
        for value, port in zip(values[0], ports[0], strict=True)
    )
    methods = {
        get_config_method_name(None, side, index, key): value
        for side, parameters in zip(("input", "output"), chosen, strict=True)
        for index, q in enumerate(parameters)
        if q
        for key, value in _described(q).items()
    }
    bounds, notes = _bounds(ports[0], values[0], seen)
    if io != "float" and (floats := [port.name for side in ports for port in side if port.dtype == "float32"]):
        notes.append(f"The graph has no single fixed scale for {', '.join(floats)}, which the file has as float32.")
    return Interface(ports[0], ports[1], examples, bounds, methods, tuple(notes))


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is not aten.sym_size.int]


def _taken_as(node: fx.Node) -> QParams | None:
    found = {parameters_of(reader, quantizes=True) for reader in _readers(node)}
    return found.pop() if len(found) == 1 else None


def _take_integers(node: fx.Node, io: str) -> QParams | None:
    if io == "float" or (q := _taken_as(node)) is None:
        return None
    readers = _readers(node)
    integers = insert(min(readers), _to_signed, node) if io == "uint8" else node
    for reader in readers:
        substitute(reader, integers)
    return _unsigned(q) if io == "uint8" else q


def _give_integers(graph: fx.Graph, index: int, io: str) -> QParams | None:
    output = graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    if io == "float" or (q := parameters_of(results[index], quantizes=False)) is None:
        return None
    integers = results[index].args[0]
    results[index] = insert(output, _to_unsigned, integers) if io == "uint8" else integers
    output.args = (tuple(results),)
    return _unsigned(q) if io == "uint8" else q


def _unsigned(q: QParams) -> QParams:
    if q.dtype != "int8":
        raise Error(f"io='uint8' needs int8 at the graph's edges, which has {q.dtype} there. Use io='integer'.")
    return q.unsigned


def _to_signed(x: torch.Tensor) -> torch.Tensor:
    return (x.to(torch.int16) - 128).to(torch.int8)


def _to_unsigned(x: torch.Tensor) -> torch.Tensor:
    return (x.to(torch.int16) + 128).to(torch.uint8)


def _described(q: QParams) -> dict[str, float | int]:
    limits = {"quant_min": q.qmin, "quant_max": q.qmax}
    return {"scale": q.scale, "zp": q.zero_point, **limits, "dtype": _SCALAR_TYPES[q.dtype]}


def _symbolic(value: torch.Tensor) -> dict[int, Any]:
    shape: Sequence[Any] = value.shape
    sizes = ((axis, size.node) for axis, size in enumerate(shape) if isinstance(size, torch.SymInt))
    return {axis: size for axis, size in sizes if size.expr.free_symbols}


def _shape(value: torch.Tensor, sizes: dict[Any, int]) -> tuple[Any, ...]:
    """With the symbols that `sizes` gives, or else as it was traced. A size that depends on the data is None."""

    def number(size: Any) -> int | None:
        known = size.expr.subs(sizes)
        return size.hint if known.free_symbols else int(known)

    shape: Sequence[Any] = value.shape
    return tuple(number(size.node) if isinstance(size, torch.SymInt) else size for size in shape)


def _port(sizes: dict[Any, int], name: str, value: torch.Tensor, q: QParams | None) -> PortSpec:
    shape = _shape(value, sizes)
    if None in shape:
        raise Error(f"The shape of {name!r} depends on the input's values. Return a tensor of a fixed size and a mask.")
    dtype = q.dtype if q else str(value.dtype).removeprefix("torch.")
    scale, zero_point = (q.scale, q.zero_point) if q else (None, None)
    return PortSpec(name, shape, tuple(range(len(shape))), shape, dtype, scale, zero_point, tuple(_symbolic(value)))


def _bounds(
    ports: Sequence[PortSpec], values: Sequence[torch.Tensor], seen: Sequence[Sequence[np.ndarray]]
) -> tuple[tuple[dict[int, int], ...], list[str]]:
    """ExecuTorch plans its memory ahead, for the greatest sizes."""
    bounds: tuple[dict[int, int], ...] = tuple({} for _ in ports)
    notes = []
    for index, (port, value) in enumerate(zip(ports, values, strict=True)):
        for axis, size in _symbolic(value).items():
            most = size.shape_env.bound_sympy(size.expr).upper
            if most >= _UNBOUNDED:
                most = max(size.hint, *(inputs[index].shape[axis] for inputs in seen))
                notes.append(
                    f"Axis {axis} of {port.name} was given no bound, so the file takes at most the {most} that it "
                    "was measured with. Set another with Dim(name, max=...)."
                )
            bounds[index][axis] = int(most)
    return bounds, notes
