"""The parameters at the edges of an FX graph: the first Q after an input, or the last DQ before an output."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from edgequant._errors import suggest
from edgequant._quantize.qdq import InvalidValue, parse
from edgequant._quantize.qdq.quant_args import QuantArgs, check_index, quant_args_of
from edgequant._torch import pytree

from .movers import moved_from


def extract_input_shapes_from_graph(module: fx.GraphModule) -> dict[int, tuple[int, ...]]:
    """The shape of each tensor input, by position. A dynamic size is a `torch.SymInt`."""
    values = (node.meta.get("val") for node in inputs_of(module))
    return {index: tuple(value.shape) for index, value in enumerate(values) if isinstance(value, torch.Tensor)}


def extract_input_quant_params_from_graph(module: fx.GraphModule, input_names: Sequence[str]) -> dict[int, QuantArgs]:
    """The (scale, zero point, min, max, dtype) of the named inputs, by their position in the model."""
    if isinstance(input_names, str):
        raise InvalidValue(f"The input names are one string. Give a list: [{input_names!r}].")
    names_at: dict[int, list[str]] = {}
    for name in input_names:
        names_at.setdefault(_position(module, name), []).append(name)
    return {index: quant_args_after(module, names) for index, names in names_at.items()}


def extract_quant_params_through_permute(module: fx.GraphModule) -> dict[int, QuantArgs]:
    """The parameters of every input that is quantized, at once or after data movers, by position."""
    found = {index: _after([node]) for index, node in enumerate(inputs_of(module))}
    return {index: args for index, args in found.items() if args is not None}


def extract_output_dequant_params(module: fx.GraphModule, output_index: int = 0) -> QuantArgs:
    """The (scale, zero point, min, max, dtype) that an output was dequantized with, before any data movers."""
    outputs = _outputs_of(module)
    check_index(output_index, len(outputs), "output")
    args, ends = _before(outputs[output_index], output_index)
    if args is None:
        raise InvalidValue(
            f"Could not find dequantize_per_tensor with fixed parameters behind output {output_index}, which comes "
            f"from {', '.join(map(str, ends))}. Quantize that operator statically, or keep this output in float."
        )
    return args


def extract_output_dequant_params_through_permute(module: fx.GraphModule, output_index: int = 0) -> QuantArgs:
    """`extract_output_dequant_params`, under the name that ExecuTorch uses for channels-last models."""
    return extract_output_dequant_params(module, output_index)


def extract_all_output_dequant_params(module: fx.GraphModule) -> list[QuantArgs | None]:
    """The parameters of each output, or None for one that is not dequantized: what QuantizedOutputWrapper takes."""
    return [_before(output, index)[0] for index, output in enumerate(_outputs_of(module))]


def _outputs_of(module: fx.GraphModule) -> list[Any]:
    return pytree.tree_leaves(_graph_of(module).output_node().args[0])


def _before(output: Any, index: int) -> tuple[QuantArgs | None, list[Any]]:
    """An output's parameters, and the nodes that it comes from."""
    ends = _ends(output, downstream=False) if isinstance(output, fx.Node) else [output]
    found = {_quant_args(end, quantizes=False) for end in ends}
    return None if None in found else _agreed(found, f"Output {index}"), ends


def inputs_of(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in _graph_of(module).nodes if node.op == "placeholder"]


def quant_args_after(module: fx.GraphModule, names: Sequence[str]) -> QuantArgs:
    """The one set of parameters that all the named nodes are quantized with."""
    nodes = [_named(module, name) for name in names]
    for node in nodes:
        if _after([node]) is None:
            raise InvalidValue(
                f"Could not find quantization parameters for input {node.name!r}: no data movers lead from it to a "
                "quantize_per_tensor with fixed parameters. Quantize its readers statically, or keep it in float."
            )
    args = _after(nodes)
    assert args is not None
    return args


def _after(nodes: list[fx.Node]) -> QuantArgs | None:
    found = {_quant_args(end, quantizes=True) for node in nodes for end in _ends(node, downstream=True)}
    return _agreed(found - {None}, f"Input {' with '.join(repr(node.name) for node in nodes)}")


def _ends(start: fx.Node, *, downstream: bool) -> list[fx.Node]:
    """The nearest nodes on each path from `start` that do more than move its values."""

    def steps(node: fx.Node) -> Iterator[tuple[fx.Node, bool]]:
        """Each neighbour, and whether the search goes on beyond it."""
        if downstream:
            yield from ((user, node in moved_from(user)) for user in node.users)
        elif sources := moved_from(node):
            yield from ((source, True) for source in sources)
        else:
            yield node, False

    ends: dict[fx.Node, None] = {}
    pending, seen = [start], {start}
    while pending:
        for neighbour, goes_on in steps(pending.pop()):
            if not goes_on:
                ends[neighbour] = None
            elif neighbour not in seen:
                seen.add(neighbour)
                pending.append(neighbour)
    return list(ends)


def _quant_args(node: fx.Node, *, quantizes: bool) -> QuantArgs | None:
    qdq = parse(node)
    return quant_args_of(qdq) if qdq and qdq.quantizes == quantizes else None


def _agreed(found: set[QuantArgs | None], subject: str) -> QuantArgs | None:
    if len(found) > 1:
        raise InvalidValue(
            f"{subject} has parts with different quantization parameters: {' and '.join(sorted(map(str, found)))}. "
            "Give the wrapper explicit parameters that cover them all, or make the parts share one observer."
        )
    return next(iter(found), None)


def _named(module: fx.GraphModule, name: str) -> fx.Node:
    # FX renames an argument that shadows a builtin, such as `input`; its target keeps the user's spelling.
    inputs = {str(node.target): node for node in inputs_of(module)}
    nodes = {node.name: node for node in module.graph.nodes} | inputs
    if name not in nodes:
        raise InvalidValue(f"Could not find input {name!r}: the inputs are {list(inputs)}.{suggest(str(name), inputs)}")
    return nodes[name]


def _position(module: fx.GraphModule, name: str) -> int:
    """The position of the input that a node is, or is a part of."""
    origins = _ends(_named(module, name), downstream=False)
    inputs = inputs_of(module)
    if len(origins) != 1 or origins[0] not in inputs:
        raise InvalidValue(f"Node {name!r} is not an input or a part of one. Name one of {[n.name for n in inputs]}.")
    return inputs.index(origins[0])


def _graph_of(module: fx.GraphModule) -> fx.Graph:
    if not isinstance(getattr(module, "graph", None), fx.Graph):
        raise InvalidValue(f"{type(module).__name__} has no FX graph. Give the module that convert_pt2e returned.")
    if isinstance(module, torch.export.ExportedProgram):
        raise InvalidValue("An ExportedProgram counts its weights among its inputs. Give its .module() instead.")
    return module.graph
