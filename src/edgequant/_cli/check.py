from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgequant._errors import Error

from . import options
from .console import show, show_json, working
from .models import LoadedModel, load_model, with_classes

if TYPE_CHECKING:
    from edgequant._report import Placement


def check(
    model: options.Model,
    target: options.Target = "litert",
    weights: options.Weights = None,
    input_shape: options.InputShapes = None,
    precision: Annotated[str, typer.Option(help="As for compile.")] = "a8w8",
    override: options.Overrides = None,
    io: Annotated[str | None, typer.Option(metavar="integer|uint8|float", help="As for compile.")] = None,
    layout: Annotated[str, typer.Option(metavar="auto|model", help="As for compile.")] = "auto",
    as_json: options.Json = False,
) -> None:
    """Say where each operator would run, and why any is left on the CPU. It needs no calibration data."""
    with working(as_json):
        from edgequant._targets import Precision, load_target

        shapes, overrides = options.parse_shapes(input_shape), options.parse_overrides(override)
        chosen = load_target(target)
        chosen.require(Precision.parse(precision))
        loaded = load_model(model, weights)

        from edgequant._pipeline.flow import place
        from edgequant._pipeline.options import Options

        examples, selected = _examples(model, loaded, shapes), with_classes(overrides, loaded.model)
        asked = Options.checked(target, precision=precision, overrides=selected, io=io, layout=layout)
        placement = place(asked, loaded.model, examples)
    if as_json:
        counts = {place: sum(entry.place == place for entry in placement) for place in ("npu", "cpu")}
        show_json({"target": chosen.name, "precision": precision, **counts, "placement": list(map(asdict, placement))})
    else:
        show(_as_text(placement, f"{chosen.name}, {precision}", chosen.npu is not None))


def _examples(source: str, loaded: LoadedModel, shapes: list[tuple[int, ...]]) -> tuple[Any, ...]:
    """The source's own, or else ones: a valid index, and within the domain of a logarithm or a division."""
    import torch

    from edgequant._data.files import inputs_of

    given = loaded.example_inputs
    if loaded.is_exported:
        return tuple(
            torch.ones(x.shape, dtype=getattr(torch, x.dtype)) for x in inputs_of(loaded.model, "", shapes=shapes)
        )
    if given and not shapes:
        return given
    if not (shapes := shapes or list(loaded.shapes)):
        raise Error(f"{source} does not say what its inputs are. Give each one's shape, as in --input-shape 1,3,96,96.")
    types = [x.dtype for x in given] if given and len(given) == len(shapes) else [torch.float32] * len(shapes)
    return tuple(torch.ones(shape, dtype=dtype) for shape, dtype in zip(shapes, types, strict=True))


def _as_text(placement: "tuple[Placement, ...]", title: str, has_npu: bool) -> str:
    from edgequant._report.evaluation import table

    rows = [("Module", "Operator", "Place", "Why")]
    rows += [(entry.module or "(forward)", entry.operator, entry.place.upper(), entry.reason) for entry in placement]
    on_npu = sum(entry.place == "npu" for entry in placement)
    summary = (
        f"{on_npu} of {len(placement)} operators on the NPU, as the target's limits predict"
        if has_npu
        else "the target takes every operator, and has no NPU's limits to check"
    )
    return f"{table(rows)}\n\n{title}: {summary}."
