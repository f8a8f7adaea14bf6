from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgequant._errors import Error, needs_extra
from edgequant._progress import step

from . import options
from .console import note, show, show_json, working

if TYPE_CHECKING:
    import numpy as np

    from edgequant._build.build import Build
    from edgequant._data.files import Samples

_MOST_VALUES_SHOWN = 6
_NEW_TOKENS = 32


def run(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A saved build.")],
    data: Annotated[Path, typer.Argument(metavar="INPUT", help="A data file, or a folder of them.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE.npz", help="Save the outputs in this new file instead.")
    ] = None,
    new_tokens: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help=f"The most that a decoder writes: {_NEW_TOKENS} unless given."),
    ] = None,
    keys: options.Keys = None,
    limit: options.Limit = None,
    mean: options.Mean = None,
    std: options.Std = None,
    white: options.White = None,
    resize: options.Resize = None,
    as_json: options.Json = False,
) -> None:
    """Run a saved build's file in the real runtime. Images are prepared as they were for calibration.

    For a build with state, each file is a stream. A decoder continues the text in a file.
    """
    with working(as_json):
        from edgequant._api.load import load
        from edgequant._build.build import manifest_of
        from edgequant._data.files import Input

        pixel_options = options.parse_pixels(mean, std, white, resize)
        if out and (out.exists() or out.suffix != ".npz" or not out.parent.is_dir()):
            raise Error(f"--out {out} must name a new .npz file in a folder that exists.")
        build = load(folder)
        manifest = manifest_of(build)
        if manifest.decoder:
            if any((out, keys, limit, mean, std, white, resize)):
                raise Error("A decoder continues one text file, so leave out --out and the options on reading data.")
            text = _continued(build, data, new_tokens or _NEW_TOKENS)
        elif new_tokens:
            raise Error(f"--new-tokens is for a decoder, and {folder} holds none.")
        else:
            inputs = Input.all_of(manifest)
            samples = options.open_data(data, inputs, manifest.pixels, pixel_options, keys, limit, for_build=folder)
            for line in samples.notes:
                note(line)
            names, found = [port.name for port in manifest.stream_outputs], _steps if manifest.state else _results
            results = [(source, dict(zip(names, outputs, strict=True))) for source, outputs in found(build, samples)]
            if out:
                _save(out, [outputs for _, outputs in results])
    if manifest.decoder and as_json:
        show_json({"text": text})
    elif manifest.decoder:
        show(text)
    elif out and as_json:
        show_json({"file": str(out), "inputs": [source for source, _ in results]})
    elif out:
        show(f"Saved {', '.join(names)} for {len(results)} sample(s) in {out}")
    elif as_json:
        show_json(
            [{"input": s, "outputs": {name: a.tolist() for name, a in outputs.items()}} for s, outputs in results]
        )
    else:
        for source, outputs in results:
            show("  ".join([source, *(f"{name}: {_summary(array)}" for name, array in outputs.items())]))


def _continued(build: "Build", prompt: Path, most: int) -> str:
    from edgequant._data.files.text import read_text

    if "tokenizer" not in build.files:
        raise Error("This decoder was compiled from token ids, so it has no tokenizer. Use build.generate in Python.")
    with needs_extra("transformers", "Writing text"):
        from tokenizers import Tokenizer
    tokenizer = Tokenizer.from_str(build.files["tokenizer"].decode())
    ids = tokenizer.encode(read_text(prompt).removesuffix("\n")).ids
    return tokenizer.decode(build.generate(ids, max_new_tokens=most)[0].tolist())


def _results(build: "Build", samples: "Samples") -> Iterator[tuple[str, list["np.ndarray"]]]:
    """Each sample's source and outputs; or each call's, where the outputs have no batch axis."""
    from edgequant._build.build import manifest_of, run_arrays

    manifest, sources = manifest_of(build), samples.names()
    batch = manifest.inputs[0].model_shape[0] if samples.batch_size > 1 else 1
    batched = all(port.model_shape[:1] == (batch,) for port in manifest.stream_outputs)
    with step(f"Running in {manifest.runtime}", len(sources)) as advance:
        for index, arrays in enumerate(replace(samples, batch_size=batch)):
            outputs, these = run_arrays(build, arrays, {}), sources[index * batch : (index + 1) * batch]
            if batched:
                yield from ((source, [output[row] for output in outputs]) for row, source in enumerate(these))
            else:
                yield these[0], outputs
            advance(len(these))


def _steps(build: "Build", samples: "Samples") -> Iterator[tuple[str, list["np.ndarray"]]]:
    """Each step's source and outputs. Every file starts from the initial state."""
    from edgequant._build.build import manifest_of
    from edgequant._build.stream import step_arrays

    manifest, sources = manifest_of(build), iter(samples.names())
    shapes = [port.model_shape for port in manifest.stream_inputs]
    if any(shape[:1] != (1,) for shape in shapes):
        raise Error(f"A file is one stream, and this build takes {shapes} a step. Use build.stream() in Python.")
    with step(f"Running in {manifest.runtime}", samples.count) as advance:
        for arrays in samples.streams():
            stream = build.stream()
            for frames in zip(*arrays, strict=True):
                outputs = step_arrays(stream, [frame[None] for frame in frames], {}).values()
                yield next(sources), [output[0] if output.shape[:1] == (1,) else output for output in outputs]
                advance(1)


def _summary(array: "np.ndarray") -> str:
    values = array.ravel().astype(float)
    if values.size <= _MOST_VALUES_SHOWN:
        return ", ".join(f"{value:.4g}" for value in values) if array.dtype.kind == "f" else str(array.tolist())
    if array.squeeze().ndim == 1 and array.dtype.kind == "f":
        largest = (-values).argsort(kind="stable")[:3]
        return "largest " + ", ".join(f"[{index}] {values[index]:.4g}" for index in largest)
    return f"shape {list(array.shape)}, from {values.min():.4g} to {values.max():.4g}"


def _save(path: Path, results: list[dict[str, "np.ndarray"]]) -> None:
    import zipfile

    import numpy as np

    try:
        # numpy.savez would mistake an output named "file" for its own argument.
        with zipfile.ZipFile(path, "x") as archive:
            for name in results[0]:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, np.stack([outputs[name] for outputs in results]))
    except OSError as error:
        if not isinstance(error, FileExistsError):
            with suppress(OSError):
                path.unlink()
        raise Error(f"Could not write {path}: {error}. Free some space or choose another path.") from error
