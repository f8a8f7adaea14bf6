"""Builds for the C targets, with and without the tools that run them."""

import re
import runpy
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from models import sqnr
from torch import nn

import edgequant as eq
from edgequant._backends.c import source

AWKWARD_NAME = "head */ #error ??/"


@pytest.fixture(scope="module")
def job():
    torch.manual_seed(0)
    layers = {"stem": nn.Conv2d(3, 16, 3), "relu": nn.ReLU(), "flat": nn.Flatten(), AWKWARD_NAME: nn.Linear(576, 8)}
    return nn.Sequential(OrderedDict(layers)).eval(), torch.rand(24, 3, 8, 8)


@pytest.fixture
def only(monkeypatch, tmp_path):
    """Leaves just these programs on the path."""

    def keep(*names):
        (folder := tmp_path / "bin").mkdir()
        for name in names:
            (folder / name).symlink_to(shutil.which(name))
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.setenv("CFLAGS", "-O0")
        monkeypatch.delenv("CC", raising=False)

    return keep


HOST_TOOLS = "cc", "as", "ld"


def test_a_build_is_verified_measured_saved_and_called(job, board, tmp_path):
    model, samples = job
    eq.compile(model, samples, "cortex-m4", name="kws", effort="fast", io="float").save(tmp_path)
    build = eq.load(tmp_path)
    report, text = build.report, (tmp_path / "kws.c").read_text()
    assert min(sqnr(model, build, [(x[None],) for x in samples[:4]])) > 30
    assert report.checks[0].worst_steps <= 1 and report.core.name == "cortex-m4"
    by_layer = {cost.module: cost.cycles for cost in report.layer_costs}
    assert 16 * 36 * 27 / 2 < by_layer["stem"] < 16 * 36 * 27 * 2
    assert sum(by_layer.values()) == pytest.approx(report.core.instructions, rel=0.02)
    assert 576 * 8 < report.core.flash_bytes < 2 * 576 * 8 and 0 < report.core.stack_bytes < 400
    assert all("instructions, not cycles" in page for page in (str(report), report.pages()["report.html"]))
    assert f"#define KWS_ARENA_BYTES {report.arena_bytes}\n" in (tmp_path / "kws.h").read_text()
    assert "/* stem: conv" in text and "#error" not in text and not re.search(r"(?i)\bmodel_", text)


def test_without_the_cross_tools_the_report_says_what_was_not_run(job, only):
    only(*HOST_TOOLS)
    plain = eq.compile(*job, "c", effort="fast").report
    assert plain.checks and plain.core is None
    assert any("not run on cortex-m3" in note and "qemu-system-arm" in note for note in plain.notes)
    with pytest.raises(eq.Error, match="cycles cannot be measured"):
        eq.compile(*job, "c", budget=eq.Budget(cycles=1e6))


def test_without_a_compiler_the_files_are_still_written(job, only):
    only()
    build = eq.compile(*job, "cortex-m55", effort="fast")
    assert set(build.files) == {"c_source", "c_header"} and not build.report.checks
    assert build.report.measured_in is None and build.report.sqnr_db > 30
    assert "not compiled or run" in str(build.report)
    with pytest.raises(eq.Error, match="no C compiler"):
        build(job[1])


def test_a_budget_is_met_by_what_the_core_measures(board, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O0")
    torch.manual_seed(0)
    budget = eq.Budget(flash_kib=6, sram_kib=2, cycles=3000)
    report = eq.compile(nn.Linear(256, 32), torch.rand(24, 256), "cortex-m55", effort="fast", budget=budget).report
    ram = report.arena_bytes + report.core.stack_bytes
    measured = {"flash_kib": report.core.flash_bytes / 1024, "sram_kib": ram / 1024, "cycles": report.core.instructions}
    assert {goal.name: goal.reached for goal in report.goals if goal.is_met} == measured


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [("+ zero_point;", "+ zero_point + 3;", "steps from the simulation"), ("vadd.i32", "vsub.i32", "other results on")],
)
def test_a_wrong_kernel_gives_no_build(right, wrong, message, board, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O0")
    monkeypatch.setattr(
        source, "_kernel_source", lambda path, read=source._kernel_source: read(path).replace(right, wrong)
    )
    torch.manual_seed(0)
    with pytest.raises(eq.Error, match=message):
        eq.compile(nn.Linear(8, 4), torch.rand(8, 8), "cortex-m55", effort="fast")


def test_a_function_with_no_float_kernel_is_refused():
    with pytest.raises(eq.Error, match="no float kernel for gelu in 1"):
        eq.compile(
            nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.rand(8, 4), "c", overrides={"1": None}, effort="fast"
        )


def test_the_example_firmware_names_its_waves(board, tmp_path, capfd):
    runpy.run_path(str(Path(__file__).parents[3] / "examples/firmware/run.py"))["main"]("cortex-m55", tmp_path)
    printed = "".join(capfd.readouterr())
    assert (
        "The test vector matches" in printed and len(re.findall(r"a (\w+) wave, and the model says \1", printed)) == 3
    )
