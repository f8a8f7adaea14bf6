"""Arguments and options that several commands take, and their meanings."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgequant._build.pixels import Pixels
from edgequant._errors import Error

if TYPE_CHECKING:
    from edgequant._data.files import Input, Samples


def _option(panel: str, *names: str, metavar: str, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, show_default=False)


_data_option, _budget_option, _vela_option = (partial(_option, panel) for panel in ("Reading data", "Budget", "Vela"))

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .pt2 file, package.module:factory, file.py:factory, timm:NAME, torchvision:NAME or hf:NAME. "
        "It can run code.",
    ),
]
Weights = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A checkpoint to load into the model: .pt, .pth, .ckpt, .safetensors."),
]
TARGETS = "A name from 'edgequant targets', a TOSA spec string or a target file."
Target = Annotated[str, typer.Option("--target", "-t", help=TARGETS)]
InputShapes = Annotated[
    list[str] | None,
    typer.Option("--input-shape", metavar="1,3,96,96", help="The shape to deploy, batch axis included. One an input."),
]
Precision = Annotated[
    str | None,
    typer.Option(help="Activation and weight bits: a8w8 unless given. 'edgequant targets' lists the others."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--override",
        metavar="NAME=PRECISION",
        help="Another precision, or float, for a module's name, a glob or a class's name. Repeatable.",
    ),
]
States = Annotated[
    list[str] | None,
    typer.Option("--state", metavar="INPUT=OUTPUT", help="An input and the output that feeds it, as h=1. Repeatable."),
]
Out = Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to save the build in.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as JSON.")]

Keys = Annotated[
    list[str] | None,
    _data_option("--array", "--columns", metavar="KEY", help="A .npz's array or a table's columns. One an input."),
]
Limit = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Read at most N samples, evenly spread.", rich_help_panel="Reading data"),
]
Mean = Annotated[str | None, _data_option(metavar="R,G,B", help="Subtracted from pixels. One value serves for all.")]
Std = Annotated[str | None, _data_option(metavar="R,G,B", help="Then divides them.")]
White = Annotated[float | None, _data_option(metavar="1|255", help="A white pixel's value before the mean and std.")]
Resize = Annotated[str | None, _data_option(metavar="stretch|crop", help="How an image takes the input's size.")]
RawPixels = Annotated[
    bool,
    typer.Option(
        "--raw-pixels", help="The file takes a camera's bytes, and normalizes them.", rich_help_panel="Reading data"
    ),
]

FlashKib = Annotated[float | None, _budget_option(metavar="KIB", help="At most so much flash.")]
SramKib = Annotated[float | None, _budget_option(metavar="KIB", help="At most so much working memory.")]
Cycles = Annotated[float | None, _budget_option(metavar="N", help="At most so many NPU cycles, such as 8.6e6.")]
MinSqnrDb = Annotated[float | None, _budget_option(metavar="DB", help="The cheapest model that keeps this SQNR.")]
Metric = Annotated[
    str | None, _budget_option(metavar="FILE.py:NAME", help="A function that scores a model, higher for better.")
]
MaxDrop = Annotated[float | None, _budget_option(metavar="X", help="How far the metric may fall.")]
Recipe = Annotated[Path | None, _budget_option(metavar="PATH", help="Replay the precisions of a recipe.toml.")]

SystemConfig = Annotated[str | None, _vela_option(metavar="NAME", help="The system's section in Vela's config file.")]
MemoryMode = Annotated[str | None, _vela_option(metavar="NAME", help="The memory mode's section there.")]
VelaConfig = Annotated[Path | None, _vela_option(metavar="FILE.ini", help="Your board's file, in place of Arm's.")]
VelaFlags = Annotated[
    list[str] | None, _vela_option("--vela-flag", metavar="WORD", help="Such as --optimise=Size. Repeatable.")
]


def parse_shapes(texts: list[str] | None) -> list[tuple[int, ...]]:
    shapes = []
    for text in texts or []:
        sizes = re.split(r"\s*[,x\s]\s*", text.strip("()[], "))
        if not all(size.isdecimal() and len(size) < 10 and int(size) > 0 for size in sizes):
            raise Error(f"--input-shape {text} is not a shape. Give positive sizes with commas, such as 1,3,96,96.")
        shapes.append(tuple(map(int, sizes)))
    return shapes


def parse_overrides(texts: list[str] | None) -> dict[str, str | None]:
    overrides = {}
    for text in texts or []:
        name, _, precision = (part.strip() for part in text.rpartition("="))
        if not (name and precision):
            raise Error(f"--override {text} is not NAME=PRECISION. Give, for example, 'head=a16w8' or 'head.*=float'.")
        overrides[name] = None if precision == "float" else precision
    return overrides


def parse_state(texts: list[str] | None) -> dict[str | int, str | int]:
    state = {}
    for text in texts or []:
        ends = [int(end) if end.isdecimal() else end for end in map(str.strip, text.split("="))]
        if len(ends) != 2 or "" in ends or ends[0] in state:
            raise Error(f"--state {text} is not INPUT=OUTPUT for a new input. Give names or indices, such as h=1.")
        state[ends[0]] = ends[1]
    return state


def parse_pixels(mean: str | None, std: str | None, white: float | None, resize: str | None) -> dict[str, Any]:
    """The fields of `Pixels` that the user set."""
    fields = {"mean": _numbers("--mean", mean), "std": _numbers("--std", std), "white": white, "resize": resize}
    chosen: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    Pixels(**chosen)  # A bad value is refused before any slow import.
    return chosen


def open_data(
    path: Path,
    inputs: Sequence["Input"],
    usual: Pixels | None,
    chosen: dict[str, Any],
    keys: list[str] | None,
    limit: int | None,
    for_build: object = None,
) -> "Samples":
    """The samples, with the user's `chosen` pixel options over the model's `usual` ones."""
    from edgequant._data.files import plain_pixels, read_samples

    pixels = replace(usual or plain_pixels(inputs), **chosen) if chosen else usual
    if (
        pixels
        and "white" not in chosen
        and chosen
        and pixels.white == 1
        and (max(pixels.mean) > 1 or max(pixels.std) > 16)
    ):
        raise Error(
            "The --mean or --std is far too large for pixels from 0 to 1, as they are without --white. "
            "Add --white 255 if training took them from 0 to 255."
        )
    samples = read_samples(path, inputs, pixels=pixels, keys=keys or (), limit=limit)
    if "resize" in chosen and not samples.holds_images:
        raise Error(f"--resize is for image files, and {path} holds arrays, which are never resized. Leave it out.")
    if chosen and samples.pixels is None:
        raise Error(
            f"--{next(iter(chosen))} is for pixels, and {path} holds arrays that are taken as they are. Leave it out."
        )
    if for_build and samples.holds_images and not pixels and samples.pixels == Pixels():
        raise Error(
            f"The build in {for_build} does not record how images are prepared for it. "
            "Give the --mean and --std of training, or --white 1 for plain values from 0 to 1."
        )
    return samples


def _numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.strip("()[]").replace(",", " ").split()))
    except ValueError:
        raise Error(f"{option} {text} is not a list of numbers. Give, for example, 0.485,0.456,0.406.") from None
