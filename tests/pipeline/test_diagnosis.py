import numpy as np
import pytest
import torch
from models import Net, small_cnn
from torch import nn

import edgequant as eq
from edgequant._pipeline import flow
from edgequant._pipeline.options import Options


def chain():
    torch.manual_seed(0)
    return Net(
        lambda m, x: m.last(m.middle(m.first(x).relu()).relu()),
        first=nn.Linear(24, 32),
        middle=nn.Linear(32, 32),
        last=nn.Linear(32, 16),
    ).eval()


def detector(join):
    torch.manual_seed(0)
    parts = {"boxes": nn.Conv2d(3, 4, 1), "scores": nn.Conv2d(3, 6, 1), "after": nn.Conv2d(10, 3, 1)}
    return Net(lambda m, x: join(m, m.boxes(x).sigmoid() * 640, m.scores(x).sigmoid()), **parts).eval()


def warnings_of(model, samples, **options):
    return "\n".join(eq.compile(model, samples, effort="fast", **options).report.warnings)


@pytest.mark.parametrize("coarse", ["first", "middle", "last"])
def test_the_layer_with_coarse_weights_ranks_first_with_advice(coarse):
    model, samples = chain(), torch.randn(96, 24)
    report = eq.compile(model, samples, overrides={coarse: "a8w3"}).report
    worst = report.ranking[0]
    assert (worst.module, worst.precision, worst.reason) == (coarse, "a8w3", f"name {coarse!r}")
    assert worst.weight_error > 0.8 and sum(layer.error for layer in report.layers) == pytest.approx(1)
    assert f"overrides={{{coarse!r}: 'a8w8'}}" in report.advice[0] and f"a8w3 (name {coarse!r})" in str(report)


def test_the_only_8_bit_activations_rank_first():
    model = chain()
    report = eq.compile(model, torch.randn(96, 24), precision="a16w8", overrides={"last": "a8w8"}).report
    by_activations = sorted(report.layers, key=lambda layer: layer.activation_error)
    assert by_activations[-1].module == "last" and by_activations[0].activation_error < 0.01


@pytest.mark.parametrize(("precision", "effort"), [("a8w8", "fast"), ("a8w4", "fast"), ("a8w4", "default")])
def test_the_estimates_add_up_to_the_error_measured_on_the_file(precision, effort):
    options = Options.checked("litert", precision=precision, effort=effort)
    solution = flow.solve(flow.pose(options, small_cnn(), torch.randn(200, 3, 12, 10), None))
    assert -10 * np.log10(solution.sensitivity().total) == pytest.approx(solution.measured.outputs[0].sqnr_db, abs=3)


def test_integer_inputs_and_outputs_are_ranked_even_without_gradients():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.head(m.table(x)).argmax(-1), table=nn.Embedding(20, 16), head=nn.Linear(16, 9)).eval()
    with torch.inference_mode():
        report = eq.compile(model, torch.randint(20, (48, 5)), overrides={"head": "a8w4"}).report
    assert [layer.module for layer in report.ranking[:2]] == ["head", "table"]


def test_the_fast_effort_ranks_nothing_and_says_how_to(monkeypatch):
    monkeypatch.delattr(flow, "estimate")
    report = eq.compile(chain(), torch.randn(32, 24), effort="fast", overrides={"last": None}).report
    assert not report.ranking and not report.warnings and "effort='default'" in report.advice[0]
    assert "float (name 'last'): last" in str(report)


def test_a_collapse_is_reported_and_logged(caplog):
    model = chain()
    model.first.weight.data[:, 0] = 100  # Sets every row's scale, and reads an input that is always zero.
    for layer in (model.first, model.middle, model.last):
        layer.bias.data.zero_()
    samples = torch.randn(32, 24) * (torch.arange(24) > 0)
    assert "Accuracy has collapsed" in warnings_of(model, samples, precision="a8w4")
    assert "Accuracy has collapsed" in caplog.text


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (torch.randn(3, 24), ["too little: 3 samples"]),
        (torch.zeros(1, 24), ["too little: 1 sample,", "is constant"]),
        (torch.randn(1, 24).repeat(40, 1), ["is the same for every", "is constant"]),
    ],
)
def test_poor_calibration_data(samples, expected):
    found = warnings_of(chain(), samples).splitlines()
    assert len(found) == len(expected) and all(words in line for words, line in zip(expected, found, strict=True))


def test_a_detector_is_measured_by_slice_and_each_remedy_works():
    samples, joined = torch.randn(32, 3, 5, 5), detector(lambda _, *parts: torch.cat(parts, 1).flatten(2))
    report = eq.compile(joined, samples, effort="fast", overrides={"*": "a8w8"}).report
    (warning,) = report.warnings
    assert report.sqnr_db > 35 and report.outputs[0].drowned.sqnr_db < 3
    assert all(words in warning for words in ("[:, 4:10]", "split_outputs=True", "16 bits"))
    assert not warnings_of(joined, samples, split_outputs=True)
    assert not warnings_of(joined, samples, precision="a16w8")
    assert not warnings_of(detector(lambda _, *parts: parts), samples)


def test_a_join_inside_the_model():
    model = detector(lambda m, *parts: m.after(torch.cat(parts, 1)))
    assert "concatenation in forward joins parts of very different range. Its part 1" in warnings_of(
        model, torch.randn(32, 3, 5, 5)
    )
