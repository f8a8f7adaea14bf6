"""Every kernel against its definition on the host, under the sanitizers, and against the host on its own core."""

import shutil
import subprocess

import numpy as np
import pytest
from c_graphs import CORES, check_on_host, written
from c_kernel_graphs import GRAPHS, one_of_each, sketched

from edgequant._backends.c.board import BoardProgram
from edgequant._backends.c.host import HostProgram

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
CASES = [(graph, kernels) for graph in ("products", "windows", "wide_weighted") for kernels in ("helium", "dsp")]
CASES += [("arithmetic", "helium"), ("wide", "dsp"), ("floats", "portable"), ("chain", "portable")]


def assert_same_bits(got, expected):
    assert [index for index, (a, b) in enumerate(zip(got, expected, strict=True)) if a.tobytes() != b.tobytes()] == []


@pytest.mark.parametrize(("name", "kernels"), CASES)
def test_twins_are_right_and_the_core_gives_their_bits(name, kernels, monkeypatch, request):
    monkeypatch.setenv("CFLAGS", " ".join(["-O0 -std=c99 -fsanitize=address,undefined -fno-sanitize-recover", *STRICT]))
    sketch = sketched(GRAPHS[name])
    program, model = written(graph := sketch.graph(), kernels)
    outputs = check_on_host(graph, program, model, sketch.samples())
    request.getfixturevalue("board")
    board = BoardProgram(model, CORES[kernels], compiler=["arm-none-eabi-gcc", "-O2", "-std=c99", *STRICT])
    assert_same_bits(board(sketch.samples()).outputs, outputs)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
@pytest.mark.parametrize("kernels", ["helium", "dsp"])
def test_clang_and_unoptimized_cpp_give_the_same_bits_with_no_library(kernels, board, tmp_path):
    sketch = sketched(one_of_each)
    _, model = written(sketch.graph(), kernels)
    expected, counts = HostProgram(model, little_work=True)(sketch.samples()), []
    clang = ["clang", "--target=arm-none-eabi", "-ffreestanding", "-std=c99", "-O1"]
    for compiler in (clang, [*clang, "-DMODEL_PORTABLE"], ["arm-none-eabi-g++", "-O0"]):
        run = BoardProgram(model, CORES[kernels], compiler=[*compiler, *STRICT])(sketch.samples())
        assert_same_bits(run.outputs, expected)
        counts.append(run.instructions)
    assert counts[0] < counts[1] / 1.5, "clang did not take the tuned kernels"

    (tmp_path / "model.c").write_bytes(model.source)
    subprocess.run(["clang", "-xc++", *STRICT, "-fsyntax-only", "model.c"], cwd=tmp_path, check=True)
    subprocess.run(["arm-none-eabi-gcc", f"-mcpu={CORES[kernels]}", "-O2", "-c", "model.c"], cwd=tmp_path, check=True)
    symbols = subprocess.run(["arm-none-eabi-nm", "model.o"], cwd=tmp_path, capture_output=True, text=True).stdout
    outside = [line.split()[-2:] for line in symbols.splitlines() if line.split()[-2] not in "tr"]
    assert outside == [["T", "model_run"]], "it calls a library, or has variables"


@pytest.mark.parametrize(("bits", "share"), [(4, 1 / 2), (3, 1 / 2), (2, 1 / 4)])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("kernels", ["helium", "dsp"])
def test_narrow_weights_are_packed(kernels, dtype, bits, share):
    sketch = sketched(lambda s: s.conv(s.input(1, 4, 4, 16, dtype=dtype), 8, bits=bits))
    program, _ = written(sketch.graph(), kernels)
    assert program.constant_bytes == 8 * 3 * 3 * 16 * share + 8 * 8 + 4


def test_an_index_out_of_range_takes_the_nearest_entry():
    sketch = sketched(lambda s: s.op("gather", s.input(5), s.input(3, dtype="int32", low=0, quantized=False), axis=0))
    host = HostProgram(written(sketch.graph(), "portable")[1])
    [picked] = host([np.arange(5, dtype=np.int8), np.array([2**31 - 1, -2, -(2**31)], np.int32)])
    assert picked.tolist() == [4, 3, 0]
