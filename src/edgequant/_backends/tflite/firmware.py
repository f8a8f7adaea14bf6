"""A TFLite file as C: the model's bytes, its interface, an operator resolver and a test vector."""

import re
from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgequant._backends.ethos_u.vela import arena_offsets, element_bytes
from edgequant._backends.firmware import array_source, render, test_arrays
from edgequant._build.manifest import PortSpec

from .writer import operator_counts

# MicroMutableOpResolver has a method Add<Name> for each of these. Their capitals follow no rule.
_MICRO_KERNELS = """
    Abs Add AddN ArgMax ArgMin AssignVariable AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs BroadcastTo
    CallOnce Cast Ceil Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D Dequantize Div DynamicUpdateSlice
    Elu EmbeddingLookup Equal EthosU Exp ExpandDims Fill Floor FloorDiv FloorMod FullyConnected Gather GatherNd Greater
    GreaterEqual HardSwish If L2Normalization L2Pool2D LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot
    LogicalOr Logistic MaxPool2D Maximum Mean Minimum MirrorPad Mul Neg NotEqual Pack Pad PadV2 Prelu Quantize
    ReadVariable ReduceAll ReduceMax ReduceMin Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor ReverseV2 Round
    Rsqrt SelectV2 Shape Sin Slice Softmax SpaceToBatchNd SpaceToDepth Split SplitV Sqrt Square SquaredDifference
    Squeeze StridedSlice Sub Sum Svdf Tanh Transpose TransposeConv UnidirectionalSequenceLSTM Unpack VarHandle While
    ZerosLike
"""
_ADD_METHODS = {name.lower(): f"Add{name}" for name in _MICRO_KERNELS.split()}
# What TFLite Micro keeps in the arena beside the tensors: in all, for each tensor or operator, and for each scale.
_INTERPRETER_BYTES, _RECORD_BYTES, _CHANNEL_BYTES = 2048, 128, 16


def firmware_files(
    tflite: bytes,
    inputs: Sequence[PortSpec],
    outputs: Sequence[PortSpec],
    *,
    arena_bytes: int | None,
    test_inputs: Sequence[np.ndarray],
    test_outputs: Sequence[np.ndarray],
    test_runtime: str,
    name: str = "model",
) -> dict[str, tuple[str, bytes]]:
    """Each role's file name and contents. `tflite` is the file to flash, and the test's arrays are as it holds them."""
    vectors = test_arrays(name, "input", inputs, test_inputs) | test_arrays(name, "output", outputs, test_outputs)
    methods = {each: _ADD_METHODS.get(re.sub("[_-]", "", each).lower()) for each in sorted(operator_counts(tflite))}
    header = render(
        "tflite/model.h.j2",
        name,
        size=len(tflite),
        arena_bytes=arena_bytes,
        planned=_arena_by_vela(tflite),
        inputs=inputs,
        outputs=outputs,
        test_runtime=test_runtime,
        vectors=vectors,
        methods=methods,
        lacking=[operator for operator, method in methods.items() if method is None],
    )
    return {
        "c_header": (f"{name}.h", header),
        "c_source": (f"{name}.c", array_source(name, {f"{name}_data[{name.upper()}_DATA_BYTES]": tflite})),
        "c_test": (f"{name}_test.c", array_source(name, vectors)),
    }


def _arena_by_vela(tflite: bytes) -> tuple[int, int] | None:
    """The bytes of the tensors that Vela planned, and of the whole arena."""
    if schema.Model.GetRootAs(tflite).MetadataIsNone():  # Vela's plan is metadata, and unpacking a file is slow.
        return None
    model = schema.ModelT.InitFromPackedBuf(tflite, 0)
    if not (offsets := arena_offsets(model)):
        return None
    tensors, operators = model.subgraphs[0].tensors, model.subgraphs[0].operators or ()
    sizes = {index: int(np.prod(tensors[index].shape)) * element_bytes(tensors[index]) for index in offsets}
    planned = max(offset + sizes[index] for index, offset in offsets.items())
    scales = sum(len(t.quantization.scale) for t in tensors if t.quantization and t.quantization.scale is not None)
    records = _INTERPRETER_BYTES + _RECORD_BYTES * (len(tensors) + len(operators)) + _CHANNEL_BYTES * scales
    return planned, -(-(planned + records) // 16) * 16
