"""torch.export, and a flat graph of our own that shares no structure with the user's model."""

import dataclasses
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from edgequant._build.manifest import Decoder, Join, StatePair
from edgequant._build.pixels import Pixels
from edgequant._data.models import evaluating
from edgequant._errors import Error
from edgequant._torch import FakeTensorMode, pytree, result_structure

from .edits import constant_value
from .marks import SOURCE
from .mutation import assignments_as_writes, remove_mutation


@dataclass(frozen=True)
class Captured:
    """`module` takes the tensors among the flattened arguments, and returns a tuple of those among the results."""

    module: fx.GraphModule
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    results: Any  # The structure of the model's result, with each tensor's index in its place.
    pixels: Pixels | None = None  # How a picture becomes its input, where that is known.
    state: Mapping[StatePair, torch.Tensor] = field(default_factory=dict)  # With the value that each starts from.
    writes: tuple[fx.Node, ...] = ()  # Those that copy a new value into a buffer, until that is made a state.
    joins: tuple[int | Join, ...] = ()  # How the outputs make up the model's own, if those were split.
    notes: tuple[str, ...] = ()  # For the report.
    decoder: Decoder | None = None
    tokenizer: bytes | None = None  # A decoder's, as JSON, if its data came as text.


def capture(model: nn.Module | ExportedProgram, args: tuple, kwargs: dict, dynamic_shapes: Any = None) -> Captured:
    """A program that was exported with dynamic shapes is given those of the example."""
    leaves = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    example = leaves if isinstance(model, ExportedProgram) and dynamic_shapes is None else None
    program = model if isinstance(model, ExportedProgram) else _export(model, args, kwargs, dynamic_shapes)
    captured = flat_copy(program.module(), example)
    if remove_mutation(captured.module.graph):
        # Writes through views need torch's own functionalization, which is too slow to run on every model.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            captured = flat_copy(program.run_decompositions({}).module(), example)
        return dataclasses.replace(captured, writes=tuple(remove_mutation(captured.module.graph)))
    return captured


def _export(model: nn.Module, args: tuple, kwargs: dict, dynamic_shapes: Any) -> ExportedProgram:
    # One tensor given twice is two inputs.
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    try:
        with evaluating(model), assignments_as_writes(model):
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise Error(
            f"torch.export cannot trace {type(model).__name__}{_user_line(error)}: {cause}\n"
            "The usual cause is Python code that depends on a tensor's values (if, .item(), .numpy()). "
            "Write it with tensor operations such as torch.where, or move it out of the model."
        ) from error


def _user_line(error: Exception) -> str:
    lines = [
        f" at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "edgequant", "contextlib")
    ]
    return lines[-1] if lines else ""


def flat_copy(source: fx.GraphModule, inputs: Sequence[torch.Tensor] | None = None) -> Captured:
    """Stored tensors are shared with the source, so passes replace them and never write into them.

    With `inputs`, every shape becomes what it is for those.
    """
    graph, root = fx.Graph(), nn.Module()
    copies: dict[fx.Node, Any] = {}
    for node in source.graph.nodes:
        if node.op == "placeholder" and not isinstance(node.meta.get("val"), torch.Tensor):
            copies[node] = node.meta.get("val")
        elif node.op == "output" or (node.op == "call_module" and not node.users):  # The latter checks input shapes.
            continue
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op in ("get_attr", "call_module"):
                copies[node].target = name = f"stored_{node.name}"
                copies[node].meta[SOURCE] = node.target
                _store(root, name, node)
    leaves = pytree.tree_leaves(fx.map_arg(source.graph.output_node().args[0], copies.__getitem__))
    graph.output(tuple(leaf for leaf in leaves if isinstance(leaf, fx.Node)))
    names, results = _describe_results(source, leaves)
    module = fx.GraphModule(root, graph)
    if inputs is not None:
        _specialize(module, inputs)
    return Captured(module, tuple(str(node.target) for node in graph.find_nodes(op="placeholder")), names, results)


def _specialize(module: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> None:
    expected = [node.meta["val"].shape for node in module.graph.find_nodes(op="placeholder")]
    given = [tensor.shape for tensor in inputs]
    if len(given) != len(expected) or any(
        len(a) != len(b) or any(isinstance(size, int) and size != other for size, other in zip(a, b, strict=True))
        for a, b in zip(expected, given, strict=True)
    ):
        raise Error(f"The graph takes the shapes {[*map(list, expected)]}, but the example has {[*map(list, given)]}.")
    interpreter, mode = fx.Interpreter(module, garbage_collect_values=False), FakeTensorMode(allow_non_fake_inputs=True)
    with torch.no_grad():
        interpreter.run(*(tensor.clone() for tensor in inputs))
    for node, value in interpreter.env.items():
        node.meta["val"] = pytree.tree_map_only(torch.Tensor, lambda t: mode.from_tensor(t, static_shapes=True), value)
    for node in list(module.graph.nodes):
        if node.op == "call_function" and isinstance(size := node.meta["val"], int | bool | float):
            for user in list(node.users):
                user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: size if n is node else n)  # noqa: B023
            module.graph.erase_node(node)


def _store(root: nn.Module, name: str, node: fx.Node) -> None:
    try:
        root.add_module(name, node.graph.owning_module.get_submodule(node.target))  # type: ignore[union-attr, arg-type]
    except AttributeError:
        root.register_buffer(name, constant_value(node))


def _describe_results(source: fx.GraphModule, leaves: list[Any]) -> tuple[tuple[str, ...], Any]:
    tensors = [index for index, leaf in enumerate(leaves) if isinstance(leaf, fx.Node)]
    if not tensors:
        raise Error("The model returns no tensor. Its forward must return what the device is to compute.")
    spec = result_structure(source)
    places = [tensors.index(index) if index in tensors else None for index in range(len(leaves))]
    structure = pytree.tree_unflatten(places, spec) if spec else places[0] if len(places) == 1 else places
    names: dict[int, str] = {}

    def plain(value: Any, path: tuple[str, ...]) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
            value = vars(value)
        if isinstance(value, Mapping):
            return {str(key): plain(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, tuple | list):
            keys = getattr(value, "_fields", None) or [f"{'' if path else 'output_'}{i}" for i in range(len(value))]
            return [plain(item, (*path, key)) for key, item in zip(keys, value, strict=True)]
        if value is not None:
            name = "_".join(path) or "output"
            names[value] = f"{name}_{value}" if name in names.values() else name
        return value

    results = plain(structure, ())
    return tuple(names[index] for index in range(len(tensors))), results
