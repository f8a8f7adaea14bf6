"""The report against fresh data, and the faults that one pooled figure would hide."""

import ast
import re

import numpy as np
import pytest
import torch
from models import Net, small_cnn
from torch import nn

import edgequant as eq
from edgequant._pipeline import flow
from edgequant._pipeline.options import Options
from edgequant._verify.figures import quality
from edgequant._verify.quality import sqnr_db


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(inputs, outputs, bias=True):
    return nn.Sequential(nn.Linear(inputs, 32, bias), nn.ReLU(), nn.Linear(32, outputs, bias)).requires_grad_(False)


def fresh_db(model, build, *inputs):
    return sqnr_db(model(*inputs).detach().numpy(), build(*inputs).numpy())


def loud_and_quiet(count):
    return torch.randn(count, 8) * (1.2 * torch.randn(count, 1)).exp()


@pytest.mark.parametrize("options", [{"effort": "fast"}, {"precision": "a8w4"}, {"budget": eq.Budget(flash_kib=99)}])
def test_the_held_out_samples_set_nothing_and_are_what_is_measured(options):
    model, samples = mlp(8, 4), torch.randn(100, 8)
    held_out = [run.number for run in flow.pose(Options.checked("litert"), model, samples, None).observed.held_out]
    changed = samples.clone()
    changed[held_out] *= 3
    first, second = (eq.compile(model, data, **options) for data in (samples, changed))
    assert first.files["tflite"] == second.files["tflite"]
    assert second.report.sqnr_db < first.report.sqnr_db - 6 and f"{len(held_out)} held-out" in first.report.measured_on


def test_every_role_is_drawn_from_all_of_the_data():
    observed = flow.pose(Options.checked("litert"), mlp(2, 2), torch.randn(3000, 2).split(50), None).observed
    numbers = [{run.number for run in runs} for runs in (observed.fitted, observed.validation, observed.held_out)]
    assert len(set.union(*numbers)) == 300
    assert all(np.histogram(list(role), 3, (0, 3000))[0].min() > 20 for role in numbers)


def test_too_few_samples_all_set_the_ranges_and_the_report_says_so():
    samples = torch.rand(8, 4)
    samples[1] *= 4
    build = eq.compile(nn.Identity(), samples)
    torch.testing.assert_close(build(samples), samples, atol=0.05, rtol=0)
    assert "also set the ranges" in build.report.measured_on and "none was held out" in build.report.warnings[0]


def test_a_nan_inside_the_model_on_a_held_out_sample_is_named():
    samples = torch.rand(40, 4) + 1
    samples[1] = -1
    with pytest.raises(eq.Error, match="sample 1, log"):
        eq.compile(Net(lambda _, x: x.log()), samples)


@pytest.mark.parametrize(("precision", "least"), [("a8w8", 28), ("a16w8", 38)])
def test_a_tensor_of_few_values_has_room_for_fresh_ones(precision, least):
    """With the range that the samples showed, clipping alone would leave about 22 dB."""
    model = nn.Linear(4, 1, bias=False)
    build = eq.compile(model, torch.randn(60, 4), precision=precision, effort="fast")
    assert fresh_db(model, build, torch.randn(2000, 4)) > least and not build.report.warnings


def test_an_end_that_samples_reach_exactly_gets_no_room():
    samples = torch.randn(100, 4)
    samples[2:5, 0] = -20
    (port, _) = eq.compile(nn.Identity(), samples, effort="fast").report.interface
    assert port.scale * (-128 - port.zero_point) == pytest.approx(-20, abs=port.scale)


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_long_tail_widens_the_interval_and_is_warned_of(effort):
    model = mlp(8, 2)
    build = eq.compile(model, loud_and_quiet(100), effort=effort)
    assert fresh_db(model, build, loud_and_quiet(2000)) > build.report.sqnr_interval[0]
    assert any("long tail" in warning for warning in build.report.warnings)


def test_a_good_build_has_a_narrow_interval_that_holds_and_no_warning():
    model = small_cnn()
    report = (build := eq.compile(model, torch.randn(100, 3, 12, 10))).report
    low, high = report.sqnr_interval
    assert low < fresh_db(model, build, torch.randn(400, 3, 12, 10)) < high < low + 7 and not report.warnings
    assert f"({low:.1f} to {high:.1f})" in str(report) and report.outputs[0].agreement_interval[0] < 0.99


@pytest.mark.parametrize("place", [1, 2], ids=["held out", "in the ranges"])
def test_one_outlier_is_named(place):
    samples = torch.randn(100, 16)
    samples[place] *= 3000
    warnings = eq.compile(mlp(16, 1, bias=False), samples, effort="fast").report.warnings
    assert any(f"sample {place} is " in warning for warning in warnings)


def test_the_typical_sample_is_judged_beside_the_pool():
    exact = np.random.default_rng(0).normal(size=(20, 1, 8))
    exact[0] *= 1000
    found = quality("y", list(exact), list(np.round(exact / 8) * 8))
    assert found.sqnr_db > 40 and found.typical_db < 1


@pytest.mark.parametrize(
    ("offset", "last", "words"),
    [(1000, nn.Identity(), "varies little around its mean"), (-50, nn.ReLU(), "is the same for every")],
)
def test_an_output_that_says_nothing(offset, last, words):
    model = mlp(8, 2).append(last)
    model[2].bias += offset
    (warning,) = eq.compile(model, torch.randn(100, 8), effort="fast").report.warnings
    assert words in warning


@pytest.mark.parametrize(
    ("shape", "small", "where"),
    [
        ((1, 40), np.s_[..., 4::5], "[:, 4::5]"),
        ((1, 6, 3), np.s_[..., 2], "[:, :, 2:3]"),
        ((1, 20), np.s_[..., 7], "[:, 7:8]"),
        ((1, 9, 2), np.s_[:, :, [0, 1, 5]], "[:, [0, 1, 5]]"),
    ],
)
def test_a_drowned_part_is_found_on_any_axis(shape, small, where):
    exact = np.random.default_rng(0).uniform(100, 640, (20, *shape))
    exact[small] /= 640
    assert quality("y", list(exact), list(np.round(exact / 2.5) * 2.5)).drowned.where == where


def test_rare_classes_and_quiet_channels_are_not_drowned_parts():
    rare = np.random.default_rng(0).uniform(0, 1e-3, (40, 1, 1))
    seldom = rare * (rare > 7e-4)
    for parts in ([1 - rare, rare], *([5 + rare, each] for each in (0 * rare, 1e-30 * rare, seldom))):
        exact = np.concatenate(parts, 2)
        assert quality("y", list(exact), list(np.round(exact * 256) / 256)).drowned is None


@pytest.mark.parametrize(("distinct", "noise", "words"), [(3, 0, "only 3 different"), (1, 1e-6, "is constant")])
def test_repeated_samples(distinct, noise, words):
    samples = torch.randn(distinct, 8).repeat(102 // distinct, 1) + noise * torch.randn(102, 8)
    assert any(words in warning for warning in eq.compile(mlp(8, 4), samples, effort="fast").report.warnings)


@pytest.mark.parametrize(
    ("last", "are_scores"),
    [
        (torch.clone, True),
        (lambda y: (y * 9).softmax(-1), True),
        (lambda y: y.log_softmax(-1), True),
        (lambda y: (y * 4).tanh(), False),
        (torch.relu, False),
        (lambda y: y / y.norm(dim=-1, keepdim=True), False),
    ],
)
def test_top_1_is_only_for_class_scores(last, are_scores):
    exact = list(last(torch.randn(30, 1, 64)).numpy())
    assert (quality("y", exact, exact).top1_agreement is not None) == are_scores


def followed(advice):
    name, value = re.search(r"try (overrides|precision)=(.*)\.$", advice).groups()
    return {name: ast.literal_eval(value)}


def test_advice_on_the_code_in_forward_helps():
    model = Net(lambda m, signal, baseline: m.head(signal - baseline), head=nn.Linear(16, 1))
    samples, fresh = ((base + torch.randn(100, 16), base) for base in torch.randn(2, 100, 16) * 300)
    advice = eq.compile(model, samples).report.advice[0]
    assert "in forward (sub)" in advice and fresh_db(model, eq.compile(model, samples, **followed(advice)), *fresh) > 20


def test_advice_on_a_layers_activations_helps():
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 8), nn.Linear(8, 16)).requires_grad_(False)
    model[2].bias += 30
    model[3].weight -= model[3].weight.mean(1, keepdim=True)
    samples, fresh = torch.randn(2, 100, 16)
    first = eq.compile(model, samples)
    options = followed(first.report.advice[0])
    assert set(options["overrides"]) == {"2", "3"}
    assert fresh_db(model, eq.compile(model, samples, **options), fresh) > fresh_db(model, first, fresh) + 3
