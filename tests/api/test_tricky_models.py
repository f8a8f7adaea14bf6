"""Models of the kinds that break toolchains silently, with default options."""

import pytest
from models import sqnr
from tricky_models import CASES

import edgequant as eq


@pytest.mark.parametrize("target", ["litert", "tflite-micro", "tosa"])
@pytest.mark.parametrize("name", CASES)
def test_reaches_its_floor_fully_integer(name, target):
    model, calibration, fresh = CASES[name].build()
    build = eq.compile(model, calibration, target)
    assert not build.report.float_operators
    assert min(sqnr(model, build, fresh)) >= CASES[name].floor_db
