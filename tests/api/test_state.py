"""Models that keep a state, judged as they will run: over whole streams, with the file's own state fed back."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import edgequant as eq
from edgequant._cli import app
from edgequant._verify.quality import sqnr_db


class Causal(nn.Module):
    """One frame at a time, with the frames before it in a buffer."""

    def __init__(self, channels, dilation):
        super().__init__()
        self.conv = nn.Conv1d(channels, 8, 3, dilation=dilation)
        self.register_buffer("past", torch.zeros(1, channels, 2 * dilation))

    def forward(self, x):
        window = torch.cat([self.past, x], 2)
        self.past.copy_(window[:, :, 1:])
        return self.conv(window)


class Cell(nn.Module):
    def __init__(self, kind=nn.GRUCell):
        super().__init__()
        self.cell, self.head = kind(4, 8), nn.Linear(8, 3)

    def forward(self, x, h):
        h = self.cell(x, h)
        return self.head(h[0] if isinstance(h, tuple) else h), h


class Smoother(nn.Module):
    def __init__(self, keeps, start=0.0):
        super().__init__()
        self.keeps, self.fc = keeps, nn.Linear(4, 4)
        self.register_buffer("level", torch.full((1, 4), start))

    def forward(self, x):
        self.level = self.keeps * self.level + 0.05 * self.fc(x)
        return self.level


def causal():
    torch.manual_seed(0)
    return nn.Sequential(Causal(4, 1), nn.ReLU(), Causal(8, 2)).eval()


def cell(kind=nn.GRUCell):
    torch.manual_seed(0)
    return Cell(kind).eval()


def streams(count, steps, *shape, seed=0):
    return list(torch.randn(count, steps, 1, *shape, generator=torch.Generator().manual_seed(seed)))


@torch.no_grad()
def play(model, frames, state=None):
    outputs = []
    for frame in frames:
        y, state = (model(frame), None) if state is None else model(frame, state)
        outputs.append(y.clone())
    return torch.stack(outputs)


def kept(build, model, frames, state=None):
    return sqnr_db(play(model, frames, state).numpy(), play(build.stream(), frames).numpy())


H = torch.zeros(1, 8)


def compile_cell(target="litert", data=None, **options):
    data, options = data or streams(8, 12, 4), {"state": {"h": 1}, "effort": "fast"} | options
    return eq.compile(cell(), data, target, example_inputs=(torch.zeros(1, 4), H), **options)


@pytest.fixture(scope="module")
def gru():
    return compile_cell(effort="default", data=streams(8, 40, 4))


@pytest.fixture(scope="module")
def ring():
    return eq.compile(causal(), streams(2, 150, 4, 1), "c")


def test_a_cell_keeps_in_a_fresh_stream_what_the_report_says(gru):
    found = kept(gru, cell(), streams(1, 300, 4, seed=1)[0], H)
    assert found > 32 and abs(found - gru.report.sqnr_db) < 3
    assert [output.name for output in gru.report.outputs] == ["output_0"] and not gru.report.warnings
    assert gru.report.ranking and "own state fed back" in gru.report.measured_on


def test_a_state_that_accumulates_gets_16_bits_and_the_report_says_so(gru):
    assert [port.dtype for port in gru.report.interface] == ["int8", "int16", "int8", "int16"]
    assert "state h, from output_1: int16; it accumulates" in str(gru.report)
    assert "does not grow with time" in str(gru.report) and "a state accumulates" in str(gru.report)


def test_streams_are_apart_and_can_be_reset_and_loaded(gru, tmp_path):
    gru.save(tmp_path)
    frames, first, second = streams(1, 5, 4)[0], gru.stream(), eq.load(tmp_path).stream()
    assert json.loads((tmp_path / "manifest.json").read_text())["state"] == [{"input": 1, "output": 1}]
    once = play(first, frames)
    assert torch.equal(play(second, frames), once) and not torch.equal(play(first, frames), once)
    first.reset()
    assert torch.equal(play(first, frames), once)
    assert torch.equal(gru(frames[0], H)[0], once[0])
    with pytest.raises(eq.Error, match=r"build.stream\(\) carries"):
        gru(frames[0])
    with pytest.raises(eq.Error, match="once for each step"):
        first(frames)


def test_a_changed_pair_in_a_manifest_is_refused(gru, tmp_path):
    gru.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    for state, fault in ([{"input": 0, "output": 1}], "ends of the state"), ([], "own checksum"):
        (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"state": state}))
        with pytest.raises(eq.Error, match=fault):
            eq.load(tmp_path)


def test_ring_buffers_give_the_whole_signals_convolution_and_stay_at_8_bits(ring):
    model, frames = causal(), streams(1, 400, 4, 1, seed=1)[0]
    signal = frames[:, 0, :, 0].T[None]
    with torch.no_grad():
        whole = model[2].conv(nn.functional.pad(model[0].conv(nn.functional.pad(signal, (2, 0))).relu(), (4, 0)))
    got = play(ring.stream(), frames)[:, 0, :, 0].T[None]
    assert sqnr_db(whole.numpy(), got.numpy()) > 30
    assert [(each.dtype, each.accumulates) for each in ring.report.state] == [("int8", False)] * 2


MAIN = """
#include <stdio.h>
#include <string.h>
#include "model.h"
static _Alignas(16) unsigned char arena[MODEL_ARENA_BYTES];
int main(void) {
  memset(arena, 0x5a, sizeof arena);
  model_reset(arena);
  while (fread(arena + MODEL_INPUT_0_OFFSET, MODEL_INPUT_0_BYTES, 1, stdin) == 1) {
    model_step(arena);
    fwrite(arena + MODEL_OUTPUT_0_OFFSET, MODEL_OUTPUT_0_BYTES, 1, stdout);
  }
}
"""


def in_firmware(build, folder, frames):
    """The first output of each step, from the C files alone."""
    build.save(folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    given, result = manifest["inputs"][0], manifest["outputs"][0]
    (folder / "main.c").write_text(MAIN)
    subprocess.run(["gcc", "-Wall", "-Werror", "main.c", "model.c", "-o", "main"], cwd=folder, check=True)
    stored = (np.rint(frames.numpy() / given["scale"]) + given["zero_point"]).clip(-128, 127).astype("int8")
    raw = subprocess.run([folder / "main"], input=stored.tobytes(), capture_output=True, check=True).stdout
    return (np.frombuffer(raw, result["dtype"]).astype("float32") - result["zero_point"]) * result["scale"]


def test_c_carries_ring_buffers_with_no_copy(ring, tmp_path):
    frames = streams(1, 20, 4, 1)[0]
    assert np.allclose(in_firmware(ring, tmp_path, frames), play(ring.stream(), frames).ravel())
    assert "wrote each state where it will read it" in ring.files["c_header"].decode()


class Delays(nn.Module):
    """Two states that pass their values on, and one of them is the output."""

    def forward(self, x, near, far):
        return far, x, near


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_c_copies_states_that_it_cannot_write_in_place_and_starts_from_the_example(tmp_path):
    example, frames = (torch.zeros(1, 4), torch.ones(1, 4), torch.arange(4.0)[None] / -2), streams(1, 9, 4)[0]
    build = eq.compile(Delays(), streams(8, 12, 4), "c", example_inputs=example, state={1: 1, "far": 2}, effort="fast")
    expected = torch.cat([example[2], example[1], *frames[:-2]]).ravel()
    assert np.allclose(in_firmware(build, tmp_path, frames), expected, atol=0.03)
    assert np.allclose(play(eq.load(tmp_path).stream(), frames).ravel(), expected, atol=0.03)


INTERPRETER = """
#include <stdio.h>
#include "model.h"
struct Tensor { struct { void *data; } data; };
struct Interpreter {
  int16_t in[8], out[8];
  Tensor given{{in}}, result{{out}};
  Tensor *input(int index) { return index == 1 ? &given : nullptr; }
  Tensor *output(int index) { return index == 1 ? &result : nullptr; }
  int Invoke() { for (int i = 0; i < 8; i++) out[i] = in[i] + i, in[i] = -1; return 0; }
} interpreter;
int main() {
  model_state state;
  model_reset(&state);
  for (int step = 0; step < 3; step++) model_step(interpreter, &state);
  printf("%d", interpreter.out[7]);
}
"""


def test_tflite_firmware_carries_the_state_outside_the_arena(gru, tmp_path):
    gru.save(tmp_path)
    (tmp_path / "main.cc").write_text(INTERPRETER)
    subprocess.run(["clang", "-Wall", "-Werror", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"], capture_output=True, text=True).stdout == "21"


EXHAUSTIVE = [
    pytest.param(t, marks=pytest.mark.exhaustive) for t in ("ethos-u55-128", "cortex-m55", "cadence", "neutron")
]


@pytest.mark.parametrize("target", ["tflite-micro", "xnnpack", "TOSA-1.0+INT+int16", *EXHAUSTIVE])
def test_every_target_carries_a_state(target):
    build = compile_cell(target)
    assert build.report.sqnr_db > 25
    if build.report.measured_in:
        assert kept(build, cell(), streams(1, 20, 4, seed=1)[0], H) > 25


@pytest.mark.parametrize("io", ["float", "uint8"])
def test_io_is_for_the_signal_and_not_for_the_state(io):
    types = [port.dtype for port in compile_cell(io=io).report.interface]
    assert types == [{"float": "float32"}.get(io, io), "int16"] * 2


def test_an_lstm_takes_its_state_as_a_tuple():
    model, example = cell(nn.LSTMCell), (torch.zeros(1, 4), (H, H))
    build = eq.compile(
        model, torch.randn(8, 20, 1, 4), example_inputs=example, state={"h_0": 1, "h_1": 2}, effort="fast"
    )
    assert eq.evaluate(build, model, streams(1, 50, 4, seed=1)).sqnr_db > 30


def test_a_buffer_that_is_assigned_starts_from_its_value_and_the_model_is_left_alone():
    model = Smoother(0.9, start=0.5)
    build = eq.compile(model, streams(8, 40, 4), effort="fast")
    assert (model.level == 0.5).all() and kept(build, model, streams(1, 60, 4, seed=1)[0]) > 30


def test_a_sum_without_decay_is_warned_of():
    torch.manual_seed(0)
    warnings = " ".join(eq.compile(Smoother(1.0), streams(8, 60, 4), effort="fast").report.warnings)
    assert "'level' is still growing" in warnings and "error of the output 'output' grows with time" in warnings


def test_the_ranking_follows_an_error_through_later_steps():
    """`write` reaches the output only through the state."""

    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.write, self.read = nn.Linear(4, 8), nn.Linear(8, 3)

        def forward(self, x, h):
            return self.read(h), self.write(x)

    options = {"example_inputs": (torch.zeros(1, 4), H), "state": {"h": 1}, "overrides": {"write": "a8w4"}}
    assert eq.compile(Late(), streams(8, 12, 4), "ethos-u55-128", **options).report.ranking[0].module == "write"


@pytest.mark.exhaustive
def test_a_budget_is_judged_in_the_closed_loop():
    build = compile_cell(budget=eq.Budget(min_sqnr_db=42), effort="default")
    assert kept(build, cell(), streams(1, 100, 4, seed=1)[0], H) > 40


def test_evaluate_plays_streams_whatever_the_models_buffers_hold(gru, ring):
    data, model = streams(2, 30, 4, 1, seed=1), causal()
    expected = sqnr_db(*(torch.cat([play(make(), s) for s in data]).numpy() for make in (causal, ring.stream)))
    play(model, data[0])
    assert eq.evaluate(ring, model, data).sqnr_db == pytest.approx(expected, abs=0.01)
    frames = streams(1, 40, 4, seed=1)[0]
    result = eq.evaluate(gru, cell(), [(frames, play(cell(), frames, H).argmax(2).ravel())])
    assert result.sqnr_db == pytest.approx(kept(gru, cell(), frames, H), abs=0.01)
    assert (result.samples, result.float_accuracy) == (40, 1)


def test_the_command_line_takes_each_file_for_a_stream(tmp_path):
    (data := tmp_path / "data").mkdir()
    for number, frames in enumerate(streams(3, 20, 4)):
        np.save(data / f"{number}.npy", frames)
    model, out = f"{__file__}:cell", tmp_path / "out"
    shapes = "--input-shape", "1,4", "--input-shape", "1,8"
    for words in (
        ["compile", model, "-c", data, "-o", out, *shapes, "--state", "h=1", "--effort", "fast"],
        ["run", out, data, "-o", tmp_path / "steps.npz"],
        ["evaluate", out, "-m", model, "-d", data],
    ):
        result = CliRunner().invoke(app, list(map(str, words)))
        assert result.exit_code == 0, result.output
    last = play(eq.load(out).stream(), streams(3, 20, 4)[2])
    assert np.array_equal(np.load(tmp_path / "steps.npz")["output_0"][40:], last[:, 0])


def test_state_that_is_passed_by_hand_gets_a_note():
    build = eq.compile(cell(), (torch.randn(32, 4), torch.randn(32, 8)), effort="fast")
    assert "pass state={'h': 1}" in " ".join(build.report.notes) and not build.report.state


class Counted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def test_a_buffer_that_reaches_no_output_is_no_state():
    build = eq.compile(Counted(), torch.randn(64, 4), effort="fast")
    assert not build.report.state and build(torch.randn(1, 4)).shape == (1, 4)


class Hidden(Smoother):
    def forward(self, x):
        self.level.data = self.level + x
        return self.fc(self.level)


REFUSED = {
    "state needs example_inputs": lambda: eq.compile(cell(), streams(2, 9, 4), state={"h": 1}),
    r"inputs are \['x', 'h'\]": lambda: compile_cell(state={"hidden": 1}),
    "names the output 2": lambda: compile_cell(state={"h": 2}),
    r"'h' is float32\[1, 8\].* is float32\[1, 3\]": lambda: compile_cell(state={"h": 0}),
    "state maps each input": lambda: compile_cell(state=["h"]),
    r"needs \[steps, 1, 4\]": lambda: compile_cell(data=streams(2, 9, 5)),
    "each item of the data holds one step": lambda: compile_cell(data=list(torch.randn(30, 1, 4))),
    "In stream 1, step 0 has NaN": lambda: compile_cell(data=[torch.ones(9, 1, 4), torch.full((9, 1, 4), torch.nan)]),
    r"buffer 'level' in a way|Write it with": lambda: eq.compile(Hidden(1.0), streams(2, 9, 4)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(eq.Error, match=message):
        REFUSED[message]()


def test_a_buffer_that_an_inner_module_assigns_is_state():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("past", torch.zeros(1, 4))

        def forward(self, x):
            before, self.past = self.past, x
            return before

    stream = torch.rand(20, 1, 4)
    step = eq.compile(nn.Sequential(Delay(), Delay()), [stream], effort="fast").stream()
    assert torch.allclose(torch.stack([step(frame) for frame in stream])[2:], stream[:-2], atol=0.02)
