"""The main job: a model and samples in, a verified build out."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from edgequant._backends.registry import require_formats
from edgequant._build.build import Build
from edgequant._data.files import inputs_of, read_samples
from edgequant._data.models import evaluating, runnable
from edgequant._data.samples import Samples
from edgequant._errors import Error
from edgequant._pipeline.budget import Budget, require_measurable, score
from edgequant._pipeline.flow import solve
from edgequant._pipeline.graphs import canonical
from edgequant._pipeline.observations import observe
from edgequant._pipeline.options import (
    interface_for,
    one_of,
    selection_for,
    target_with,
    usable_device,
    whole_number,
    with_arena_cache,
)
from edgequant._pipeline.problem import Problem
from edgequant._pipeline.recipe import read_recipe
from edgequant._search.search import search


def compile(
    model: nn.Module | ExportedProgram,
    calibration: Any,
    target: str | os.PathLike[str] = "litert",
    *,
    example_inputs: Any = None,
    precision: str | None = None,
    overrides: Mapping[str | type[nn.Module], str | None] | None = None,
    effort: str = "default",
    budget: Budget | None = None,
    recipe: str | os.PathLike[str] | None = None,
    io: str | None = None,
    layout: str = "auto",
    device: str | torch.device = "cpu",
    seed: int = 0,
    group_size: int | None = None,
    dynamic_shapes: Any = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    vela_config: str | os.PathLike[str] | None = None,
    vela_flags: Sequence[str] | None = None,
) -> Build:
    """Quantize a model, write its files for a target, and verify them in the real runtime.

    The model is never changed. docs/api.md describes the arguments.
    """
    chosen = target_with(target, system_config, memory_mode, vela_config, vela_flags)
    replayed = None
    if recipe is None:
        precision = "a8w8" if precision is None else precision
        is_searched = budget is not None and precision == "dynamic"
        selection = selection_for(chosen, precision, overrides, group_size, lenient=is_searched)
    else:
        _refuse_beside_recipe(precision=precision, overrides=overrides, group_size=group_size, budget=budget)
        replayed = read_recipe(recipe, chosen)
        chosen, selection = replayed.target, replayed.selection
    if budget is not None:
        require_measurable(budget, chosen)
        chosen = with_arena_cache(chosen, int(budget.sram_kib * 1024)) if budget.sram_kib else chosen
    io = interface_for(selection, io, layout)
    one_of("effort", effort, ("fast", "default", "best"))
    whole_number("seed", seed, 0)
    device = usable_device(device)
    if dynamic_shapes is not None and not chosen.dynamic_shapes:
        raise Error(f"Target {chosen.name} runs static shapes only, so leave out dynamic_shapes or use 'xnnpack'.")
    require_formats(chosen)

    module = runnable(model)
    program = model if isinstance(model, ExportedProgram) else None
    if isinstance(calibration, str | os.PathLike):
        example = (example_inputs,) if hasattr(example_inputs, "shape") else example_inputs
        calibration = read_samples(calibration, inputs_of(model, calibration, example_inputs=example))
    samples = Samples(module, calibration, example_inputs, program, any_shape=dynamic_shapes is not None)
    notes = samples.binding.notes
    if program is None and any(part.training for part in module.modules()):
        notes += ("The model is in training mode. It was compiled as in eval mode, and left as it was.",)
    captured = canonical(program or module, samples.binding, chosen, selection, dynamic_shapes)
    selection = replayed.applied_to(captured.module.graph) if replayed else selection
    problem = Problem(captured, chosen, selection, effort, io, layout, device, seed, dynamic_shapes, notes)
    if budget is None:
        return solve(problem, observe(problem, samples)).explained()
    baseline = None
    if budget.metric:
        with evaluating(module):
            baseline = score(budget, module)
    # A budget is judged on samples that were held out, which the fast effort would not do.
    observed = observe(replace(problem, effort="default" if effort == "fast" else effort), samples)
    if budget.min_sqnr_db is not None and observed.evidence is None:
        raise Error("min_sqnr_db is judged on held-out samples, and one sample leaves none. Pass about a hundred.")
    return search(problem, observed, budget, group_size or 32, baseline).explained()


def _refuse_beside_recipe(**arguments: object) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise Error(f"A recipe sets every precision, so leave out {' and '.join(given)}, or edit the recipe.")
