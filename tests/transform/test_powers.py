"""Signal front ends: magnitudes and logarithms of powers keep quiet signals beside loud ones."""

import pytest
import torch
import torch.nn.functional as F
from models import Net
from torch import nn

import edgequant as eq
from edgequant._verify.quality import sqnr_db

BANK = (1 - (torch.arange(17.0) - torch.linspace(2, 14, 5)[:, None]).abs() / 2.5).clamp(min=0)


def sounds(count, seed, quietest=-2.0):
    """16-bit PCM, at levels up to 40 dB apart."""
    torch.manual_seed(seed)
    return (
        torch.randn(count, 96) * 0.2 * torch.logspace(quietest, 0, count)[torch.randperm(count), None] * 2**15
    ).round() / 2**15


def spectrum(x):
    return torch.stft(x, 32, 16, window=torch.hann_window(32), return_complex=True)


def front_ends(_, x):
    z = spectrum(x)
    power = z.real**2 + z.imag**2
    return {
        "magnitude": z.abs(),
        "stacked": torch.view_as_real(z).pow(2).sum(-1).add(1e-9).sqrt(),
        "compressed": power**0.25,
        "log_mel": (BANK @ power + 1e-6).log(),
        "decibels": 10 * (power.transpose(1, 2) @ BANK.T).clamp(min=1e-6).log10(),
        "of_magnitudes": (BANK @ z.abs() + 1e-3).log2(),
        "energy": x.pow(2).mean(-1).add(1e-8).log(),
        "filtered": torch.fft.irfft(torch.fft.rfft(x[:, :32]) * torch.linspace(0, 1, 17) * 1j),
    }


@pytest.mark.parametrize(
    "target",
    [
        "tflite-micro",
        *(pytest.param(t, marks=pytest.mark.exhaustive) for t in ("litert", "c", "ethos-u55-128", "xnnpack")),
    ],
)
def test_quiet_signals_keep_their_precision(target):
    model, quiet = Net(front_ends), sounds(16, 1, 0.0) / 50
    options = {"io": "float"} if target == "xnnpack" else {"precision": "a16w8"}
    build = eq.compile(model, sounds(64, 0), target, effort="fast", **options)
    got = build(quiet)
    kept = {name: sqnr_db(y.numpy(), got[name].numpy()) for name, y in model(quiet).items()}
    assert {name: db for name, db in kept.items() if db < 30 and (name != "filtered" or target != "xnnpack")} == {}


def test_the_file_takes_raw_pcm_at_the_default_precision_and_says_why():
    model = Net(lambda net, x: net.fc((spectrum(x).abs() ** 2 + 1e-6).log().flatten(1)), fc=nn.Linear(17 * 7, 4))
    build = eq.compile(model, sounds(64, 0), effort="fast")
    given, result = build.report.interface
    assert (given.dtype, given.scale, result.dtype) == ("int16", 2**-15, "int8")
    assert build.report.sqnr_db > 28 and "front end spans more than 8 bits" in " ".join(build.report.notes)


def test_a_norm_is_no_front_end():
    model = Net(lambda _, x: x / (x * x).sum(-1, keepdim=True).sqrt())
    assert eq.compile(model, torch.randn(32, 16), effort="fast").report.interface[0].dtype == "int8"


@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
def test_a_16_bit_logarithm_is_right_near_zero(target):
    x = torch.exp(-7 * torch.rand(64, 256, generator=torch.Generator().manual_seed(0)))
    assert eq.compile(Net(lambda _, x: x.log()), x, target, precision="a16w8", effort="fast").report.sqnr_db > 52


def test_reflection_is_one_operator():
    build = eq.compile(Net(lambda _, x: F.pad(x, (3, 2, 1, 4), "reflect")), torch.randn(32, 2, 6, 5), effort="fast")
    assert build.report.operators == {"MIRROR_PAD": 1}


def test_a_complex_result_is_refused():
    with pytest.raises(eq.Error, match="its result is complex"):
        eq.compile(Net(lambda _, x: spectrum(x)), sounds(16, 0))
