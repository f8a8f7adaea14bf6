"""A build from a graph that is already quantized."""

import os
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from edgequant._capture import Captured, canonicalize, capture, flat_copy, require_supported, run_stacked
from edgequant._capture.binding import tensors_of
from edgequant._errors import Error
from edgequant._ops import read
from edgequant._quantize.qdq import parse
from edgequant._report import Report
from edgequant._report.quality import Run
from edgequant._targets import Precision, load_target

from .backends import Job, build_for, require_formats
from .build import Build
from .options import one_of


def lower(
    quantized: nn.Module | ExportedProgram,
    example_inputs: Any,
    target: str | os.PathLike[str] = "litert",
    *,
    io: str | None = None,
    layout: str = "auto",
) -> Build:
    """Write and verify a target's files from a graph in Q/DQ form: after QAT, or from any PT2E quantizer.

    The graph is never changed. What it leaves in float stays in float, and the report lists that.
    """
    chosen = load_target(target)
    io = one_of("io", "integer" if io is None else io, ("integer", "uint8", "float"))
    one_of("layout", layout, ("auto", "model"))
    require_formats(chosen)
    inputs = tensors_of(example_inputs)
    captured = _captured(quantized, example_inputs, inputs)
    graph = captured.module.graph
    if not any(parse(node) for node in graph.nodes):
        raise Error("The graph has no quantize or dequantize node. Convert it first, or pass a float model to compile.")
    canonicalize(captured.module)
    require_supported(graph)
    precisions = _precisions(graph)
    for precision in precisions:
        chosen.require(precision)

    outputs = run_stacked(captured.module, [tensor[None] for tensor in inputs])
    run = Run(tuple(tensor.numpy() for tensor in inputs), tuple(tensor[0].numpy() for tensor in outputs))
    report = Report(chosen.name, ", ".join(sorted(map(str, precisions))) or "no weights")
    against = "example, against the Q/DQ graph and not the float model"
    return build_for(Job(captured.module, captured, chosen, io, layout, [run], against, report))


def _captured(quantized: nn.Module | ExportedProgram, example: Any, inputs: tuple[torch.Tensor, ...]) -> Captured:
    """An exported graph is not traced again, which keeps its modules' names and what its quantizer marked."""
    module = quantized.module() if isinstance(quantized, ExportedProgram) else quantized
    if not isinstance(module, nn.Module):
        raise Error(f"lower takes a converted GraphModule or an ExportedProgram, not {type(quantized).__name__}.")
    if not inputs:
        raise Error(f"example_inputs must be a tensor, or a tuple or dict of tensors, not {example!r:.80}.")
    if isinstance(module, fx.GraphModule) and _is_aten(module.graph):
        return flat_copy(module, inputs)
    if isinstance(example, dict):
        return capture(module, (), example)
    return capture(module, tuple(example) if isinstance(example, tuple | list) else (example,), {})


def _is_aten(graph: fx.Graph) -> bool:
    return all("val" in node.meta for node in graph.find_nodes(op="placeholder"))


def _precisions(graph: fx.Graph) -> set[Precision]:
    found = set()
    for call in filter(None, map(read, graph.nodes)):
        weight, x = (parse(node) if node else None for node in (call.weight, *call.inputs[:1]))
        if weight and x:
            bits = 16 if x.dtype == torch.int16 else 8
            found.add(Precision(bits, weight.qmax.bit_length() + 1, dynamic=x.dynamic))
    return found
