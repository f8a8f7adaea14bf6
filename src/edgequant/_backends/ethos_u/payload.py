"""What ExecuTorch's EthosUBackend is given to run: Vela's raw output, as a stream of named blocks."""

import io
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from edgequant._backends.tflite.micro.arena import arena_offsets, element_bytes
from edgequant._errors import Error

BACKEND_ID = "EthosUBackend"

_BLOCKS = ("vela_bin_stream", "cmd_data", "weight_data", "scratch_size", "inputs", "outputs", "vela_end_stream")
_ALIGNMENT, _AXES, _SCRATCH_REGION = 16, 6, 1
# A block's name, its length without padding, and whether it only refers to data that is kept elsewhere.
_HEADER = struct.Struct("<16sI?11x")
_COUNT = struct.Struct("<I")
_RECORD = struct.Struct(f"<{_AXES + 3}i")


class IoRecord(NamedTuple):
    """Where the runtime copies one input to, or one output from. `shape` has six axes, and may be a reshape."""

    shape: tuple[int, ...]
    element_size: int
    offset: int
    region: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element_size


@dataclass(frozen=True)
class EthosUPayload:
    """Inputs and outputs are in the order of the model that Vela compiled, and are copied byte for byte."""

    commands: bytes = field(repr=False)
    weights: bytes = field(repr=False)
    scratch_bytes: int
    inputs: tuple[IoRecord, ...]
    outputs: tuple[IoRecord, ...]

    @classmethod
    def from_vela(cls, npz: bytes) -> "EthosUPayload":
        """`npz` is the `data` of `compile_with_vela(..., raw=True)`, from TOSA or from TFLite."""
        with np.load(io.BytesIO(npz), allow_pickle=False) as arrays:
            if len(arrays["variable_shape"]):
                raise Error("The model has variables, which the EthosUBackend cannot keep. Pass state in and out.")
            commands, weights = arrays["cmd_data"].tobytes(), arrays["weight_data"].tobytes()
            scratch_bytes = int(arrays["scratch_shape"][0])
            return cls(commands, weights, scratch_bytes, _records(arrays, "input"), _records(arrays, "output"))

    @classmethod
    def from_tflite(cls, compiled: bytes, inputs: Sequence[str], outputs: Sequence[str]) -> "EthosUPayload | None":
        """The same from Vela's .tflite file, if that is one NPU operator on exactly the named tensors."""
        from ai_edge_litert import schema_py_generated as schema

        model = schema.ModelT.InitFromPackedBuf(compiled, 0)
        graph, offsets = model.subgraphs[0], arena_offsets(model)
        if [model.operatorCodes[each.opcodeIndex].customCode for each in graph.operators or ()] != [b"ethos-u"]:
            return None
        commands, weights, scratch, _, *taken = graph.operators[0].inputs
        sides = []
        for names, indices in ((inputs, taken), (outputs, graph.operators[0].outputs)):
            by_name = {graph.tensors[index].name.decode(): index for index in indices}
            if sorted(by_name) != sorted(names):
                return None
            sides.append(tuple(_record(graph.tensors[by_name[name]], offsets[by_name[name]]) for name in names))
        buffers = (model.buffers[graph.tensors[index].buffer].data for index in (commands, weights))
        stream, constants = (b"" if data is None else bytes(data) for data in buffers)
        return cls(stream, constants, int(graph.tensors[scratch].shape[0]), *sides)

    def check_sizes(self, input_bytes: Sequence[int], output_bytes: Sequence[int]) -> None:
        """The runtime pairs its arguments with the records by position, and Vela leaves out an input that is unused."""
        for side, records, sizes in (("inputs", self.inputs, input_bytes), ("outputs", self.outputs, output_bytes)):
            if (found := [record.nbytes for record in records]) != list(sizes):
                raise Error(
                    f"Vela's command stream has {side} of {found} bytes, but the model's are {list(sizes)}. "
                    "Remove any input that the model does not use, and any output that it does not compute."
                )

    def pack(self) -> bytes:
        sizes = _COUNT.pack(self.scratch_bytes), _pack_records(self.inputs), _pack_records(self.outputs)
        return b"".join(
            _HEADER.pack(name.encode(), len(data), False) + data + bytes(-len(data) % _ALIGNMENT)
            for name, data in zip(_BLOCKS, (b"", self.commands, self.weights, *sizes, b""), strict=True)
        )


def _records(arrays: Any, side: str) -> tuple[IoRecord, ...]:
    columns = (
        arrays[f"{side}_{name}"].astype(np.int64).tolist() for name in ("shape", "elem_size", "offset", "region")
    )
    return tuple(IoRecord(tuple(shape), *rest) for shape, *rest in zip(*columns, strict=True))


def _record(tensor: Any, offset: int) -> IoRecord:
    shape = (1,) * _AXES + tuple(map(int, () if tensor.shape is None else tensor.shape))
    merged = (math.prod(shape[: 1 - _AXES]), *shape[1 - _AXES :])
    return IoRecord(merged, element_bytes(tensor), offset, _SCRATCH_REGION)


def _pack_records(records: tuple[IoRecord, ...]) -> bytes:
    return _COUNT.pack(len(records)) + b"".join(_RECORD.pack(*shape, *rest) for shape, *rest in records)
