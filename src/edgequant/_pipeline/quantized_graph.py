"""A graph that is already in Q/DQ form, made canonical at the shapes to deploy."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.export import ExportedProgram

from edgequant._capture import Captured, capture, flat_copy, require_supported, run_stacked
from edgequant._capture.batch_size import free_batch
from edgequant._capture.marks import PEAK
from edgequant._data.tensors import tensors_of
from edgequant._errors import Error
from edgequant._ops import dtype_of, read, shape_of
from edgequant._quantize.float_operators import keep_for, runs_float
from edgequant._quantize.pt2e.observers import is_prepared
from edgequant._quantize.qdq import parse
from edgequant._targets import Precision, Target
from edgequant._torch import pytree
from edgequant._transform import canonicalize
from edgequant._transform.modes import plain_norms, to_inference
from edgequant._verify.quality import Run


def quantized_graph(quantized: nn.Module | ExportedProgram, example: Any, target: Target) -> tuple[Captured, Run]:
    """With the example and what the graph gives for it."""
    captured, inputs = _captured(quantized, example)
    graph = captured.module.graph
    if captured.writes:
        raise Error(
            f"The graph changes its own tensors when it runs ({captured.writes[0].args[0]}). Take its state as an "
            "argument and return the new one, or pass the float model to compile."
        )
    if not any(parse(node) for node in graph.nodes):
        raise Error("The graph has no quantize or dequantize node. Convert it first, or pass a float model to compile.")
    canonicalize(captured.module, keep=keep_for(target))
    if not runs_float(target):
        require_supported(graph)
    for precision in precisions_in(graph):
        target.require(precision)
    outputs = run_stacked(captured.module, [tensor[None] for tensor in inputs], _raise_peaks)
    return captured, Run(tuple(tensor.numpy() for tensor in inputs), tuple(tensor[0].numpy() for tensor in outputs))


def _captured(quantized: nn.Module | ExportedProgram, example: Any) -> tuple[Captured, tuple[torch.Tensor, ...]]:
    """An exported graph is not traced again, which keeps its modules' names and what its quantizer marked."""
    module = quantized.module() if isinstance(quantized, ExportedProgram) else quantized
    if not isinstance(module, nn.Module):
        raise Error(f"lower takes a converted GraphModule or an ExportedProgram, not {type(quantized).__name__}.")
    if is_prepared(module):
        raise Error("The graph is prepared but not converted. Pass it through edgequant.convert first.")
    example = pytree.tree_map_only(np.ndarray, torch.from_numpy, example)
    example = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), example)
    if not (inputs := tensors_of(example)):
        raise Error(f"example_inputs must be a tensor, or a tuple or dict of tensors, not {example!r:.80}.")
    if not (isinstance(module, fx.GraphModule) and _is_aten(module.graph)):
        args = tuple(example) if isinstance(example, tuple | list) else (example,)
        return (capture(module, (), example) if isinstance(example, dict) else capture(module, args, {})), inputs
    captured = flat_copy(module)
    if isinstance(example, dict) and set(example) == set(captured.input_names):
        inputs = tuple(example[name] for name in captured.input_names)
    plain_norms(captured.module.graph)
    to_inference(captured.module.graph)
    return replace(captured, module=_shaped_for(captured.module.cpu(), inputs)), inputs


def _shaped_for(module: fx.GraphModule, inputs: tuple[torch.Tensor, ...]) -> fx.GraphModule:
    """The graph with the example's shapes. A model is trained at one batch size and deployed at another."""
    placeholders = module.graph.find_nodes(op="placeholder")
    exported, given = [list(shape_of(node)) for node in placeholders], [list(tensor.shape) for tensor in inputs]
    if any(isinstance(size := a[0], int) and [size] != b[:1] for a, b in zip(exported, given, strict=False) if a):
        free_batch(module)
    for node, tensor in zip(placeholders, inputs, strict=False):
        if tensor.dtype != dtype_of(node):
            raise Error(f"The graph takes {node.target} as {dtype_of(node)}, but the example is {tensor.dtype}.")
        if tensor.ndim == len(shape_of(node)) > 0 and isinstance(shape_of(node)[0], int):
            node.meta["val"] = node.meta["val"].new_empty(len(tensor), *shape_of(node)[1:])
    try:
        return flat_copy(module, inputs).module
    except RuntimeError as error:
        raise Error(
            f"The graph was exported for the shapes {exported}, and does not run on {given} "
            f"({str(error).splitlines()[0]}). Export it with those, or with dynamic_shapes."
        ) from error


def _is_aten(graph: fx.Graph) -> bool:
    return all("val" in node.meta for node in graph.find_nodes(op="placeholder"))


def precisions_in(graph: fx.Graph) -> set[Precision]:
    found = set()
    for call in filter(None, map(read, graph.nodes)):
        weight, x = (parse(node) if node else None for node in (call.weight, *call.inputs[:1]))
        if weight and x:
            bits = 16 if x.dtype == torch.int16 else 8
            found.add(Precision(bits, weight.qmax.bit_length() + 1, dynamic=x.dynamic))
    return found


def _raise_peaks(node: fx.Node, values: torch.Tensor) -> None:
    """The file is checked on the example, which may go beyond all that calibration saw."""
    for user in node.users:
        if PEAK in user.meta:
            user.meta[PEAK] = max(user.meta[PEAK], float(values.abs().max()))
