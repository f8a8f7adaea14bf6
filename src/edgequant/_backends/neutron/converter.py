"""NXP's neutron-converter, and what ExecuTorch's NeutronBackend is given from its output."""

import shutil
import struct
from pathlib import Path
from tempfile import TemporaryDirectory

from edgequant._backends.vendor import failure, run_vendor
from edgequant._errors import Error
from edgequant._progress import step

BACKEND_ID = "NeutronBackend"
CONVERTER = "neutron-converter"
TIMEOUT_SECONDS = 1200

_ADVICE = "Check the eIQ Neutron SDK, or take it off the PATH to build without its files."
_ALIGNMENT = 16
# The payload's version, by how many outputs follow the model's own: scratch, or that with a profile and a debug log.
_VERSIONS = {1: 0, 3: 1}


class NotOneGraph(Error):
    """The converter's file is sound, but is not what a delegate can hold."""


def find_converter() -> str | None:
    return shutil.which(CONVERTER)


def convert(converter: str, model: bytes, chip: str) -> bytes:
    with TemporaryDirectory(prefix="edgequant-neutron-") as folder, step("Converting for Neutron"):
        source, result = Path(folder, "model.tflite"), Path(folder, "converted.tflite")
        source.write_bytes(model)
        command = [converter, "--input", str(source), "--output", str(result), "--target", chip]
        log = run_vendor(CONVERTER, command, timeout=TIMEOUT_SECONDS, advice=_ADVICE)
        converted = result.read_bytes() if result.is_file() else b""
    if not _is_tflite(converted):
        raise failure(CONVERTER, "did not write a TFLite file", log, _ADVICE)
    return converted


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
