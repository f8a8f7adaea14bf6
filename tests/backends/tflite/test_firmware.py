import json
import re
import shutil
import subprocess

import flatbuffers
import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema

import edgequant as eq
from edgequant._backends.tflite import firmware
from edgequant._backends.tflite.runtimes import MicroRuntime
from edgequant._build.manifest import PortSpec

needs_gcc = pytest.mark.skipif(not (shutil.which("gcc") and shutil.which("g++")), reason="needs gcc and g++")
AWKWARD_NAME = 'a*/"\n#error ??/ \\ é{size}%s1'
INPUTS = [
    PortSpec(AWKWARD_NAME, (1, 2, 3, 4), (0, 2, 3, 1), (1, 12, 2), "int8", float(np.float32(1 / 3)), -128),
    PortSpec("count", (), (), (), "int32", None, None),
]
OUTPUTS = [PortSpec("y", (1, 28), (0, 1), (1, 28), "int16", 1.0, 0)]
TEST_INPUTS = [np.arange(-12, 12, dtype=np.int8).reshape(1, 12, 2), np.array(-2, np.int32)]
TEST_OUTPUTS = [np.arange(-14_000, 14_000, 1000, dtype=np.int16)[None]]

PRINTS_EVERYTHING = r"""
#include <stdio.h>
#include <string.h>
#include "model.h"

static void bytes(const void* data, size_t count) {
  printf("\"");
  for (size_t i = 0; i < count; i++) printf("%02x", ((const uint8_t*)data)[i]);
  printf("\", ");
}
#define LIST(values) { const int list[] = values; printf("["); \
  for (size_t i = 0; i < sizeof list / sizeof *list; i++) printf("%s%d", i ? "," : "", list[i]); printf("], "); }
#define PORT(P) bytes(P##_NAME, strlen(P##_NAME)); LIST(P##_MODEL_SHAPE) LIST(P##_PERMUTATION) LIST(P##_SHAPE) \
  printf("%d, %.17g, %d, ", (int)sizeof(P##_TYPE), P##_SCALE, P##_ZERO_POINT);

int main(void) {
  printf("[");
  bytes(model_data, sizeof model_data);
  PORT(MODEL_INPUT_0) bytes(model_test_input_0, sizeof model_test_input_0);
  PORT(MODEL_OUTPUT_0) bytes(model_test_output_0, sizeof model_test_output_0);
  printf("%d, %d]", (int)((uintptr_t)model_data % 16), MODEL_ARENA_BYTES);
  return 0;
}
"""


def tflite_using(*operators):
    """A file of these operators, each NAME or NAME:TYPE, with one more in its table that no node uses."""
    tensors = [schema.TensorT(type=getattr(schema.TensorType, name.partition(":")[2] or "INT8")) for name in operators]
    operators, codes = [name.partition(":")[0] for name in operators], []
    for name in (*operators, "TANH"):
        code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        codes.append(schema.OperatorCodeT(min(code, 127), None if name.isupper() else name, builtinCode=code))
    graph = schema.SubGraphT(
        tensors, operators=[schema.OperatorT(index, outputs=[index]) for index in range(len(operators))]
    )
    model = schema.ModelT(3, codes, [graph], buffers=[schema.BufferT(np.arange(256, dtype=np.uint8))])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def write(folder, tflite, arena_bytes=2048):
    files = firmware.firmware_files(
        tflite,
        INPUTS,
        OUTPUTS,
        arena_bytes=arena_bytes,
        test_inputs=TEST_INPUTS,
        test_outputs=TEST_OUTPUTS,
        test_runtime="litert",
    )
    for name, content in files.values():
        (folder / name).write_bytes(content)
    return (folder / "model.h").read_text()


def output_of(folder, program, compiler="gcc", standard="c99"):
    (folder / "main.c").write_text(program)
    strict = [f"-std={standard}", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wno-misleading-indentation"]
    subprocess.run([compiler, *strict, "main.c", "model.c", "model_test.c", "-o", "main"], cwd=folder, check=True)
    return subprocess.run([folder / "main"], capture_output=True, text=True, check=True).stdout


def described(port):
    shapes = [list(port.model_shape), list(port.permutation), list(port.shape)]
    return [port.name.encode().hex(), *shapes, np.dtype(port.dtype).itemsize, port.scale, port.zero_point]


@needs_gcc
@pytest.mark.parametrize(("compiler", "standard"), [("gcc", "c99"), ("g++", "c++11")])
def test_a_compiler_sees_the_model_its_interface_and_its_test_vector(tmp_path, compiler, standard):
    tflite = tflite_using("CONV_2D")
    write(tmp_path, tflite)
    assert json.loads(output_of(tmp_path, PRINTS_EVERYTHING, compiler, standard)) == [
        tflite.hex(),
        *described(INPUTS[0]),
        TEST_INPUTS[0].tobytes().hex(),
        *described(OUTPUTS[0]),
        TEST_OUTPUTS[0].astype("<i2").tobytes().hex(),
        0,
        2048,
    ]


@needs_gcc
def test_a_real_builds_c_agrees_with_its_manifest_and_its_runtime(tmp_path):
    pytest.importorskip("tflite_micro")
    torch.manual_seed(0)
    build = eq.compile(torch.nn.Conv2d(2, 3, 3), torch.randn(8, 2, 5, 4), "tflite-micro", effort="fast")
    build.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    model, *printed, misalignment, arena = json.loads(output_of(tmp_path, PRINTS_EVERYTHING))
    (*about_input, given), (*about_output, expected) = printed[:8], printed[8:]
    assert bytes.fromhex(model) == (tmp_path / manifest["files"]["tflite"]).read_bytes()
    assert [about_input, about_output] == [described(PortSpec(**p)) for p in manifest["inputs"] + manifest["outputs"]]
    assert (misalignment, arena) == (0, build.report.arena_bytes)
    array = np.frombuffer(bytes.fromhex(given), np.int8).reshape(manifest["inputs"][0]["shape"])
    assert MicroRuntime(build.files["tflite"], 1)([array])[0].tobytes().hex() == expected


@needs_gcc
def test_the_resolver_adds_each_operator_in_use_once(tmp_path):
    write(tmp_path, tflite_using("CONV_2D", "BATCH_MATMUL", "CONV_2D", "PADV2", "BROADCAST_TO", "ethos-u"))
    methods = ["AddBatchMatMul", "AddBroadcastTo", "AddConv2D", "AddPadV2", "AddEthosU"]
    program = f"""
        #include <stdio.h>
        #include "model.h"
        struct Resolver {{ int status; {" ".join(f'int {m}() {{ puts("{m}"); return status; }}' for m in methods)} }};
        int main() {{
          Resolver good = {{0}}, full = {{1}};
          printf("%d ", model_add_operators(good));
          printf("%d %d", model_add_operators(full), MODEL_OPERATOR_COUNT);
        }}"""
    assert output_of(tmp_path, program, "g++", "c++11").split() == [*methods, "1", *methods, "0", "5"]


@needs_gcc
@pytest.mark.parametrize(
    ("defines", "kernels"),
    [
        ("CMSIS_NN", "any CONV_2D_INT8 any SOFTMAX_INT16"),
        ("CMSIS_NN\n#define MODEL_TYPED_KERNELS 0", "any any any any"),
    ],
)
def test_cmsis_nn_gets_the_kernels_of_one_type(tmp_path, defines, kernels):
    write(tmp_path, tflite_using("ADD", "ADD:INT16", "CONV_2D", "MUL:INT16", "SOFTMAX:INT16"))
    (headers := tmp_path / "tensorflow/lite/micro/kernels").mkdir(parents=True)
    for header, name in (("conv.h", "CONV_2D_INT8"), ("softmax.h", "SOFTMAX_INT16")):
        declared = f'#pragma once\nnamespace tflite {{ inline const char* Register_{name}() {{ return "{name}"; }} }}'
        (headers / header).write_text(declared)
    methods = (
        f'int Add{m}(const char* k = "any") {{ return puts(k) < 0; }}' for m in ("Add", "Conv2D", "Mul", "Softmax")
    )
    program = f"""
        #define {defines}
        #include <stdio.h>
        #include "model.h"
        struct Resolver {{ {" ".join(methods)} }};
        int main() {{ Resolver resolver; return !model_add_operators(resolver); }}"""
    assert output_of(tmp_path, program, "g++", "c++11").split() == kernels.split()


def test_the_header_says_what_is_missing(tmp_path):
    header = write(tmp_path, tflite_using("GELU", "ADD"), arena_bytes=None)
    assert '#define MODEL_MISSING_OPERATORS "GELU"' in header and "#define MODEL_ARENA_BYTES" not in header


def test_every_resolver_method_belongs_to_an_operator():
    builtins = {re.sub("_", "", name).lower() for name in vars(schema.BuiltinOperator)}
    assert set(firmware._ADD_METHODS) - builtins == {"ethosu"}


@needs_gcc
def test_two_named_builds_link_into_one_program(tmp_path):
    sizes = []
    for name, width in (("kws", 3), ("Wake_2", 5)):
        build = eq.compile(torch.nn.Linear(width, 2), torch.randn(16, width), effort="fast", name=name)
        build.save(tmp_path / name)
        sizes += [str(len(build.files["tflite"])), str(width)]
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "kws/kws.h"
        #include "Wake_2/Wake_2.h"
        int main(void) {
          printf("%d %d ", (int)sizeof kws_data, (int)sizeof kws_test_input_0);
          printf("%d %d", WAKE_2_DATA_BYTES, WAKE_2_INPUT_0_BYTES);
          return kws_data[4] != Wake_2_data[4];
        }""")
    subprocess.run(["gcc", "-Wall", "-Werror", *tmp_path.rglob("*.c"), "-o", tmp_path / "main"], check=True)
    assert subprocess.run([tmp_path / "main"], capture_output=True, text=True, check=True).stdout.split() == sizes


@pytest.mark.parametrize("name", ["", "2nd", "a b", "x;", "größe", "../up", "stdint", "time", 3])
def test_a_name_that_c_cannot_take(name):
    with pytest.raises(eq.Error, match=r"name|header"):
        eq.compile(torch.nn.Linear(2, 2), torch.randn(4, 2), name=name)
