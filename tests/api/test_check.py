import json

import pytest
import torch
from models import Net, uniform
from torch import nn
from typer.testing import CliRunner

import edgequant as eq
from edgequant._cli import app
from edgequant._pipeline.flow import place
from edgequant._pipeline.options import Options

SHAPE = (1, 2, 3, 4)


def decoder():
    torch.manual_seed(0)
    parts = {"first": nn.Conv2d(2, 4, 1), "up": nn.ConvTranspose2d(4, 4, 3, 3), "last": nn.Conv2d(4, 2, 1)}
    return Net(lambda m, x: m.last(m.up(m.first(x).relu())), **parts).eval()


def with_examples():
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), (torch.zeros(1, 3, dtype=torch.int64),)


def command(*words, model=f"{__name__}:decoder", shape=("--input-shape", "1,2,3,4")):
    return CliRunner().invoke(app, ["check", model, *shape, *words])


@pytest.mark.parametrize("target", ["ethos-u55-128", "neutron"])
def test_it_foretells_the_builds_placement(target):
    overrides = {"last": None}
    build = eq.compile(decoder(), uniform(8, *SHAPE[1:]), target, overrides=overrides, effort="fast")
    assert (
        place(Options.checked(target, overrides=overrides), decoder(), (torch.ones(SHAPE),)) == build.report.placement
    )


def test_text():
    lines = [" ".join(line.split()) for line in command("--target", "ethos-u55-128").stdout.splitlines()]
    assert "up conv_transpose CPU its stride is 3, and the limit is 2" in lines
    assert "last conv NPU" in lines
    assert "2 of 3 operators on the NPU" in lines[-1]


@pytest.mark.parametrize("target", ["litert", "tflite-micro", "tosa", "xnnpack", "cadence", "ethos-u85-256"])
def test_json_for_every_kind_of_target(target):
    result = json.loads(command("--target", target, "--json").stdout)
    assert {"up", "last"} <= {entry["module"] for entry in result["placement"]}
    assert result["npu" if target.startswith("ethos") else "cpu"] == len(result["placement"])


def test_shapes_come_from_the_source(tmp_path):
    torch.export.save(torch.export.export(nn.Linear(4, 2), (torch.ones(1, 4),)), tmp_path / "model.pt2")
    for model, on_cpu in ((str(tmp_path / "model.pt2"), set()), (f"{__name__}:with_examples", {"0"})):
        result = json.loads(command("--target", "neutron", "--json", model=model, shape=()).stdout)
        assert {entry["module"] for entry in result["placement"] if entry["place"] == "cpu"} == on_cpu


@pytest.mark.parametrize(
    ("words", "shape", "message"),
    [
        ((), (), "--input-shape"),
        ((), ("--input-shape", "1,5,3,4"), "channels"),
        (("--target", "neutron", "--precision", "a16w8"), (), "does not run a16w8"),
        (("--target", "tosa", "--override", "up=float"), ("--input-shape", "1,2,3,4"), "add +FP"),
    ],
)
def test_errors(words, shape, message):
    result = command(*words, "--json", shape=shape)
    assert result.exit_code == 1
    assert message in json.loads(result.stdout)["error"]
