"""What an Ethos-U leaves to TFLite Micro, where its memory must be, and the flags that Vela may not be given."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from tosa_graphs import Net

import edgequant as eq
from edgequant._backends import npu
from edgequant._backends.tflite.legalize import legalize
from edgequant._backends.tflite.runtimes import MicroRuntime
from edgequant._backends.tflite.writer import write
from edgequant._lower.placement import operator_name
from edgequant._targets import load_target

U55, U65, U85 = "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"


def compiled(model, shape, target=U55, **options):
    torch.manual_seed(0)
    target = replace(load_target(target), formats=("tflite", "vela"))
    return eq.compile(model.eval(), torch.randn(8, *shape), target, effort="fast", **options).report


@pytest.mark.parametrize(
    ("target", "make", "is_kept"),
    [
        (U55, lambda n: n.function("gelu", n.x(8), "none"), False),
        (U85, lambda n: n.function("gelu", n.x(8), "none"), False),
        (U55, lambda n: n.function("exp", n.x(8)), True),
        (U55, lambda n: n.gather(n.x(5, 3), n.integers(2, span=(0, 5)), 0), False),
        (U85, lambda n: n.gather(n.x(5, 3), n.integers(2, span=(0, 5)), 0), True),
        (U85, lambda n: n.gather(n.x(5, 3), n.integers(2, span=(0, 3)), 1), False),
        (U55, lambda n: n.resize(n.x(1, 2, 2, 3), (4, 4), "bilinear"), True),
        (U55, lambda n: n.resize(n.x(1, 2, 2, 3), (8, 8), "bilinear"), False),
        (U55, lambda n: n.linear(n.x(1, 8), 4), True),
        (U55, lambda n: n.conv(n.x(1, 4, 4, 4), 4, (3, 3), groups=2), True),
    ],
)
def test_only_what_the_cpu_runs_is_written_for_tflite_micro(target, make, is_kept):
    n = Net("int16")
    graph = n.graph(make(n))
    legal = legalize(graph, load_target(target))
    assert (legal.nodes == graph.nodes) == is_kept
    assert is_kept or (operator_name(graph.nodes[0]), "int16") not in {
        (operator_name(node), node.output.dtype) for node in npu.predict(legal, load_target(target))
    }


def test_cpu_operators_are_verified_and_their_scratch_is_in_the_arena():
    report = compiled(nn.Sequential(nn.GELU(), nn.ConvTranspose2d(4, 4, 3, 3)), (4, 8, 8))
    assert {entry.operator for entry in report.npu.cpu_operators} == {"CAST", "GATHER", "TRANSPOSE_CONV"}
    assert any("TFLite Micro" in check.runtime and check.file.startswith("model_vela") for check in report.checks)
    assert report.arena_bytes >= (1 + 4) * 4 * 24 * 24


def test_a_wrong_cpu_operator_is_caught(monkeypatch):
    def wrong(stage):
        run = MicroRuntime(write(stage.graph), len(stage.graph.outputs))
        return lambda inputs: [result // 2 for result in run(inputs)]

    monkeypatch.setattr(npu, "_in_micro", wrong)
    with pytest.raises(eq.Error, match=r"model_vela\.tflite.*TFLite Micro.*from the simulation"):
        compiled(nn.ConvTranspose2d(2, 2, 3, 3), (2, 2, 2))


def test_what_tflite_micro_cannot_run_is_a_warning():
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))
    report = compiled(
        model, (4,), precision="a16w8", overrides={"1": None}, vela_flags=["--ignore-ops=FULLY_CONNECTED"]
    )
    assert any("will not run in TFLite Micro" in warning and "GELU" in warning for warning in report.warnings)
    assert any("linear in 0" in warning and "does not load" in warning for warning in report.warnings)


def test_dedicated_sram_reports_the_dram():
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
    report = compiled(model, (8, 32, 32), U65, memory_mode="Dedicated_Sram_256KB")
    assert report.npu.dram_kib * 1024 >= 16 * 28 * 28 and not report.npu.weights_in_sram
    assert f"DRAM {report.npu.dram_kib:.1f} KiB" in str(report)
    assert any("ethosu_fast_scratch" in note for note in report.notes)


def test_sram_only_says_that_the_weights_are_in_sram():
    report = compiled(nn.Linear(256, 64), (256,), U85)
    assert report.npu.weights_in_sram and not report.npu.dram_kib
    assert "weights in SRAM" in str(report) and "flash " not in str(report)
    assert any(f"{report.npu.flash_kib + report.npu.sram_kib:.1f} KiB in all" in note for note in report.notes)


@pytest.mark.parametrize("flag", ["--separate-io-regions", "--sep", "--experimental-softmax-int16-neg-exp-range=2"])
def test_a_flag_that_gives_a_wrong_payload_is_refused_before_any_work(flag):
    class Unrunnable(nn.Module):
        def forward(self, x):
            raise AssertionError

    with pytest.raises(eq.Error, match=f"{flag} .*Remove it"):
        compiled(Unrunnable(), (4,), vela_flags=["--cop-format=COP2", flag])
