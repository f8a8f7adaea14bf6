"""From the user's model to a canonical graph that is checked against it."""

from typing import Any

from torch import nn
from torch.export import ExportedProgram

from edgequant._capture import Captured, canonicalize, capture, require_supported
from edgequant._capture.binding import Binding, tensors_of
from edgequant._progress import step
from edgequant._quantize.selection import Selection, modules_of
from edgequant._report.verification import check_canonical
from edgequant._targets import Target


def canonical(
    model: nn.Module | ExportedProgram,
    example: Binding,
    target: Target,
    selection: Selection,
    dynamic_shapes: Any = None,
) -> Captured:
    with step("Capturing the model"):
        captured = capture(model, example.args, example.kwargs, dynamic_shapes)
        graph = captured.module.graph
        selection.require_matches(graph)
        modules = modules_of(graph)
        canonicalize(captured.module, target, lambda node: selection.choose(node)[0])
        selection.require_matches(graph, modules)
        require_supported(graph)
        check_canonical(captured.module, example.tensors, tensors_of(example.result))
    return captured
