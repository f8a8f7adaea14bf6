"""A legalized graph as a flatbuffer, through LiteRT's generated schema."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgequant._errors import Error
from edgequant._ir import Graph, Node, Port, Tensor
from edgequant._numerics import ChannelQParams, QParams

from .operators import operator_for

LARGEST_FILE = 2**31 - 1
_ALIGNMENT = 16
_CODE_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


class _AlignedBuffer(schema.BufferT):
    """The generated code aligns nothing, and microcontroller kernels and NPUs read constants in place."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def write(graph: Graph, taps: Sequence[Tensor] = ()) -> bytes:
    """`taps` become further outputs, after the graph's own."""
    tables, main = _Tables(graph), schema.SubGraphT()
    main.name, main.tensors, main.operators = "main", tables.tensors, []
    for node in graph.nodes:
        operator, entry = operator_for(node), schema.OperatorT()
        entry.opcodeIndex = tables.code(operator.code, operator.version)
        entry.inputs, entry.outputs = [tables.index(x) for x in operator.inputs], [tables.index(node.output)]
        if operator.options:
            entry.builtinOptionsType = getattr(schema.BuiltinOptions, type(operator.options).__name__.removesuffix("T"))
            entry.builtinOptions = operator.options
        main.operators.append(entry)
    main.inputs = [tables.index(port.tensor) for port in graph.inputs]
    main.outputs = [tables.index(tensor) for tensor in (*(port.tensor for port in graph.outputs), *taps)]

    signature, model = schema.SignatureDefT(), schema.ModelT()
    signature.signatureKey = "serving_default"
    signature.inputs, signature.outputs = (
        [tables.entry(port) for port in ports] for ports in (graph.inputs, graph.outputs)
    )
    model.version, model.description, model.subgraphs, model.signatureDefs = 3, "edgequant", [main], [signature]
    model.operatorCodes, model.buffers = list(tables.codes.values()), tables.buffers

    size = sum(len(buffer.data) for buffer in tables.buffers[1:]) + 1024 * len(tables.tensors)
    if size > LARGEST_FILE:
        raise Error(f"The file would take {size / 2**30:.1f} GiB, and a flatbuffer holds 2. Split the model.")
    builder = flatbuffers.Builder(size)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def operator_counts(data: bytes) -> dict[str, int]:
    """How often each operator stands in a file, the commonest first."""
    return dict(Counter(name for name, _ in results(data)).most_common())


def nodes_by_name(graph: Graph, data: bytes) -> dict[str, Node]:
    """By the name that each node's result has in the graph's file, which a vendor's compiler keeps."""
    return dict(zip((tensor.Name().decode(errors="replace") for _, tensor in results(data)), graph.nodes, strict=True))


def results(data: bytes) -> Iterator[tuple[str, Any]]:
    """The name of each operator in a file, and its first result. An NPU's may have none."""
    model = schema.Model.GetRootAs(data, 0)
    codes = [model.OperatorCodes(index) for index in range(model.OperatorCodesLength())]
    names = [
        (code.CustomCode() or b"").decode() or _CODE_NAMES[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
        for code in codes
    ]
    main = model.Subgraphs(0)
    for operator in map(main.Operators, range(main.OperatorsLength())):
        yield names[operator.OpcodeIndex()], main.Tensors(operator.Outputs(0)) if operator.OutputsLength() else None


class _Tables:
    """The file's lists of tensors, buffers and operator codes. Equal constants are stored once."""

    def __init__(self, graph: Graph) -> None:
        self.tensors: list[Any] = []
        self.buffers: list[Any] = [schema.BufferT()]
        self.codes: dict[str, Any] = {}
        self._indices: dict[Any, int] = {}
        self._buffer_of: dict[bytes, int] = {}
        port_names = {port.tensor: port.name for port in (*graph.inputs, *graph.outputs)}
        self._names = Counter(port_names.values())
        for tensor in (*(port.tensor for port in graph.inputs), *(node.output for node in graph.nodes)):
            self._add(tensor, tensor, port_names.get(tensor) or self._unique(tensor.name), 0)

    def code(self, name: str, version: int) -> int:
        code = self.codes.setdefault(name, schema.OperatorCodeT())
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.deprecatedBuiltinCode = min(code.builtinCode, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        code.version = max(code.version, version)
        return list(self.codes).index(name)

    def entry(self, port: Port) -> Any:
        entry = schema.TensorMapT()
        entry.name, entry.tensorIndex = port.name, self.index(port.tensor)
        return entry

    def index(self, tensor: Tensor) -> int:
        if tensor.data is None:
            return self._indices[tensor]
        content = np.ascontiguousarray(tensor.data, tensor.dtype).tobytes()
        if content not in self._buffer_of:
            self._buffer_of[content] = len(self.buffers)
            self.buffers.append(_AlignedBuffer())
            self.buffers[-1].data = np.frombuffer(content, "uint8")
        q = tensor.qparams
        scales = (q.scales.tobytes(), q.axis) if isinstance(q, ChannelQParams) else q
        key = self._buffer_of[content], tensor.shape, tensor.dtype, scales
        return self._indices[key] if key in self._indices else self._add(key, tensor, self._unique(tensor.name), key[0])

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else self._unique(f"{name}:{self._names[name] - 1}")

    def _add(self, key: Any, tensor: Tensor, name: str, buffer: int) -> int:
        if tensor.dtype == "uint8" and not tensor.qparams:  # So that QUANTIZE can read it where CAST cannot.
            tensor = tensor.like(qparams=QParams.of(1.0, 0, "uint8"))
        entry, q = schema.TensorT(), tensor.qparams
        entry.name, entry.buffer, entry.hasRank = name, buffer, True
        entry.shape, entry.type = np.array(tensor.shape, "int32"), getattr(schema.TensorType, tensor.dtype.upper())
        if q:
            entry.quantization = stored = schema.QuantizationParametersT()
            stored.scale = np.asarray(tensor.scales, "float32")
            stored.zeroPoint = np.full(len(stored.scale), 0 if isinstance(q, ChannelQParams) else q.zero_point, "int64")
            stored.quantizedDimension = q.axis if isinstance(q, ChannelQParams) else 0
        self._indices[key] = len(self.tensors)
        self.tensors.append(entry)
        return self._indices[key]
