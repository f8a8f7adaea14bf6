"""Sparse layers and fewer channels, for a budget and from a recipe."""

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from models import Net, sqnr
from torch import nn

import edgequant as eq

SAMPLES, FRESH = torch.randn(100, 16, 8, 8, generator=torch.Generator().manual_seed(0)).split([80, 20])


@pytest.fixture(scope="module")
def model():
    """The second half of the stem's channels are twice the first, so the next layer can do without them."""
    torch.manual_seed(0)
    layers = {"stem": nn.Conv2d(16, 64, 1), "spatial": nn.Conv2d(64, 64, 3, groups=64), "head": nn.Conv2d(64, 16, 3)}
    model = Net(lambda m, x: m.head(m.spatial(m.stem(x).relu()) * m.gain), **layers, gain=torch.rand(64, 1, 1) + 1)
    for parameter in model.requires_grad_(False).stem.parameters():
        parameter[32:] = 2 * parameter[:32]
    for parameter in model.spatial.parameters():
        parameter[32:] = parameter[:32]
    return model.eval()


def kept(model, build):
    return sqnr(model, build, [(x,) for x in FRESH.split(1)])[0]


def replayed(model, folder, text, **options):
    (folder / "recipe.toml").write_text(f"format_version = 1\n{text}")
    return eq.compile(model, SAMPLES, recipe=folder, **options)


def test_a_budget_that_bits_cannot_meet_removes_what_is_redundant(model, tmp_path):
    plain = eq.compile(model, SAMPLES, effort="fast").report.file_bytes["model.tflite"] / 1024
    build = eq.compile(model, SAMPLES, budget=eq.Budget(flash_kib=0.7 * plain))
    assert build.report.goals[0].is_met and kept(model, build) > 25
    [chosen] = [each for each in build.report.candidates if each.is_chosen]
    assert "channels fewer" in chosen.means and chosen.flash_kib == build.report.goals[0].reached
    assert len(build.report.candidates) > 1 and 'class="chosen"' in build.report.pages()["report.html"]
    build.save(tmp_path)
    assert eq.compile(model, SAMPLES, recipe=tmp_path).files["tflite"] == build.files["tflite"]


def test_a_budget_that_bits_meet_thins_nothing(model):
    recipe = eq.compile(model, SAMPLES, effort="fast", budget=eq.Budget(flash_kib=100)).report.recipe
    assert "sparse" not in recipe and "removed" not in recipe


@pytest.mark.parametrize("training", [None, eq.Training(SAMPLES, 10)])
def test_a_sparse_layer_has_two_zeros_in_four_and_is_refitted(model, training, tmp_path):
    text = 'sparse = ["head"]\n[removed]\nstem = [1, 2, 3, 60]'
    build, unfitted = replayed(model, tmp_path, text, training=training), replayed(model, tmp_path, text, effort="fast")
    engine = Interpreter(model_content=build.files["tflite"])
    [index] = [tensor["index"] for tensor in engine.get_tensor_details() if tensor["name"] == "head.weight"]
    weight = engine.get_tensor(index)
    assert weight.shape == (16, 3, 3, 60) and np.count_nonzero(weight.reshape(-1, 4), axis=1).max() == 2
    assert kept(model, build) > kept(model, unfitted) + 4


@pytest.mark.parametrize(
    "text, message",
    [
        ('sparse = ["haed"]', "Did you mean 'head'"),
        ("[removed]\nhead = [0]", "are needed"),
        ("[removed]\nstem = [64]", "not there"),
        (f"[removed]\nstem = {list(range(64))}", "would be left"),
        ('sparse = ["head"]\n[removed]\nstem = [0]', "63 channels"),
    ],
)
def test_a_recipe_that_cannot_be_thinned_so_is_refused(model, text, message, tmp_path):
    with pytest.raises(eq.Error, match=message):
        replayed(model, tmp_path, text)
