"""A TFLite file as C: the model's bytes, its interface, an operator resolver and a test vector."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from edgequant._backends.ethos_u.vela import arena_offsets, element_bytes
from edgequant._build.manifest import PortSpec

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
_OTHER_C_TYPES = {"bool": "uint8_t", "float16": "uint16_t", "float32": "float", "float64": "double"}
# What TFLite Micro keeps in the arena beside the tensors: in all, for each tensor or operator, and for each scale.
_INTERPRETER_BYTES, _RECORD_BYTES, _CHANNEL_BYTES = 2048, 128, 16
_BYTES_A_LINE = 28
# Each byte's four characters as one number, so that a single lookup spells a whole model.
_SPELLINGS = np.frombuffer("".join(f"{byte:3}," for byte in range(256)).encode(), np.uint32)

_BANNER = "/* Written by edgequant. Saving the build again replaces this file. */"
_HEADER = """\
{banner}
#ifndef EDGEQUANT_MODEL_H
#define EDGEQUANT_MODEL_H

#include <stdint.h>

/* Define it in your build to choose a section. TFLite Micro needs the model on a 16-byte boundary. */
#ifndef MODEL_ATTRIBUTES
#if defined(__GNUC__)
#define MODEL_ATTRIBUTES __attribute__((aligned(16)))
#elif defined(__cplusplus)
#define MODEL_ATTRIBUTES alignas(16)
#else
#define MODEL_ATTRIBUTES _Alignas(16)
#endif
#endif

#define MODEL_DATA_BYTES {size}

{arena}

/* real = (integer - ZERO_POINT) * SCALE.
   A tensor is the PyTorch model's, of MODEL_SHAPE, with its axes put in the order PERMUTATION, reshaped to SHAPE. */
{ports}

#ifdef __cplusplus
extern "C" {{
#endif

extern const uint8_t model_data[MODEL_DATA_BYTES];

/* In model_test.c: one call's tensors, as little-endian bytes. The outputs came from the runtime named here.
   Other runtimes round differently, and can differ by a few steps. */
#define MODEL_TEST_RUNTIME {runtime}
{vectors}

#ifdef __cplusplus
}}
#endif

{resolver}

#endif
"""
_NO_ARENA = "/* The arena was not measured for this target: ask your interpreter's arena_used_bytes(). */"
_RESOLVER = """\
#define MODEL_OPERATOR_COUNT {count}
{missing}
#ifdef __cplusplus
/* Takes a tflite::MicroMutableOpResolver<MODEL_OPERATOR_COUNT>, and returns whether all went well. */
template <typename Resolver>
bool model_add_operators(Resolver& resolver) {{
  (void)resolver;
  int errors = 0; /* kTfLiteOk is 0. */
{calls}  return errors == 0;
}}
#endif"""


def firmware_files(
    tflite: bytes,
    inputs: Sequence[PortSpec],
    outputs: Sequence[PortSpec],
    *,
    arena_bytes: int | None,
    test_inputs: Sequence[np.ndarray],
    test_outputs: Sequence[np.ndarray],
    test_runtime: str,
) -> dict[str, tuple[str, bytes]]:
    """Each role's file name and contents. `tflite` is the file to flash, and the test's arrays are as it holds them."""
    macros, vectors = [], {}
    for side, ports, arrays in (("input", inputs, test_inputs), ("output", outputs, test_outputs)):
        macros.append(f"#define MODEL_{side.upper()}_COUNT {len(ports)}")
        for index, (port, array) in enumerate(zip(ports, arrays, strict=True)):
            assert (array.dtype, array.size) == (port.dtype, math.prod(port.shape)), f"bad test vector for {port.name}"
            prefix = f"MODEL_{side.upper()}_{index}"
            macros.append("\n".join(f"#define {prefix}_{name} {value}" for name, value in _port_macros(port)))
            little_endian = array.astype(array.dtype.newbyteorder("<")).tobytes()
            vectors[f"model_test_{side}_{index}[{f'{prefix}_BYTES' if array.size else 1}]"] = little_endian or b"\0"
    header = _HEADER.format(
        banner=_BANNER,
        size=len(tflite),
        arena=_arena(arena_bytes, tflite),
        ports="\n\n".join(macros),
        runtime=_string(test_runtime),
        vectors="\n".join(f"extern const uint8_t {declarator};" for declarator in vectors),
        resolver=_resolver(_operators(tflite)),
    )
    return {
        "c_header": ("model.h", header.encode()),
        "c_source": ("model.c", _source({"model_data[MODEL_DATA_BYTES]": tflite})),
        "c_test": ("model_test.c", _source(vectors)),
    }


def _port_macros(port: PortSpec) -> Iterator[tuple[str, object]]:
    yield "NAME", _string(port.name)
    yield "TYPE", _OTHER_C_TYPES.get(port.dtype, f"{port.dtype}_t")
    yield "BYTES", math.prod(port.shape) * np.dtype(port.dtype).itemsize
    yield "RANK", len(port.shape)
    for name, numbers in (("SHAPE", port.shape), ("MODEL_SHAPE", port.model_shape), ("PERMUTATION", port.permutation)):
        if numbers:  # C has no empty arrays.
            yield name, f"{{{', '.join(map(str, numbers))}}}"
    if port.scale is not None:
        yield "SCALE", f"{port.scale:.8e}f"
        yield "ZERO_POINT", f"({port.zero_point})"


def _arena(arena_bytes: int | None, tflite: bytes) -> str:
    if arena_bytes is None:
        return _arena_by_vela(tflite) or _NO_ARENA
    return (
        "/* Align the arena to 16 bytes. Optimized kernels, such as CMSIS-NN's, can need more than this. */\n"
        f"#define MODEL_ARENA_BYTES {arena_bytes}"
    )


def _arena_by_vela(tflite: bytes) -> str | None:
    from ai_edge_litert import schema_py_generated as schema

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
    return (
        f"/* Derived, not measured: Vela planned {planned} bytes of tensors, and the rest is an allowance for TFLite\n"
        "   Micro's own records. Align the arena to 16 bytes, and confirm it with arena_used_bytes(). */\n"
        f"#define MODEL_ARENA_BYTES {-(-(planned + records) // 16) * 16}"
    )


def _operators(tflite: bytes) -> list[str]:
    """The names of the operators that the file's nodes use."""
    from ai_edge_litert import schema_py_generated as schema

    builtins = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    model = schema.Model.GetRootAs(tflite)
    graphs = [model.Subgraphs(index) for index in range(model.SubgraphsLength())]
    used = {graph.Operators(index).OpcodeIndex() for graph in graphs for index in range(graph.OperatorsLength())}
    names = set()
    for code in map(model.OperatorCodes, used):
        name = builtins[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
        names.add(code.CustomCode().decode(errors="replace") if name == "CUSTOM" else name)
    return sorted(names)


def _resolver(operators: list[str]) -> str:
    methods = {name: _ADD_METHODS.get(re.sub("[_-]", "", name).lower()) for name in operators}
    missing = ""
    if lacking := [name for name, method in methods.items() if method is None]:
        missing = (
            "/* TFLite Micro has no kernel for these. Register your own, or compile for a target that avoids them. */\n"
            f"#define MODEL_MISSING_OPERATORS {_string(', '.join(lacking))}\n"
        )
    calls = "".join(f"  errors += resolver.{method}() != 0;\n" for method in methods.values() if method)
    # A resolver of no operators would hold an array of none, which C++ forbids.
    return _RESOLVER.format(count=max(len(operators), 1), missing=missing, calls=calls)


def _string(text: str) -> str:
    """A C string literal. All but the plainest characters are escaped, so that no name can become code."""
    escaped = re.sub(rb"[^\w .,+-]", lambda found: b"\\%03o" % found[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _source(arrays: dict[str, bytes]) -> bytes:
    parts: list[bytes | memoryview] = [f'{_BANNER}\n#include "model.h"\n'.encode()]
    for declarator, content in arrays.items():
        parts += [f"\nMODEL_ATTRIBUTES const uint8_t {declarator} = {{\n".encode(), *_lines(content), b"};\n"]
    return b"".join(parts)


def _lines(content: bytes) -> tuple[memoryview, bytes]:
    """The bytes as decimal numbers: the full lines, and the last."""
    characters = _SPELLINGS[np.frombuffer(content, np.uint8)].view(np.uint8)
    count, width = (len(content) - 1) // _BYTES_A_LINE, 4 * _BYTES_A_LINE
    lines = np.empty((count, width + 1), np.uint8)
    lines[:, :-1], lines[:, -1] = characters[: count * width].reshape(count, width), ord("\n")
    return lines.ravel().data, characters[count * width :].tobytes() + b"\n"
