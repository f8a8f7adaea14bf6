"""The main job: a model and samples in, a verified build out."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from edgequant._build.build import Build
from edgequant._build.pixels import Pixels
from edgequant._data.models import borrowed
from edgequant._pipeline import flow
from edgequant._pipeline.budget import Budget
from edgequant._pipeline.options import Options
from edgequant._pipeline.results import compiled_build, lowered_build
from edgequant._pipeline.training import Training
from edgequant._search.search import search
from edgequant._search.trials import float_score


def compile(
    model: nn.Module | ExportedProgram,
    calibration: Any,
    target: str | os.PathLike[str] = "litert",
    *,
    example_inputs: Any = None,
    precision: str | None = None,
    overrides: Mapping[Any, str | None] | None = None,
    effort: str = "default",
    budget: Budget | None = None,
    recipe: str | os.PathLike[str] | None = None,
    io: str | None = None,
    layout: str = "auto",
    name: str | None = None,
    device: str | torch.device = "cpu",
    seed: int = 0,
    group_size: int | None = None,
    dynamic_shapes: Any = None,
    pixels: Pixels | None = None,
    state: Mapping[Any, Any] | None = None,
    context: int | None = None,
    split_outputs: bool = False,
    training: Training | None = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    vela_config: str | os.PathLike[str] | None = None,
    vela_flags: Sequence[str] | None = None,
) -> Build:
    """Quantize a model, write its files for a target, and verify them in the real runtime.

    The model is never changed. docs/api.md describes the arguments.
    """
    options = Options.checked(
        target,
        precision=precision,
        overrides=overrides,
        effort=effort,
        budget=budget,
        recipe=recipe,
        io=io,
        layout=layout,
        name=name,
        device=device,
        seed=seed,
        group_size=group_size,
        dynamic_shapes=dynamic_shapes,
        pixels=pixels,
        state=state,
        context=context,
        training=training,
        split_outputs=split_outputs,
        system_config=system_config,
        memory_mode=memory_mode,
        vela_config=vela_config,
        vela_flags=vela_flags,
    )
    with borrowed(model):
        baseline = float_score(budget, model) if budget and budget.metric else None
        problem = flow.pose(options, model, calibration, example_inputs)
        return compiled_build(search(problem, baseline) if budget else flow.solve(problem))


def lower(
    quantized: nn.Module | ExportedProgram,
    example_inputs: Any,
    target: str | os.PathLike[str] = "litert",
    *,
    io: str | None = None,
    layout: str = "auto",
    name: str | None = None,
) -> Build:
    """Write and verify a target's files from a graph in Q/DQ form: after QAT, or from any PT2E quantizer.

    The graph is never changed. What it leaves in float stays in float, and the report lists that.
    """
    options = Options.checked(target, is_quantized=True, io=io, layout=layout, name=name)
    with borrowed(quantized):
        return lowered_build(flow.lower(options, quantized, example_inputs))
