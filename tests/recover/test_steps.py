"""Each step of recovery by itself, on the simulation of a layer or two. No fallback stands behind them here."""

import pytest
import torch
from float_graphs import assert_same, canonical
from models import Net
from torch import nn

from edgequant._capture import constant_value
from edgequant._quantize.calibration import Ranges
from edgequant._quantize.planner import make_plan
from edgequant._quantize.selection import Selection
from edgequant._recover import Collector, layers, nearest, recover, recovery
from edgequant._recover.equalization import equalize
from edgequant._recover.metric import metrics
from edgequant._recover.rounding import Scaling, round_weight
from edgequant._recover.simulation import Simulator, varying
from edgequant._targets import Precision, load_target

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded_and_without_fallback(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(recovery, "_BENEFIT_OF_DOUBT", 1e9)


def observed(model, samples, precision="a8w8"):
    module = canonical(model, samples[0])
    plan = make_plan(module.graph, load_target("litert"), Selection(Precision.parse(precision)))
    ranges, collector = Ranges(module, plan), Collector(module.graph, 0)
    collector.begin([index % 6 != 1 for index in range(len(samples))])
    ranges.observe([samples], collector.visit)
    collector.end((samples,))
    return nearest(module, plan, ranges), ranges, collector.evidence(len(samples))


def fits(model, samples, precision="a8w8"):
    """Rounded to nearest, and recovered."""
    plain, *data = observed(model, samples, precision)
    return plain, recover(plain, *data, CPU, 0)


def simulated(fit, samples):
    nodes = varying(fit.module.graph)
    simulator = Simulator(fit.plan, fit.parameters.activations, fit.parameters.weights, CPU)
    return simulator.run(nodes, [{nodes[0]: samples}], nodes[-1:])[0][nodes[-1]]


@torch.no_grad()
def gain_db(model, worse, better, samples):
    first, second = ((simulated(fit, samples) - model(samples)).square().sum() for fit in (worse, better))
    return float(10 * (first / second).log10())


def smooth(*shape):
    noise = torch.randn(shape).cumsum(-1)
    return noise / noise.std()


SEVERAL_READERS = {
    "sum": lambda m, x: m.c(m.d(m.b(y := m.a(x)).tanh()) + y),
    "gate": lambda m, x: m.c(m.b(y := m.a(x).relu()).sigmoid() * y),
    "join": lambda m, x: m.c(torch.cat([m.d(m.b(y := m.a(x).relu()).tanh()), y], -2)),
}


@pytest.mark.parametrize("name", SEVERAL_READERS)
def test_equalizing_a_tensor_with_several_readers_changes_no_result(name):
    model, spread = Net(SEVERAL_READERS[name], **{key: nn.Linear(8, 8) for key in "abcd"}), torch.logspace(0, 2, 8)
    model.requires_grad_(False)
    for source in (model.a, model.d):
        source.weight *= spread[:, None]
        source.bias *= spread
    for sink in (model.b, model.c):
        sink.weight /= spread
    samples = torch.randn(48, 64, 8)
    plain, _, evidence = observed(model, samples)
    module, copies = equalize(plain.module, plain.plan, evidence.channels)
    assert_same(model, module, samples[0])
    first = next(plain.plan.weighted())
    gains = constant_value(copies[first.node].args[2]) / first.bias
    assert gains[0] > 10 * gains[-1]


def test_a_layer_makes_up_for_the_errors_before_it(monkeypatch):
    model, samples = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 8)), torch.randn(96, 32, 4)
    _, refitted = fits(model, samples[:48], "a8w3")
    monkeypatch.setattr(layers, "_refitted", lambda weight, *_: weight)
    assert gain_db(model, fits(model, samples[:48], "a8w3")[1], refitted, samples[48:]) > 3


def rounding_error(x, weight, limits):
    scaling = Scaling(limits, weight.shape[1], (), lambda scales: scales)
    steps, scales = round_weight(weight, [metric for metric, _ in metrics(x, 1, 4096)], scaling)
    return (x @ (steps.round().clamp(*limits) * scales - weight)).square().sum(), scales


def test_error_feedback_beats_rounding_to_nearest_at_the_same_scales():
    x, weight = smooth(1, 2048, 96), torch.randn(1, 96, 8)
    error, scales = rounding_error(x, weight, (-127, 127))
    assert error < 0.15 * (x @ ((weight / scales).round() * scales - weight)).square().sum()


def test_narrow_weights_are_clipped():
    weight = torch.randn(1, 256, 8)
    _, scales = rounding_error(torch.randn(1, 1024, 256), weight, (-1, 1))
    assert (scales < 0.55 * weight.abs().amax(1)).all()


def test_each_channel_keeps_its_mean():
    model, samples = nn.Linear(16, 8), torch.randn(48, 32, 16) + 5
    errors = simulated(fits(model, samples, "a8w3")[1], samples) - model(samples)
    assert errors.mean((0, 1)).abs().max() < 0.02


def test_a_shared_weight_is_fitted_once_for_all_its_calls():
    model, samples = Net(lambda m, x: m.f(x) + m.f(x.sin()), f=nn.Linear(24, 8)), smooth(48, 16, 24)
    plain, fitted = fits(model, samples, "a8w4")
    assert torch.equal(*(weight.values for weight in fitted.parameters.weights.values()))
    assert gain_db(model, plain, fitted, smooth(16, 16, 24)) > 3


def scale_of(fit, place):
    return fit.parameters.activations[fit.plan.result_of(list(fit.plan)[place])].scale


def test_an_inner_range_gives_up_rare_extremes_and_the_output_does_not():
    model = Net(lambda _, x: (x * x * x).sin())
    plain, fitted = fits(model, torch.randn(48, 20_000))
    assert scale_of(fitted, 1) < 0.9 * scale_of(plain, 1) and scale_of(fitted, 2) == scale_of(plain, 2)


def test_a_residual_branch_gives_up_what_the_relu_after_the_sum_would_drop():
    model = Net(lambda _, x: (x.log() + x).relu().sin())
    plain, fitted = fits(model, torch.empty(48, 40_000).uniform_(0.02, 1.5))
    assert scale_of(fitted, 0) < 0.85 * scale_of(plain, 0)
