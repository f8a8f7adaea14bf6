import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from edgequant._errors import Error

from . import options
from .console import show, show_json, working
from .models import load_model


def evaluate(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Saved builds of one model.")],
    model: Annotated[str, typer.Option("--model", "-m", metavar="MODEL", help="The float model, as for compile.")],
    data: Annotated[
        Path,
        typer.Option("--data", "-d", metavar="DATA", help="Held-out samples. A folder for each class labels them."),
    ],
    weights: options.Weights = None,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Each sample's class, in order: a .npy, or text with one a line."),
    ] = None,
    classes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The model's classes in order, with one name a line.")
    ] = None,
    keys: options.Keys = None,
    limit: options.Limit = None,
    mean: options.Mean = None,
    std: options.Std = None,
    white: options.White = None,
    resize: options.Resize = None,
    as_json: options.Json = False,
) -> None:
    """Compare builds with their float model on held-out data: accuracy, costs, and the answers that changed."""
    with working(as_json):
        from edgequant._api.load import load
        from edgequant._build.build import manifest_of
        from edgequant._data.files import Input

        pixel_options = options.parse_pixels(mean, std, white, resize)
        builds = {str(folder): load(folder) for folder in folders}
        given, names = (None if path is None else _entries(path) for path in (labels, classes))
        loaded = load_model(model, weights)

        from edgequant._report.evaluation import Comparison
        from edgequant._verify import evaluation

        results = []
        for name, build in builds.items():
            manifest = manifest_of(build)
            if manifest.decoder:
                if any((keys, limit, mean, std, white, resize)):
                    raise Error("A decoder reads one text file, so leave out the options on reading data.")
                results.append(evaluation.evaluate(build, loaded.model, data, name, given, names))
                continue
            inputs, usual = Input.all_of(manifest), manifest.pixels or loaded.pixels
            samples = options.open_data(data, inputs, usual, pixel_options, keys, limit, for_build=name)
            taken = None if given is None else samples.taken_from(given)
            results.append(evaluation.evaluate(build, loaded.model, samples, name, taken, names))
    if as_json:
        show_json(list(map(asdict, results)))
    else:
        show(str(Comparison(results)))


def _entries(path: Path) -> list:
    import numpy as np

    try:
        if path.suffix.lower() == ".npy":
            return list(np.load(path))
        lines = path.read_text(json.detect_encoding(path.read_bytes())).splitlines()
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise Error(f"Cannot read {path}: {error}. Give a .npy, or UTF-8 text with one entry a line.") from error
    return list(filter(None, map(str.strip, lines)))
