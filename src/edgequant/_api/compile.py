"""The main job: a model and samples in, a verified build out."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from edgequant._capture import Samples, runnable
from edgequant._errors import Error

from .backends import require_formats
from .build import Build
from .capturing import canonical
from .datafiles import inputs_of, read_samples
from .fitting import observe
from .options import interface_for, one_of, selection_for, target_with, usable_device, whole_number
from .problem import Problem
from .solving import solve


def compile(
    model: nn.Module | ExportedProgram,
    calibration: Any,
    target: str | os.PathLike[str] = "litert",
    *,
    example_inputs: Any = None,
    precision: str = "a8w8",
    overrides: Mapping[str | type[nn.Module], str | None] | None = None,
    effort: str = "default",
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
    selection = selection_for(chosen, precision, overrides, group_size)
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
    samples = Samples(module, calibration, example_inputs, program)
    notes = samples.binding.notes
    if program is None and any(part.training for part in module.modules()):
        notes += ("The model is in training mode. It was compiled as in eval mode, and left as it was.",)
    captured = canonical(program or module, samples.binding, chosen, selection, dynamic_shapes)
    problem = Problem(captured, chosen, selection, effort, io, layout, device, seed, dynamic_shapes, notes)
    return solve(problem, observe(problem, samples))
