"""Plain integers and masks of every width, which most kernels take in only some."""

import pytest
import torch
import torch.nn.functional as F
from models import Net

import edgequant as eq


def on_numbers(x):
    """Both of the first wrap around in a narrow type."""
    return x * 50, x - 3, x.clamp(2, 5), x > 3, torch.where(x > 3, x, 1), x.amax(1), (x.long() - 4).abs(), *moved(x)


def on_masks(x):
    return torch.where(x, x.flip(1), ~x.roll(1, 1)), x * 2, x.cumsum(1), *moved(x)


def moved(x):
    return torch.cat([x, x], 1)[:, 1::2], F.pad(x, (1, 2)), x.view(1, 2, 3).mT, x[..., None].expand(1, 6, 3), x.sum(1)


@pytest.mark.parametrize("target", [pytest.param("litert", marks=pytest.mark.exhaustive), "tflite-micro", "tosa"])
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.uint8,
        *(pytest.param(t, marks=pytest.mark.exhaustive) for t in (torch.int8, torch.int16)),
        torch.int64,
    ],
    ids=str,
)
def test_results_are_exact(dtype, target):
    torch.manual_seed(0)
    function = on_masks if dtype == torch.bool else on_numbers
    samples = torch.randint(2 if dtype == torch.bool else 8, (20, 1, 6)).to(dtype)
    build = eq.compile(Net(lambda _, x: function(x)), list(samples), target, example_inputs=samples[0])
    for x in samples[-4:]:
        assert [y.long().tolist() for y in build(x)] == [y.long().tolist() for y in function(x)]


@pytest.mark.parametrize("target", [pytest.param("litert", marks=pytest.mark.exhaustive), "tflite-micro", "tosa"])
def test_a_model_may_take_raw_pixels(target):
    torch.manual_seed(0)
    model = Net(lambda m, x: m.conv(x.permute(0, 3, 1, 2) / 255), conv=torch.nn.Conv2d(3, 4, 3))
    pixels = torch.randint(256, (32, 9, 12, 3), dtype=torch.uint8)
    assert eq.compile(model, pixels, target).report.sqnr_db > 38


@pytest.mark.parametrize("target", ["litert", *(pytest.param(t, marks=pytest.mark.exhaustive) for t in ("tosa", "c"))])
def test_whole_numbers_and_halves_round_as_in_torch(target):
    model, x = Net(lambda _, x: (x.floor(), x.ceil(), x.round(), x.trunc())), torch.arange(-5, 5, 0.5).expand(4, -1)
    assert all(map(torch.equal, eq.compile(model, x, target, effort="fast")(x), model(x)))
