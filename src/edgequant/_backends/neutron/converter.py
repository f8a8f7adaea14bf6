"""NXP's compiler, and what ExecuTorch's NeutronBackend is given from its output."""

import shutil
import struct
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from edgequant._backends.vendor import failure, run_vendor
from edgequant._errors import Error
from edgequant._progress import step

BACKEND_ID = "NeutronBackend"
TIMEOUT_SECONDS = 1200

_PACKAGE = "eiq_neutron_sdk"
# Each module, with its function. SDKs after 3.2.2 have the first. A program has the same name, with a hyphen.
_MODULES = {"neutron_compiler": "compileModel", "neutron_converter": "convertModel"}
_ADVICE = "Check the eIQ Neutron SDK, or build in an environment without it, and so without its files."
_ALIGNMENT = 16
# The payload's version, by how many outputs follow the model's own: scratch, or that with a profile and a debug log.
_VERSIONS = {1: 0, 3: 1}


class NotOneGraph(Error):
    """The converter's file is sound, but is not what a delegate can hold."""


@dataclass(frozen=True)
class Converter:
    """The SDK's Python module of this name, or else its `program`."""

    name: str
    program: str | None = None

    @classmethod
    def find(cls) -> "Converter | None":
        """A module comes first, as only that is known to take all of ExecuTorch's settings. None is imported."""
        package = find_spec(_PACKAGE)
        folders = package and package.submodule_search_locations
        modules = [cls(name) for name in _MODULES if folders and PathFinder.find_spec(name, folders)]
        names = (name.replace("_", "-") for name in _MODULES)
        return next(iter(modules + [cls(name, program) for name in names if (program := shutil.which(name))]), None)

    def __call__(self, model: bytes, chip: str) -> bytes:
        with TemporaryDirectory(prefix="edgequant-neutron-") as folder, step("Converting for Neutron"):
            source, result = Path(folder, "model.tflite"), Path(folder, "converted.tflite")
            source.write_bytes(model)
            log = run_vendor(self.name, self._command(chip, source, result), timeout=TIMEOUT_SECONDS, advice=_ADVICE)
            converted = result.read_bytes() if result.is_file() else b""
        if not _is_tflite(converted):
            raise failure(self.name, "did not write a TFLite file", log, _ADVICE)
        return converted

    def _command(self, chip: str, source: Path, result: Path) -> list[str | Path]:
        if self.program:
            files: list[str | Path] = ["--input", source, "--output", result]
            return [self.program, *files, "--target", chip, "--min-num-ops-per-graph", "1"]
        script, module = Path(__file__).with_name("sdk.py"), f"{_PACKAGE}.{self.name}"
        return [sys.executable, "-P", "-u", script, module, _MODULES[self.name], chip, source, result]


def payload(converted: bytes) -> bytes:
    """A header, then the microcode, the weights and the kernels, each padded to 16 bytes."""
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(converted, 0)
    operators = [operator for graph in model.subgraphs for operator in graph.operators or ()]
    if [model.operatorCodes[operator.opcodeIndex].customCode for operator in operators] != [b"NeutronGraph"]:
        raise NotOneGraph(f"it gave {len(operators)} operators, and not one NeutronGraph alone")
    graph, (operator,) = model.subgraphs[0], operators
    inputs, outputs, reads, writes = (
        [] if side is None else list(map(int, side))
        for side in (graph.inputs, graph.outputs, operator.inputs, operator.outputs)
    )
    taken, given, version = reads[:-3], writes[: len(outputs)], _VERSIONS.get(len(writes) - len(outputs))
    blocks = [model.buffers[graph.tensors[index].buffer].data for index in reads[-3:]]
    if (
        len(blocks) < 3
        or blocks[0] is None
        or version is None
        or set(taken) - set(inputs)
        or set(given) != set(outputs)
    ):
        raise NotOneGraph("its NeutronGraph has other inputs or outputs than those of SDK 3.2")
    if max(len(inputs), len(taken), len(outputs)) > 255:
        raise NotOneGraph("the backend takes at most 255 inputs and 255 outputs")
    # No layout flag is set: the program's tensors are in the file's order already, so the backend is to move nothing.
    header = [len(taken), len(given), len(inputs), *[0] * (len(taken) + len(given))]
    header += [*map(inputs.index, taken), *map(outputs.index, given), version]
    parts = (b"" if part is None else bytes(part) for part in (header, *blocks))
    return b"".join(part + bytes(-len(part) % _ALIGNMENT) for part in parts)


def _is_tflite(data: bytes) -> bool:
    from ai_edge_litert import schema_py_generated as schema

    try:
        return data[4:8] == b"TFL3" and bool(schema.ModelT.InitFromPackedBuf(data, 0).subgraphs)
    except (struct.error, IndexError, TypeError, ValueError):
        return False
