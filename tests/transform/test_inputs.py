"""Normalization of an input: what is left of it, and that the graph computes the same, at its borders too."""

import pytest
import torch
import torch.nn.functional as F
from float_graphs import calls, canonical
from models import Net
from torch import nn

from edgequant._ops import module_of
from edgequant._targets import Precision

torch.manual_seed(0)
BYTES = torch.randint(256, (1, 3, 5, 6), dtype=torch.uint8)
FLOATS, FEATURES = BYTES / 255, torch.randn(2, 4)
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
NEAR, APART = torch.logspace(0, 1, 4), torch.logspace(0, 3, 4)

BY_ROWS = "reshape transpose conv transpose reshape"
CASES = {
    "floats": (lambda m, x: m.valid((x - MEAN) / STD), FLOATS, "conv"),
    "floats, padded": (lambda m, x: m.same((x - MEAN) / STD), FLOATS, "conv conv"),
    "floats, padded, only scaled": (lambda m, x: m.same(x / STD), FLOATS, "conv"),
    "floats, padded, only shifted": (lambda m, x: m.same(x - 0.5), FLOATS, "sub conv"),
    "no batch axis": (lambda m, x: m.same((x - MEAN) / STD), FLOATS[0], f"transpose {BY_ROWS} transpose conv"),
    "a norm": (lambda m, x: m.valid(m.norm(x)), FLOATS, "conv"),
    "bytes": (lambda m, x: m.valid((x.float() / 255 - MEAN) / STD), BYTES, "from_bytes conv"),
    "signed bytes": (lambda m, x: m.same(x / 128), BYTES.to(torch.int8), "from_bytes conv"),
    "bytes, padded, one mean": (lambda m, x: m.same((x - 120.0) / (255 * STD)), BYTES, "from_bytes conv"),
    "bytes, a mean between two": (lambda m, x: m.same(x / 127.5 - 1), BYTES, "from_bytes pad conv"),
    "bytes, padded apart": (lambda m, x: m.valid(F.pad(1 - x / 127.5, (0, 1))), BYTES, "from_bytes pad conv"),
    "bytes, padded, three means": (lambda m, x: m.same((x / 255 - MEAN) / STD), BYTES, "from_bytes conv conv"),
    "bytes, channels last": (
        lambda m, x: m.valid(((x.flip(3) / 255).permute(0, 3, 1, 2) - MEAN) / STD),
        BYTES.permute(0, 2, 3, 1),
        "from_bytes gather transpose conv",
    ),
    "flattened": (lambda m, x: ((x - MEAN) / STD).flatten(1) @ m.matrix, FLOATS, "reshape linear"),
    "features": (lambda m, x: m.linear((x - NEAR) / NEAR), FEATURES, "linear"),
    "features far apart": (
        lambda m, x: m.linear((x - APART) / APART),
        FEATURES,
        f"{BY_ROWS} linear",
    ),
    "a mean for each place": (lambda m, x: m.valid(x - FLOATS), FLOATS, "sub conv"),
    "a second reader": (lambda m, x: (m.valid(y := x * 2), y), FLOATS, "mul conv"),
    "a factor of zero": (lambda m, x: m.linear(x * torch.arange(4.0)), FEATURES, "mul linear"),
}


def model_of(run):
    convolutions = {"valid": nn.Conv2d(3, 6, 3, groups=3), "same": nn.Conv2d(3, 4, 3, 2, 1, bias=False)}
    norm = nn.BatchNorm2d(3)
    norm.running_mean += MEAN.flatten()
    return Net(run, **convolutions, norm=norm, linear=nn.Linear(4, 3), matrix=torch.randn(90, 2))


@pytest.mark.parametrize("name", CASES)
def test_normalization_folds_exactly(name):
    run, x, expected = CASES[name]
    assert " ".join(calls(canonical(model_of(run), x, override_of=lambda _: None))) == expected


def test_weights_that_are_coarser_than_the_input_are_spared():
    run, x, _ = CASES["features"]
    module = canonical(model_of(run), x, precision_of=lambda _: Precision(16), override_of=lambda _: None)
    assert "conv" in calls(module)


def test_a_norm_with_an_override_of_its_own_stays():
    run, x, _ = CASES["a norm"]
    module = canonical(model_of(run), x, override_of=lambda node: module_of(node) == "norm" or None)
    assert calls(module) == ["conv", "conv"]
