"""A TFLite file as C: the model's bytes, its interface, an operator resolver and a test vector."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgequant._backends.firmware import array_source, render, test_arrays
from edgequant._build.manifest import PortSpec, StatePair

from .writer import results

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
_BOTH = "INT8", "INT16"
# Operator -> its header under kernels/, and the types for which that declares a Register_<OPERATOR>_<TYPE>.
_TYPED_KERNELS = {
    "ADD": ("add.h", _BOTH),
    "AVERAGE_POOL_2D": ("pooling.h", _BOTH),
    "BATCH_MATMUL": ("batch_matmul.h", _BOTH),
    "CONV_2D": ("conv.h", _BOTH),
    "DEPTHWISE_CONV_2D": ("depthwise_conv.h", _BOTH),
    "FULLY_CONNECTED": ("fully_connected.h", _BOTH),
    "MAXIMUM": ("maximum_minimum.h", ("INT8",)),
    "MAX_POOL_2D": ("pooling.h", _BOTH),
    "MINIMUM": ("maximum_minimum.h", ("INT8",)),
    "MUL": ("mul.h", ("INT8",)),
    "PAD": ("pad.h", ("INT8",)),
    "SOFTMAX": ("softmax.h", _BOTH),
    "TRANSPOSE": ("transpose.h", ("INT8",)),
    "TRANSPOSE_CONV": ("transpose_conv.h", ("INT8",)),
}
_TYPE_NAMES = {code: name for name, code in vars(schema.TensorType).items() if name.isupper()}


class _Registration(NamedTuple):
    operator: str
    method: str | None  # Of the resolver.
    typed: str | None  # The function that gives the kernel for one type.
    header: str


def firmware_files(
    tflite: bytes,
    inputs: Sequence[PortSpec],
    outputs: Sequence[PortSpec],
    *,
    arena_bytes: int | None,
    test_inputs: Sequence[np.ndarray],
    test_outputs: Sequence[np.ndarray],
    test_runtime: str,
    state: Mapping[StatePair, bytes] | None = None,
    name: str = "model",
) -> dict[str, tuple[str, bytes]]:
    """Each role's file name and contents. `tflite` is the file to flash, and the test's arrays are as it holds them."""
    vectors = test_arrays(name, "input", inputs, test_inputs) | test_arrays(name, "output", outputs, test_outputs)
    kernels = _registrations(tflite)
    header = render(
        "tflite/model.h.j2",
        name,
        size=len(tflite),
        arena_bytes=arena_bytes,
        inputs=inputs,
        outputs=outputs,
        test_runtime=test_runtime,
        state=state or {},
        vectors=vectors,
        kernels=kernels,
        lacking=[kernel.operator for kernel in kernels if kernel.method is None],
        headers=sorted({kernel.header for kernel in kernels if kernel.typed}),
    )
    return {
        "c_header": (f"{name}.h", header),
        "c_source": (f"{name}.c", array_source(name, {f"{name}_data[{name.upper()}_DATA_BYTES]": tflite})),
        "c_test": (f"{name}_test.c", array_source(name, vectors)),
    }


def _registrations(tflite: bytes) -> list[_Registration]:
    """CMSIS-NN's kernel for one type leaves the code for the others out of the firmware."""
    types = defaultdict(set)
    for operator, result in results(tflite):
        types[operator].add(_TYPE_NAMES[result.Type()] if result else "")
    found = []
    for operator, used in sorted(types.items()):
        method = _ADD_METHODS.get(re.sub("[_-]", "", operator).lower())
        header, own = _TYPED_KERNELS.get(operator, ("", ()))
        typed = f"Register_{operator}_{min(used)}" if len(used) == 1 and min(used) in own else None
        found.append(_Registration(operator, method, typed, header))
    return found
