"""A detector's output, which joins boxes in pixels and scores below 1."""

import pytest
import torch
from models import Net
from torch import nn

import edgequant as eq


def _head(m, x):
    def level(x):
        return torch.cat([m.boxes(x).sigmoid() * 640, m.scores(x).sigmoid()], 1).flatten(2).transpose(1, 2)

    return {"found": torch.cat([level(x), level(x[..., ::2, ::2])], 1), "mean": x.mean((2, 3))}


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    return Net(_head, boxes=nn.Conv2d(3, 4, 1), scores=nn.Conv2d(3, 3, 1)).eval(), torch.randn(40, 3, 4, 6)


@torch.no_grad()
def kept(model, build, samples):
    """The SQNR of the boxes and of the scores."""
    exact, got = (each(samples)["found"].split(4, 2) for each in (model, build))
    return [float(20 * (a.norm() / (a - b).norm()).log10()) for a, b in zip(exact, got, strict=True)]


def test_both_parts_are_kept_unasked(detector):
    model, samples = detector
    build = eq.compile(model, samples, effort="fast")
    assert min(kept(model, build, samples)) > 35 and not build.report.warnings
    assert any("joins parts of very different range" in note for note in build.report.notes)


def test_without_16_bits_the_advice_names_the_option(detector):
    model, samples = detector
    report = eq.compile(model, samples, effort="fast", io="uint8").report
    assert "split_outputs=True" in report.warnings[0] and "split_outputs=True" in " ".join(report.advice)


def test_split_outputs_are_joined_again_by_the_build(detector, tmp_path):
    model, samples = detector
    eq.compile(model, samples, effort="fast", io="uint8", split_outputs=True).save(tmp_path)
    build = eq.load(tmp_path)
    outputs = [(port.name, port.dtype) for port in build.report.interface if port.side == "output"]
    assert outputs == [*((f"found_part_{index}", "uint8") for index in range(4)), ("mean", "uint8")]
    assert min(kept(model, build, samples)) > 35 and not build.report.warnings
    assert build(samples[:1])["mean"].shape == (1, 3) and eq.evaluate(build, model, samples).sqnr_db > 25


def test_splitting_nothing_is_refused():
    with pytest.raises(eq.Error, match="No output of the model is a concatenation"):
        eq.compile(nn.Linear(2, 2), torch.randn(4, 2), split_outputs=True)
