from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import edgequant
from edgequant._errors import Error

from . import options
from .console import show, show_json, working
from .models import LoadedModel, load_model, with_classes
from .references import resolve


def compile(
    model: options.Model,
    calibration: Annotated[
        Path,
        typer.Option("--calibration", "-c", metavar="DATA", help="Arrays, images, CSV or WAV: a file or a folder."),
    ],
    out: options.Out,
    target: options.Target = "litert",
    weights: options.Weights = None,
    input_shape: options.InputShapes = None,
    state: options.States = None,
    precision: options.Precision = None,
    override: options.Overrides = None,
    effort: Annotated[
        str, typer.Option(metavar="fast|default|best", help="How much work goes into accuracy.")
    ] = "default",
    io: Annotated[
        str | None, typer.Option(metavar="integer|uint8|float", help="The type of the file's inputs and outputs.")
    ] = None,
    layout: Annotated[
        str, typer.Option(metavar="auto|model", help="'model' keeps PyTorch's order of axes in inputs and outputs.")
    ] = "auto",
    name: Annotated[
        str | None, typer.Option("--name", metavar="WORD", help="Starts the C symbols and file names, for 'model'.")
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Where calibration runs.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same files.")] = 0,
    group_size: Annotated[int | None, typer.Option(metavar="N", help="Weights a scale, at 8da4w.")] = None,
    flash_kib: options.FlashKib = None,
    sram_kib: options.SramKib = None,
    cycles: options.Cycles = None,
    min_sqnr_db: options.MinSqnrDb = None,
    metric: options.Metric = None,
    max_drop: options.MaxDrop = None,
    recipe: options.Recipe = None,
    system_config: options.SystemConfig = None,
    memory_mode: options.MemoryMode = None,
    vela_config: options.VelaConfig = None,
    vela_flags: options.VelaFlags = None,
    keys: options.Keys = None,
    limit: options.Limit = None,
    mean: options.Mean = None,
    std: options.Std = None,
    white: options.White = None,
    resize: options.Resize = None,
    raw_pixels: options.RawPixels = False,
    as_json: options.Json = False,
) -> None:
    """Quantize a model, verify its file in the real runtime, and save the build."""
    with working(as_json):
        from edgequant._backends.table import file_names
        from edgequant._build.build import manifest_of
        from edgequant._build.storage import check_destination
        from edgequant._data.files import Input, find_files, inputs_of
        from edgequant._targets import Precision, load_target

        # What is quick to check comes before the model, whose loading takes seconds.
        shapes, overrides = options.parse_shapes(input_shape), options.parse_overrides(override)
        pairs, pixel_options = options.parse_state(state), options.parse_pixels(mean, std, white, resize)
        chosen = load_target(target)
        if precision is not None:
            chosen.require(Precision.parse(precision))
        costs = {"flash_kib": flash_kib, "sram_kib": sram_kib, "cycles": cycles}
        floors = {"min_sqnr_db": min_sqnr_db, "max_drop": max_drop}
        floors["metric"] = None if metric is None else resolve(metric)
        given: dict[str, Any] = {key: value for key, value in (costs | floors).items() if value is not None}
        budget = edgequant.Budget(**given) if given else None
        find_files(calibration)
        check_destination(out, file_names(chosen, name or "model"))

        loaded = load_model(model, weights)
        example = _first_step(loaded, shapes) if pairs else None if shapes else loaded.example_inputs
        inputs = inputs_of(
            loaded.model,
            calibration,
            example_inputs=example,
            shapes=shapes or loaded.shapes,
            keys=keys or (),
        )
        samples = options.open_data(
            calibration, Input.without(pairs, inputs), loaded.pixels, pixel_options, keys, limit
        )
        pixels = samples.pixels or loaded.pixels
        if raw_pixels and pixels is None:
            raise Error(
                f"--raw-pixels needs the scale of the model's pixels, and {calibration} holds other arrays. "
                "Calibrate on images or uint8 arrays, with the --mean and --std of training."
            )
        build = edgequant.compile(
            loaded.model,
            samples,
            target,
            example_inputs=None if loaded.is_exported and not shapes else example if pairs else samples.example(inputs),
            state=pairs,
            precision=precision,
            overrides=with_classes(overrides, loaded.model) or None,
            effort=effort,
            budget=budget,
            recipe=recipe,
            layout=layout,
            name=name,
            seed=seed,
            group_size=group_size,
            pixels=pixels and replace(pixels, raw=raw_pixels),
            system_config=system_config,
            memory_mode=memory_mode,
            vela_config=vela_config,
            vela_flags=vela_flags or None,
            **{key: value for key, value in (("io", io), ("device", device)) if value is not None},
        )
        build.save(out)
        manifest = manifest_of(build)
    if as_json:
        show_json({"folder": str(out), "manifest": manifest.to_dict(), "report": build.report.to_dict()})
    else:
        show(f"{build.report}\n\nSaved in {out}: {', '.join(manifest.files.values())}")


def _first_step(loaded: LoadedModel, shapes: list[tuple[int, ...]]) -> Any:
    """The source's own example, whose state a stream starts from, or else zeros."""
    import torch

    if not (shapes or loaded.example_inputs or loaded.is_exported):
        raise Error("--state needs each input's shape, the state's too. Give them in order with --input-shape.")
    return tuple(map(torch.zeros, shapes)) or loaded.example_inputs
