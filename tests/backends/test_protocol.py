"""A new back end is one module, one row of the table and one target file. This file is the module."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import edgequant as eq
from edgequant._backends.protocol import Backend, Host
from edgequant._backends.table import BACKENDS, Row
from edgequant._errors import Error


def interpret(text):
    """The toy's file is one linear layer as JSON."""
    layer = json.loads(text)

    def run(inputs):
        sums = (inputs[0].astype(int) - layer["zero_points"][0]) @ np.array(layer["weight"]).T + layer["bias"]
        return [np.clip(np.rint(sums * layer["ratios"]) + layer["zero_points"][1], -128, 127).astype(np.int8)]

    return run


def toy_runtime(manifest, files):
    return interpret(files["toy"])


class Toy(Backend):
    def costs(self, target):
        return ("cycles",)

    def emit(self, job, draft):
        if [node.kind for node in job.graph.nodes] != ["linear"]:
            raise Error("The toy runs one linear layer.")
        (x, weight, bias), y = job.graph.nodes[0].inputs, job.graph.nodes[0].output
        layer = {"weight": weight.values.tolist(), "bias": bias.values.tolist()}
        layer["ratios"] = (weight.scales * x.q.scale / y.q.scale).tolist()
        layer["zero_points"] = x.q.zero_point, y.q.zero_point
        draft.add_file("toy", "model.json", json.dumps(layer).encode())
        draft.take_interface(job)
        draft.costs["cycles"] = weight.size

    def verify(self, job, draft, emitted):
        return Host(interpret(draft.files["toy"][1]), "the toy", len(job.runs))


@pytest.fixture
def toy(monkeypatch, tmp_path):
    monkeypatch.setitem(BACKENDS, "toy", Row(f"{__name__}:Toy", {"toy": f"{__name__}:toy_runtime"}))
    (tmp_path / "toy.toml").write_text('formats = ["toy"]\nruntime = "toy"\n')
    torch.manual_seed(0)
    return nn.Linear(6, 4).eval(), torch.rand(60, 6), tmp_path / "toy.toml"


def test_a_toy_compiles_saves_loads_and_runs(toy, tmp_path):
    model, samples, _ = toy
    eq.compile(*toy).save(tmp_path / "build")
    build = eq.load(tmp_path / "build")
    assert (build.report.measured_in, list(build.files)) == ("the toy", ["toy"]) and build.report.sqnr_db > 25
    torch.testing.assert_close(build(samples), model(samples), atol=0.05, rtol=0)


def test_a_budget_can_limit_what_it_measures_and_nothing_else(toy):
    assert eq.compile(*toy, effort="fast", budget=eq.Budget(cycles=30)).report.goals[0].reached == 24
    with pytest.raises(eq.Error, match="sram_kib cannot be measured"):
        eq.compile(*toy, budget=eq.Budget(sram_kib=30))


@pytest.mark.parametrize("option", [{"name": "kws"}, {"memory_mode": "Sram_Only"}])
def test_an_option_that_it_does_not_take_is_refused(toy, option):
    with pytest.raises(eq.Error, match=f"{next(iter(option))} would do nothing"):
        eq.compile(*toy, **option)
