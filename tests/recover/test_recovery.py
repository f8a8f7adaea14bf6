"""Recovery, judged on the files with samples that no compile saw."""

from unittest.mock import Mock

import pytest
import torch
from models import Net, small_cnn, sqnr, trained
from torch import nn

import edgequant as eq
from edgequant._pipeline import fitting
from edgequant._quantize.clipping import least_error_range
from edgequant._quantize.plan import Grid
from edgequant._recover import sweep, variations

IMAGE = (3, 12, 10)


def smooth(count, *shape):
    """Neighbouring values are alike, as in real signals. White noise leaves error feedback nothing to use."""
    noise = torch.randn(count, *shape).cumsum(-1).cumsum(1)
    return noise / noise.std() + 0.3


def decibels(model, shape, target="litert", **options):
    torch.manual_seed(1)
    build = eq.compile(model.eval(), smooth(96, *shape), target, **options)
    return sqnr(model, build, [(x[None],) for x in smooth(32, *shape)])[0]


def uneven(first, between, second):
    """The same function, with the first layer's channels over 300 times apart."""
    spread = torch.logspace(0, 2.5, len(first.weight))
    first.weight.data *= spread.view(-1, *[1] * (first.weight.ndim - 1))
    first.bias.data *= spread
    shape = [-1, 1, 1, 1] if getattr(second, "groups", 1) > 1 else [1, -1] + [1] * (second.weight.ndim - 2)
    second.weight.data /= spread.view(shape)
    return nn.Sequential(first, *between, second)


WEIGHTED = {
    "conv": (lambda: nn.Conv2d(3, 8, 3, 2, 1), IMAGE),
    "conv1d": (lambda: nn.Conv1d(4, 8, 5, dilation=2, bias=False), (4, 30)),
    "depthwise": (lambda: nn.Conv2d(3, 6, 3, groups=3), IMAGE),
    "grouped": (lambda: nn.Conv2d(4, 6, (2, 3), groups=2), (4, 12, 10)),
    "transposed": (lambda: nn.ConvTranspose2d(3, 6, 4, 2, 1), IMAGE),
    "linear": (lambda: nn.Linear(24, 8), (5, 24)),
    "matmul": (lambda: Net(lambda m, x: x @ m.weight, weight=torch.randn(24, 8)), (5, 24)),
    "shared": (lambda: Net(lambda m, x: m.f(x) + m.f(x.flip(1)), f=nn.Linear(24, 8)), (5, 24)),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_every_weighted_operator_gains_at_4_bits(name):
    torch.manual_seed(0)
    make, shape = WEIGHTED[name]
    model = make()
    assert decibels(model, shape, precision="a8w4") > decibels(model, shape, precision="a8w4", effort="fast") + 3


@pytest.mark.parametrize("target", ["tflite-micro", "tosa", "ethos-u55-128", "neutron", "xnnpack"])
@pytest.mark.exhaustive
def test_every_target_gains(target):
    fast, default = (decibels(small_cnn(), IMAGE, target, precision="a8w4", effort=e) for e in ("fast", "default"))
    assert default > fast + 4


@pytest.mark.exhaustive
def test_weights_in_groups_gain():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    fast, default = (decibels(model, (6, 64), "xnnpack", precision="8da4w", effort=e) for e in ("fast", "default"))
    assert default > fast + 4


@pytest.mark.parametrize("target", ["litert", "neutron"])  # A scale for each channel, and one for all.
def test_clipping_does_not_weaken_the_result(target):
    torch.manual_seed(0)
    model = nn.Linear(64, 32, bias=False).eval()
    nn.init.normal_(model.weight)
    fresh = torch.randn(16, 40, 64)
    got = eq.compile(model, torch.randn(96, 40, 64), target, precision="a8w3")(fresh)
    wanted = model(fresh).detach()
    assert float((got * wanted).sum() / wanted.square().sum()) == pytest.approx(1, abs=0.005)


UNEVEN = {
    "relu": (lambda: uneven(nn.Conv2d(3, 8, 1), [nn.ReLU()], nn.Conv2d(8, 8, 3, groups=8)), IMAGE),
    "pool": (lambda: uneven(nn.Conv2d(3, 8, 3), [nn.LeakyReLU(), nn.MaxPool2d(2)], nn.Conv2d(8, 4, 1)), IMAGE),
    "norm": (lambda: uneven(trained(nn.LayerNorm(16)), [], nn.Linear(16, 8)), (5, 16)),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_uneven_channels_are_equalized(name, monkeypatch):
    torch.manual_seed(0)
    make, shape = UNEVEN[name]
    model = make()
    equalized = decibels(model, shape)
    monkeypatch.setattr("edgequant._recover.equalization._choose_gains", lambda *_: None)
    assert equalized > decibels(model, shape) + 10


def test_best_goes_past_default():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    default, best = (decibels(model, (20, 8), precision="a8w2", effort=e) for e in ("default", "best"))
    assert best > default + 0.5


@pytest.mark.parametrize(("effort", "most_bytes", "times"), [("default", 1e9, 1), ("best", 1e9, 17), ("best", 1e3, 1)])
def test_at_best_a_layer_with_few_rows_gets_variations_as_memory_allows(effort, most_bytes, times, monkeypatch):
    fit_layer = Mock(wraps=sweep.fit_layer)
    monkeypatch.setattr(sweep, "fit_layer", fit_layer)
    monkeypatch.setattr(variations, "MOST_FITTED_BYTES", most_bytes)
    monkeypatch.setattr(fitting, "train", lambda fit, *_: (fit, 1.0, 1.0))
    torch.manual_seed(0)
    eq.compile(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(100, 8), effort=effort)
    assert [call.args[3].x.shape[1] for call in fit_layer.call_args_list] == [77 * times] * 2


def test_a_range_gives_up_rare_extremes_and_keeps_common_ones():
    torch.manual_seed(0)
    grid, even = Grid("int8", -128, 127, False), torch.rand(1_000_000)
    assert least_error_range([even], grid, (0.0, 1.0))[1] > 0.97
    tailed = torch.empty(1_000_000).exponential_()
    assert 7 < least_error_range([tailed], grid, (0.0, float(tailed.max())))[1] < 0.95 * tailed.max()


def test_an_input_that_was_integers_keeps_their_scale():
    torch.manual_seed(0)
    samples = (torch.randint(-70, 131, (32, *IMAGE)) * 0.37).float()
    port = eq.compile(small_cnn(), samples).report.interface[0]
    assert port.scale == pytest.approx(0.37)


@pytest.mark.parametrize("effort", ["default", "best"])
def test_a_seed_gives_the_same_bytes(effort):
    torch.manual_seed(0)
    model, samples = nn.Sequential(nn.Linear(24, 8), nn.ReLU(), nn.Linear(8, 4)), smooth(48, 5, 24)
    before = torch.get_rng_state()
    files = [eq.compile(model, samples, precision="a8w4", effort=effort, seed=s).files["tflite"] for s in (1, 1, 2)]
    assert files[0] == files[1] != files[2]
    assert torch.equal(torch.get_rng_state(), before)


def test_the_report_is_measured_on_samples_that_were_not_fitted():
    """With more inputs than samples, a fit can be far better on what it saw than on anything else."""
    torch.manual_seed(0)
    model, samples = nn.Linear(512, 64), torch.randn(60, 512)
    build = eq.compile(model, samples, precision="a8w3")
    assert build.report.measured_on == "on 9 held-out calibration samples"
    assert build.report.sqnr_db == pytest.approx(sqnr(model, build, [(torch.randn(64, 512),)])[0], abs=1)


def test_a_fit_that_does_harm_is_not_kept(monkeypatch):
    samples = smooth(48, *IMAGE)
    right = sweep.Sweep.parameters

    def spoiled(self):
        parameters = right(self)
        for weight in parameters.weights.values():
            weight.values.neg_()
        return parameters

    monkeypatch.setattr(sweep.Sweep, "parameters", spoiled)
    kept, plain = (eq.compile(small_cnn(), samples, effort=effort) for effort in ("default", "fast"))
    assert torch.equal(kept(samples), plain(samples))
    assert any("'default' did worse than 'fast'" in note for note in kept.report.notes)
