"""Reads a build's manifest, and writes one in the same form for a peer's file."""

import json
from collections.abc import Sequence
from pathlib import Path


def read(folder: Path) -> dict:
    return json.loads((folder / "manifest.json").read_text())


def file(folder: Path, kind: str) -> Path:
    return folder / read(folder)["files"][kind]


def write(folder: Path, files: dict[str, str], inputs: list[dict], outputs: list[dict]) -> None:
    (folder / "manifest.json").write_text(json.dumps({"files": files, "inputs": inputs, "outputs": outputs}, indent=1))


def port(
    model_shape: Sequence[int],
    permutation: Sequence[int] | None = None,
    dtype: str = "float32",
    scale: float | None = None,
    zero_point: int | None = None,
) -> dict:
    permutation = permutation or range(len(model_shape))
    return {
        "model_shape": [int(size) for size in model_shape],
        "permutation": list(permutation),
        "shape": [int(model_shape[axis]) for axis in permutation],
        "dtype": dtype,
        "scale": scale,
        "zero_point": zero_point,
    }
