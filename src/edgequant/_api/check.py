"""Where each operator of a model would run on a target, from the model and its input shapes alone."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from edgequant._backends.npu import placements, predict
from edgequant._backends.tosa.backend import specification
from edgequant._data.models import runnable
from edgequant._data.samples import Samples
from edgequant._lower import check_rewrites, integer_graph
from edgequant._lower.placement import check_limits
from edgequant._pipeline.graphs import canonical
from edgequant._pipeline.options import interface_for, selection_for, target_with
from edgequant._quantize.insertion import insert_qdq
from edgequant._quantize.parameters import round_to_nearest
from edgequant._quantize.planner import make_plan
from edgequant._report import Placement

# Stands in for calibration. Placement goes by shapes, types and weights, and not by the activations' ranges.
_ANY_RANGE = (-4.0, 4.0)


def check(
    model: nn.Module | ExportedProgram,
    example_inputs: tuple[Any, ...],
    target: str | os.PathLike[str],
    *,
    precision: str = "a8w8",
    overrides: Mapping[Any, str | None] | None = None,
    io: str | None = None,
    layout: str = "auto",
) -> tuple[Placement, ...]:
    """A model that the target cannot take is the Error that compiling would give."""
    chosen = target_with(target)
    check_rewrites(chosen)
    check_limits(chosen)
    selection = selection_for(chosen, precision, overrides)
    io = interface_for(selection, io, layout)
    module, program = runnable(model), model if isinstance(model, ExportedProgram) else None
    binding = Samples(module, [example_inputs], example_inputs, program).binding
    captured = canonical(program or module, binding, chosen, selection)
    plan = make_plan(captured.module.graph, chosen, selection)
    if not {"tflite", "tosa"} & set(chosen.formats):
        return tuple(
            Placement(step.module, step.operator, "cpu", "" if step.precision else f"it is in float: {step.reason}")
            for step in plan
        )

    simulation = insert_qdq(captured.module, plan, round_to_nearest(plan, lambda _: _ANY_RANGE))
    graph = integer_graph(simulation, captured.input_names, captured.output_names, chosen, io, layout)
    if "tflite" in chosen.formats:
        from edgequant._backends.tflite import legalize

        graph = legalize(graph, chosen)
    else:
        from edgequant._backends.tosa import write

        write(graph, specification(chosen))
    if chosen.npu:
        return placements(graph, predict(graph, chosen))
    return placements(graph, {node: "it is in float" if node.output.dtype == "float32" else "" for node in graph.nodes})
