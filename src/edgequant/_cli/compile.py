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

_CONTEXT = 512


def compile(
    model: options.Model,
    calibration: Annotated[
        Path,
        typer.Option(
            "--calibration", "-c", metavar="DATA", help="Arrays, images, CSV, WAV or text: a file or a folder."
        ),
    ],
    out: options.Out,
    target: Annotated[
        str | None,
        typer.Option("--target", "-t", help=f"{options.TARGETS} litert unless given; for a decoder, xnnpack."),
    ] = None,
    weights: options.Weights = None,
    input_shape: options.InputShapes = None,
    state: options.States = None,
    context: Annotated[
        int | None, typer.Option(metavar="N", help=f"The tokens that a decoder's cache holds: {_CONTEXT} for hf:NAME.")
    ] = None,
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
    split_outputs: Annotated[
        bool, typer.Option("--split-outputs", help="Write the parts of a concatenated output as outputs of their own.")
    ] = False,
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
        from edgequant._data.files import find_files
        from edgequant._data.files.text import read_text
        from edgequant._targets import Precision, load_target

        # What is quick to check comes before the model, whose loading takes seconds.
        shapes, overrides = options.parse_shapes(input_shape), options.parse_overrides(override)
        pairs, pixel_options = options.parse_state(state), options.parse_pixels(mean, std, white, resize)
        is_decoder = context is not None or model.startswith("hf:")
        chosen = load_target(target := target or ("xnnpack" if is_decoder else "litert"))
        if precision is not None:
            chosen.require(Precision.parse(precision))
        costs = {"flash_kib": flash_kib, "sram_kib": sram_kib, "cycles": cycles}
        floors = {"min_sqnr_db": min_sqnr_db, "max_drop": max_drop}
        floors["metric"] = None if metric is None else resolve(metric)
        given: dict[str, Any] = {key: value for key, value in (costs | floors).items() if value is not None}
        budget = edgequant.Budget(**given) if given else None
        if not is_decoder:
            find_files(calibration)
        else:
            reading = input_shape, state, keys, limit, mean, std, white, resize, raw_pixels
            if any(reading):
                raise Error(
                    "A decoder reads one text file, so leave out the options on shapes, state and reading data."
                )
            read_text(calibration)
        check_destination(out, file_names(chosen, name or "model"))

        loaded = load_model(model, weights)
        if not is_decoder:
            data = _data(loaded, calibration, shapes, pairs, keys, limit, pixel_options, raw_pixels)
        else:
            most = getattr(getattr(loaded.model, "config", None), "max_position_embeddings", _CONTEXT)
            data = {"calibration": calibration, "context": min(_CONTEXT, most) if context is None else context}
        build = edgequant.compile(
            loaded.model,
            target=target,
            precision=precision,
            overrides=with_classes(overrides, loaded.model) or None,
            effort=effort,
            budget=budget,
            recipe=recipe,
            layout=layout,
            split_outputs=split_outputs,
            name=name,
            seed=seed,
            group_size=group_size,
            system_config=system_config,
            memory_mode=memory_mode,
            vela_config=vela_config,
            vela_flags=vela_flags or None,
            io=io,
            device=device or "cpu",
            **data,
        )
        build.save(out)
        manifest = manifest_of(build)
    if as_json:
        show_json({"folder": str(out), "manifest": manifest.to_dict(), "report": build.report.to_dict()})
    else:
        show(f"{build.report}\n\nSaved in {out}: {', '.join(manifest.files.values())}")


def _data(
    loaded: LoadedModel,
    path: Path,
    shapes: list[tuple[int, ...]],
    pairs: Any,
    keys: list[str] | None,
    limit: int | None,
    pixel_options: Any,
    raw_pixels: bool,
) -> dict[str, Any]:
    """The arguments of `compile` that say what the model is fed."""
    from edgequant._data.files import Input, inputs_of

    example = _first_step(loaded, shapes) if pairs else None if shapes else loaded.example_inputs
    inputs = inputs_of(loaded.model, path, example_inputs=example, shapes=shapes or loaded.shapes, keys=keys or ())
    samples = options.open_data(path, Input.without(pairs, inputs), loaded.pixels, pixel_options, keys, limit)
    pixels = samples.pixels or loaded.pixels
    if raw_pixels and pixels is None:
        raise Error(
            f"--raw-pixels needs the scale of the model's pixels, and {path} holds other arrays. "
            "Calibrate on images or uint8 arrays, with the --mean and --std of training."
        )
    return {
        "calibration": samples,
        "example_inputs": None if loaded.is_exported and not shapes else example if pairs else samples.example(inputs),
        "state": pairs,
        "pixels": pixels and replace(pixels, raw=raw_pixels),
    }


def _first_step(loaded: LoadedModel, shapes: list[tuple[int, ...]]) -> Any:
    """The source's own example, whose state a stream starts from, or else zeros."""
    import torch

    if not (shapes or loaded.example_inputs or loaded.is_exported):
        raise Error("--state needs each input's shape, the state's too. Give them in order with --input-shape.")
    return tuple(map(torch.zeros, shapes)) or loaded.example_inputs
