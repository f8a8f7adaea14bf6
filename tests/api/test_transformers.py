"""What trained transformers need: 16 bits for their outliers, a sound softmax, and fast 16-bit products."""

import pytest
import torch
from models import Net, sqnr
from torch import nn

import edgequant as eq
from edgequant._backends.tflite.runtimes import open_litert


def kept(model, build, samples):
    return sqnr(model, build, [(x,) for x in samples.split(1)])[0]


def test_a_massive_token_is_found_and_an_override_still_wins():
    def run(m, x):
        x = x + m.first * 300
        return m.head(m.last(x + m.down(m.up(m.norm(x)).relu())))[:, 1:]

    torch.manual_seed(0)
    parts = {"up": nn.Linear(16, 32), "down": nn.Linear(32, 16), "head": nn.Linear(16, 8)}
    first = torch.zeros(6, 16).index_put((torch.tensor(0), torch.tensor(3)), torch.tensor(1.0))
    model = Net(run, norm=nn.LayerNorm(16), last=nn.LayerNorm(16), first=first, **parts).eval()
    samples, fresh = torch.randn(60, 6, 16).split([48, 12])
    with torch.inference_mode():
        build, narrow = (eq.compile(model, samples, overrides=overrides) for overrides in (None, {"*": "a8w8"}))
    assert kept(model, build, fresh) > 28 > 10 > kept(model, narrow, fresh)
    assert any("outliers" in note for note in build.report.notes)
    assert {layer.precision for layer in build.report.layers if layer.module in ("up", "head")} == {"a8w8"}


@pytest.mark.parametrize("target, precision, keys", [("tflite-micro", "a8w8", 512), ("litert", "a16w8", 1500)])
def test_a_long_softmax_is_right_on_peaked_and_flat_rows(target, precision, keys):
    torch.manual_seed(0)
    samples = torch.randn(20, 4, keys) * torch.tensor([0, 1, 4, 12.0])[:, None]
    build = eq.compile(nn.Softmax(-1), samples, target, precision=precision, effort="fast")
    assert (build(samples) - samples.softmax(-1)).abs().max() < (0.002 if precision == "a16w8" else 0.12)


def test_a_softmax_takes_tiny_scores():
    samples = torch.randn(20, 4) * 1e-7
    build = eq.compile(nn.Softmax(-1), samples, "tflite-micro", effort="fast")
    assert (build(samples) - 0.25).abs().max() < 0.005


def test_16_bit_attention_runs_as_layers_in_litert():
    torch.manual_seed(0)
    model = Net(lambda _, x: nn.functional.scaled_dot_product_attention(*x.unbind(1)))
    samples = torch.randn(20, 3, 2, 48, 32)
    build = eq.compile(model, samples, precision="a16w8", effort="fast")
    assert "BATCH_MATMUL" not in build.report.operators and kept(model, build, samples) > 45


def test_a_wide_16_bit_layer_cannot_overflow():
    """All weights and inputs at their greatest sum to more than 32 bits hold."""
    model, samples = nn.Linear(1024, 8, bias=False), torch.rand(20, 1024) * 2 - 1
    nn.init.ones_(model.weight)
    samples[::2] = 1
    build = eq.compile(model.eval(), samples, precision="a16w8", effort="fast")
    [result] = open_litert(build.files["tflite"])([torch.full((1, 1024), 32767, dtype=torch.int16).numpy()])
    assert build.report.operators["FULLY_CONNECTED"] > 1 and result.min() > 32000


def test_a_soft_argmax_keeps_its_small_weights():
    places = torch.arange(600.0)
    model = Net(lambda _, x: (x.softmax(-1) * places).sum(-1))
    samples = 4 * torch.exp(-(((places - torch.linspace(100, 500, 20)[:, None]) / 60) ** 2))
    assert (eq.compile(model, samples, effort="fast")(samples) - model(samples)).abs().max() < 5


def test_a_logarithm_keeps_its_floor():
    torch.manual_seed(0)
    model, samples = Net(lambda _, x: (x.relu() + 1e-10).log()), torch.randn(20, 256)
    assert kept(model, eq.compile(model, samples, precision="a16w8", effort="fast"), samples) > 25
