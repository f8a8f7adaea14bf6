"""Training from the build."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import edgequant as eq
from edgequant._pipeline import training

SAMPLES, DATA, FRESH = torch.randn(1300, 8, generator=torch.Generator().manual_seed(0)).split([60, 840, 400])
OPTIONS = {"precision": "a8w2"}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def untrained(model):
    return eq.compile(model, SAMPLES, **OPTIONS)


def error(model, build):
    return float((build(FRESH) - model(FRESH)).square().mean())


def test_it_learns_the_float_models_outputs_without_labels(model, untrained):
    build = eq.compile(model, SAMPLES, **OPTIONS, training=eq.Training(DATA, steps=200))
    assert error(model, build) < 0.9 * error(model, untrained)
    assert any(note.startswith("Training lowered the loss") for note in build.report.notes)


def test_a_loss_gets_the_labels(model, untrained):
    """They are not the model's own answers, so only they can have taught this."""
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(DATA, (DATA[:, 0] > 0).long()), 50)
    build = eq.compile(model, SAMPLES, **OPTIONS, training=eq.Training(data, 200, loss=F.cross_entropy, pace=3))
    before, after = ((each(FRESH).argmax(1) == (FRESH[:, 0] > 0)).float().mean() for each in (untrained, build))
    assert before < 0.6 and after > 0.85


def test_training_that_harms_is_not_kept(model, untrained):
    def misleading(got, exact):
        distance = F.mse_loss(got, exact)
        return 2 * distance.detach() - distance

    build = eq.compile(model, SAMPLES, **OPTIONS, training=eq.Training(DATA, 100, loss=misleading, pace=10))
    assert build.files["tflite"] == untrained.files["tflite"]
    assert any("found nothing better" in note for note in build.report.notes)


def test_data_beyond_the_memory_is_read_again(model, monkeypatch):
    class Counted(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    monkeypatch.setattr(training, "_BUFFER_BYTES", 64 * 1056)
    data = Counted(DATA[:200].split(20))
    eq.compile(model, SAMPLES, **OPTIONS, effort="fast", training=eq.Training(data, 20))
    assert data.passes > 2


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: DATA, "must be an edgequant.Training"),
        (lambda: eq.Training(DATA, steps=0), "steps"),
        (lambda: eq.Training(DATA[:, :5]), "The training data"),
        (lambda: eq.Training(DATA[:1]), "too little"),
        (lambda: eq.Training(DATA, loss=lambda got, exact: got - exact), "one float"),
        (lambda: eq.Training(DATA, loss=lambda got, exact: (got - exact).detach().sum()), "no gradient"),
    ],
)
def test_bad_training_is_refused(model, make, message):
    with pytest.raises(eq.Error, match=message):
        eq.compile(model, SAMPLES, effort="fast", training=make())


SCRIPT = """
import os, sys, torch, edgequant as eq
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)).eval()
samples, rank = torch.randn(60, 8), int(os.environ["RANK"])
data = torch.randn(400, 8).chunk(2)[rank]
eq.compile(model, samples, precision="a8w2", training=eq.Training(data, 100)).save(f"{sys.argv[1]}/{rank}")
"""


@pytest.mark.exhaustive
def test_processes_with_data_of_their_own_come_to_one_build(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, "--nproc-per-node=2", tmp_path / "train.py", tmp_path], check=True, timeout=300)
    first, second = (eq.load(tmp_path / rank) for rank in "01")
    assert first.files["tflite"] == second.files["tflite"]
    assert any(note.startswith("Training lowered the loss") for note in first.report.notes)
