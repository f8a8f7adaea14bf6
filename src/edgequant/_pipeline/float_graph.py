"""From the user's model to a canonical graph that is checked against it."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from edgequant._build.pixel_bytes import normalization
from edgequant._build.pixels import Pixels
from edgequant._capture import Captured, capture, require_supported
from edgequant._capture.edits import EXAMPLE_SHAPE
from edgequant._capture.marks import SOURCE
from edgequant._capture.state import mark_carried, with_buffers_as_state, with_declared_state
from edgequant._data.arguments import Binding
from edgequant._data.models import changed_buffers, outputs_of, runnable
from edgequant._data.tensors import tensors_of
from edgequant._errors import Error
from edgequant._progress import step
from edgequant._quantize.float_operators import keep_for, runs_float
from edgequant._quantize.selection import modules_of
from edgequant._torch import pytree
from edgequant._transform import canonicalize
from edgequant._transform.inputs import take_bytes
from edgequant._transform.joined_outputs import with_split_outputs
from edgequant._verify.operators import check_canonical

from .options import Options
from .slimming import slim

Tensors = tuple[torch.Tensor, ...]


def float_graph(
    model: nn.Module | ExportedProgram, example: Binding, options: Options, *, is_stream: bool = False
) -> Captured:
    target, selection = options.target, options.selection
    with step("Capturing the model"):
        captured = capture(model, *_export_arguments(model, example, options.dynamic_shapes))
        graph = captured.module.graph
        for node, tensor in zip(graph.find_nodes(op="placeholder"), example.tensors, strict=True):
            node.meta[EXAMPLE_SHAPE] = tuple(tensor.shape)
        tensors, results = example.tensors, tensors_of(example.result)
        if options.pixels and options.pixels.raw:
            tensors, results = _on_bytes(captured, options.pixels, runnable(model), example)
        captured = with_buffers_as_state(with_declared_state(captured, options.state, tensors))
        tensors += tuple(value for pair, value in captured.state.items() if pair.input >= len(tensors))
        if is_stream:
            _require_written(captured, runnable(model), example)
        if captured.state and options.dynamic_shapes is not None:
            raise Error("A model with state runs in fixed shapes, a step at a time. Leave out dynamic_shapes.")
        selection.require_matches(graph)
        modules = modules_of(graph)
        canonicalize(
            captured.module,
            target,
            lambda node: selection.choose(node)[0],
            keep=keep_for(target, selection),
            override_of=selection.override_of,
        )
        selection.require_matches(graph, modules)
        if not runs_float(target):
            require_supported(graph)
        captured = replace(captured, notes=tuple(slim(captured.module, tensors, options)))
        check_canonical(captured.module, tensors, results)
        mark_carried(captured)
        if options.split_outputs:
            if captured.state or options.any_shape:
                raise Error(
                    "split_outputs is for a model with fixed shapes and no state. Return the parts from forward."
                )
            captured = with_split_outputs(captured)
    return replace(captured, pixels=options.pixels)


def _require_written(captured: Captured, model: nn.Module, example: Binding) -> None:
    """Export does not see every way to write a buffer. One that it took for a constant must not change."""
    read = {node.meta.get(SOURCE) for node in captured.module.graph.find_nodes(op="get_attr")}
    if unseen := [name for name in changed_buffers(model, (example.args, example.kwargs)) if name in read]:
        raise Error(
            f"The model changes its buffer {unseen[0]!r} in a way that torch.export does not see, as through .data. "
            "Write it with self.name.copy_(value), or self.name = value."
        )


def _on_bytes(captured: Captured, pixels: Pixels, model: nn.Module, example: Binding) -> tuple[Tensors, Tensors]:
    """Make the graph take bytes. Gives an example of them, and the model's results for it."""
    if len(tensors := example.tensors) != 1 or not tensors[0].is_floating_point():
        given = ", ".join(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
        raise Error(f"Raw pixels are for a model with one float input, and this one takes {given}. Leave them out.")
    scale, shift = (torch.from_numpy(term).float() for term in normalization(pixels, tuple(tensors[0].shape)))
    raw = torch.randint(256, tensors[0].shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    results = tensors_of(outputs_of(model, example.arguments((raw * scale + shift,))))
    take_bytes(captured.module.graph.find_nodes(op="placeholder")[0], scale, shift)
    return (raw,), results


def _export_arguments(model: nn.Module | ExportedProgram, example: Binding, shapes: Any) -> tuple[tuple, dict, Any]:
    args, kwargs = example.args, dict(example.kwargs)
    if isinstance(model, ExportedProgram):
        return args, kwargs, shapes
    parameters = inspect.signature(model.forward).parameters
    # As for torch.export, a starred parameter is one argument, which holds a tuple.
    star = next((i for i, p in enumerate(parameters.values()) if p.kind is p.VAR_POSITIONAL and i < len(args)), None)
    grouped = args if star is None else (*args[:star], tuple(args[star:]))
    names = [*list(parameters)[: len(grouped)], *kwargs]
    if isinstance(shapes, Mapping | tuple | list):
        given = [*grouped, *kwargs.values()]
        specs = _by_argument(shapes, names, given)
        values = [_widened(value, spec) for value, spec in zip(given, specs, strict=True)]
        args, kwargs = tuple(values[: len(grouped)]), dict(zip(kwargs, values[len(grouped) :], strict=True))
        args = args if star is None else (*args[:star], *args[star])
        shapes = dict(zip(names, specs, strict=True))
    # Hugging Face's decoders return their cache unless told not to. It is an object, which no file can give.
    returns_cache = any("Cache" in type(leaf).__name__ for leaf in pytree.tree_leaves(example.result))
    if returns_cache and "use_cache" in parameters and "use_cache" not in names:
        kwargs["use_cache"] = False
        shapes = shapes | {"use_cache": None} if isinstance(shapes, dict) else shapes
    return args, kwargs, shapes


def _by_argument(shapes: Any, names: list[str], values: list[Any]) -> list[Any]:
    if not isinstance(shapes, Mapping):
        if len(shapes) != len(names):
            raise Error(f"dynamic_shapes has {len(shapes)} entries, for the arguments {names}. Give one for each.")
        return list(shapes)
    if unknown := [name for name in shapes if name not in names]:
        raise Error(
            f"dynamic_shapes has the keys {unknown}, but the model is called with {names}. "
            f"Give each argument's axes under its name, as in {{{names[0]!r}: {{0: Dim('batch', max=8)}}}}."
        )
    return [shapes.get(name, pytree.tree_map(lambda _: None, value)) for name, value in zip(names, values, strict=True)]


def _widened(value: Any, spec: Any) -> Any:
    """torch.export fixes any size of 1, such as the default example's batch, so such an axis is repeated."""
    if isinstance(value, torch.Tensor) and isinstance(spec, Mapping | tuple | list):
        dims = dict(spec) if isinstance(spec, Mapping) else dict(enumerate(spec))
        for axis, size in enumerate(value.shape):
            dim = dims.get(axis)
            if size == 1 and not (dim is None or isinstance(dim, int) or dim == Dim.STATIC):
                value = torch.cat([value] * max(getattr(dim, "min", None) or 2, 2), axis)
        return value
    if type(value) is dict and isinstance(spec, Mapping):
        return {key: _widened(item, spec.get(key)) for key, item in value.items()}
    if type(value) in (tuple, list) and isinstance(spec, tuple | list) and len(spec) == len(value):
        return type(value)(map(_widened, value, spec))
    return value
