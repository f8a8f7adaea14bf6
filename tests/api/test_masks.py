"""Infinite and huge fills, wherever they come from and whatever reads them."""

import math

import pytest
import torch
import torch.nn.functional as F
from models import Net, sqnr, uniform
from torch import nn

import edgequant as eq

LEAST = torch.finfo(torch.float32).min


def seen():
    return (torch.arange(6) < torch.randint(2, 7, ()))[None]


def additive(fill):
    return lambda: torch.zeros(1, 1, 6).masked_fill(~seen(), fill)


def filled(y, mask, fill):
    return y.masked_fill(~mask[..., None], fill)


def attend(y, mask):
    return (y @ y.mT + mask).softmax(-1) @ y


CASES = {
    "input of -1e4": (attend, additive(-1e4)),
    "input of -inf": (attend, additive(-math.inf)),
    "input of the least float": (lambda y, mask: F.scaled_dot_product_attention(y, y, y, mask), additive(LEAST)),
    "input taken away": (lambda y, mask: (y @ y.mT - mask).softmax(-1) @ y, additive(1e9)),
    "ones and zeros, scaled": (lambda y, mask: attend(y, (1 - mask.float()) * LEAST), seen),
    "ones and zeros, logarithm": (lambda y, mask: attend(y, mask.float().log()), seen),
    "moved and scaled after": (lambda y, mask: (filled(y, mask, -1e9).mT / 0.5).softmax(-1), seen),
    "whole rows": (lambda y, mask: filled(y * 4, mask, -1e9).softmax(-1) * mask[..., None], seen),
    "maximum": (lambda y, mask: filled(y, mask, -math.inf).amax(1), seen),
    "minimum": (lambda y, mask: filled(y, mask, 1e9).min(1).values, seen),
    "logsumexp": (lambda y, mask: filled(y, mask, -1e9).logsumexp(1), seen),
    "log-softmax": (lambda y, mask: filled(y, mask, -1e9).log_softmax(1).exp(), seen),
    "padding of a max pool": (lambda y, _: F.max_pool1d(F.pad(y, (1, 1), value=-math.inf), 3), seen),
}


def prepared(function, draw):
    torch.manual_seed(0)
    model = Net(lambda m, x, mask: function(m.layer(x), mask), layer=nn.Linear(16, 8)).eval()
    return model, [(uniform(1, 6, 16), draw()) for _ in range(112)]


@pytest.mark.parametrize("target", ["litert", pytest.param("tosa", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", CASES)
def test_a_fill_takes_none_of_the_range(name, target):
    model, samples = prepared(*CASES[name])
    build = eq.compile(model, samples[:96], target, example_inputs=samples[0])
    assert sqnr(model, build, samples[96:])[0] > 28


@pytest.mark.parametrize("name", CASES)
def test_a_fill_takes_none_of_an_observers_range(name):
    model, samples = prepared(*CASES[name])
    observed = eq.prepare(eq.trace(model, samples[0]), eq.TOSAQuantizer("TOSA-1.0+INT"))
    for sample in samples[:48]:
        observed(*sample)
    assert sqnr(model, eq.convert(observed), samples[96:])[0] > 28


def test_a_fill_that_reaches_an_output_is_refused():
    model, samples = prepared(lambda y, mask: filled(y, mask, -1e9), seen)
    with pytest.raises(eq.Error, match=r"select in forward .* fills with -1e\+09"):
        eq.compile(model, samples, example_inputs=samples[0])
    with pytest.raises(eq.Error, match=r"select in forward .* fills with -1e\+09"):
        eq.prepare(eq.trace(model, samples[0]), eq.NeutronQuantizer())(*samples[0])


def test_a_nan_in_a_mask_is_named():
    model, samples = prepared(attend, additive(-math.inf))
    samples[5][1][0, 0, 0] = math.nan
    with pytest.raises(eq.Error, match="sample 5 has NaN"):
        eq.compile(model, samples, example_inputs=samples[0])


def test_scores_that_are_merely_far_apart_are_no_fills():
    torch.manual_seed(0)
    model, samples = Net(lambda _, x: x.amax(1) + x.argmax(1)), uniform(64, 4, 50, low=-5000, high=0)
    build = eq.compile(model, samples, precision="a16w8")
    assert sqnr(model, build, [(samples,)])[0] > 60
