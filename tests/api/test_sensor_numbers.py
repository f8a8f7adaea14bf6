"""Inputs as a sensor gives them: bytes, and features in their own units."""

import json

import pytest
import torch
from models import Net, small_cnn, sqnr
from torch import nn

import edgequant as eq

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALF = (0.5,) * 3, (0.5,) * 3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def photos(count=24):
    return torch.randint(256, (count, 3, 12, 10), dtype=torch.uint8)


def normalized(pixels, statistics):
    mean, std = torch.tensor(statistics)[..., None, None]
    return (pixels / 255 - mean) / std


def test_a_model_that_takes_bytes_runs_on_the_npu_alone():
    model = Net(lambda m, x: m.body(x.float() / 255), body=small_cnn())
    report = eq.compile(model, photos(), "ethos-u55-128", effort="fast").report
    assert report.sqnr_db > 38 and not report.npu.cpu_operators and "MUL" not in report.operators


@pytest.mark.parametrize(("statistics", "more"), [(HALF, set()), (IMAGENET, {"DEPTHWISE_CONV_2D"})])
def test_a_build_for_raw_pixels_is_as_good_as_one_for_normalized_values(statistics, more, tmp_path):
    model, calibration, fresh = small_cnn(), normalized(photos(), statistics), photos()
    plain, raw = (
        eq.compile(model, calibration, effort="fast", io="uint8", pixels=eq.Pixels(*statistics, raw=is_raw))
        for is_raw in (False, True)
    )
    assert set(raw.report.operators) - set(plain.report.operators) == more
    values = normalized(fresh, statistics)
    assert sqnr(model, raw, [(values,)])[0] > sqnr(model, plain, [(values,)])[0] - 1
    raw.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    port = manifest["inputs"][0]
    assert manifest["pixels"]["raw"] and (port["dtype"], port["scale"], port["shape"]) == (
        "uint8",
        None,
        [1, 12, 10, 3],
    )
    assert torch.equal(eq.load(tmp_path)(fresh), raw(values))
    with pytest.raises(eq.Error, match="are not pixels with the mean"):
        raw(fresh.float())


@pytest.mark.parametrize(
    ("model", "data", "pixels", "message"),
    [
        (small_cnn(), photos().float(), eq.Pixels(*HALF, raw=True), "are not pixels with the mean"),
        (small_cnn(), photos() / 255, eq.Pixels((0.5, 0.5), raw=True), "mean has 2 values"),
        (Net(lambda _, x: x / 255), photos(), eq.Pixels(raw=True), "one float input, and this one takes uint8"),
        (small_cnn(), photos() / 255, "raw", "must be an edgequant.Pixels"),
    ],
)
def test_raw_pixels_that_cannot_be_are_refused(model, data, pixels, message):
    with pytest.raises(eq.Error, match=message):
        eq.compile(model, data, pixels=pixels)


def standardizing(spread):
    body = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    return Net(lambda m, x: m.body((x - spread) / spread), body=body).eval(), spread * (torch.rand(200, 8) * 3.4 - 0.7)


def test_standardizing_in_forward_costs_no_operator(tmp_path):
    model, samples = standardizing(torch.logspace(0, 1, 8))
    build = eq.compile(model, samples, effort="fast")
    assert build.report.operators == {"FULLY_CONNECTED": 2} and not build.report.warnings
    (tmp_path / "old.toml").write_text(build.report.recipe.replace("[layers]\n", '[layers]\n"" = "a8w8"\n'))
    assert eq.compile(model, samples, effort="fast", recipe=tmp_path / "old.toml").files == build.files


def test_lost_features_are_named_and_the_advice_saves_them():
    model, samples = standardizing(torch.tensor([1, 500, 500, 1, 500, 500, 500, 500.0]))
    narrow, wide = (eq.compile(model, samples, effort="fast", precision=name).report for name in ("a8w8", "a16w8"))
    assert any("Those at 0, 3 on axis 1" in line and "a16w8" in line for line in narrow.warnings)
    assert wide.sqnr_db > 38 and not wide.warnings


def test_faint_features_that_do_not_matter_get_no_warning():
    samples = torch.randn(100, 8) * torch.tensor([1e-3, *[1] * 7])
    assert not eq.compile(nn.Linear(8, 4), samples, effort="fast").report.warnings
