"""A model's C, compiled for this machine and run as a process of its own."""

import os
import shlex
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from edgequant._build.calls import Runner
from edgequant._build.manifest import Manifest
from edgequant._errors import Error

from .arena_image import CModel
from .tools import HARNESS, Workshop

NO_COMPILER = "no C compiler was found. Install gcc or clang, or name one in the environment variable CC"


def host_compiler() -> list[str] | None:
    """The command in CC, or else the system's compiler."""
    commands = [named] if (named := shlex.split(os.environ.get("CC", ""))) else [["cc"], ["gcc"], ["clang"]]
    return next(([str(Path(path).absolute()), *rest] for name, *rest in commands if (path := shutil.which(name))), None)


class HostProgram:
    """A Runner. If `traced`, it keeps each layer's result of the last call, by the layer's number.

    For `little_work`, it compiles several times as quickly, and runs as many times more slowly.
    """

    def __init__(self, model: CModel, *, traced: bool = False, little_work: bool = False) -> None:
        if not (compiler := host_compiler()):
            raise Error(f"This build is C, and cannot run here: {NO_COMPILER}.")
        self._model, self._workshop = model, Workshop(model.source)
        flags = ["-O1", "-fno-inline"] if little_work else ["-O2"]
        flags += ["-DTRACED", f"-D{model.name.upper()}_TRACE=harness_trace"] if traced else []
        flags += [*shlex.split(os.environ.get("CFLAGS", "")), *model.definitions, "-I."]
        self._workshop.run("compile the model", *compiler, *flags, HARNESS / "host.c", "-o", "model.exe")
        self._run_once = self._workshop.start("model.exe")

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        arena = self._workshop.folder / "arena.bin"
        arena.write_bytes(self._model.arena_with(inputs))
        self._run_once()
        return self._model.outputs_in(arena.read_bytes())

    def trace(self) -> Mapping[int, bytearray]:
        records, at = (self._workshop.folder / "trace.bin").read_bytes(), 0
        results: dict[int, bytearray] = defaultdict(bytearray)
        while at < len(records):
            layer, size = np.frombuffer(records, np.int32, 2, at).tolist()
            results[layer] += records[at + 8 : (at := at + 8 + size)]
        return results


def host(manifest: Manifest, files: Mapping[str, bytes]) -> Runner:
    return HostProgram(CModel(files["c_source"], files["c_header"], manifest.outputs))
