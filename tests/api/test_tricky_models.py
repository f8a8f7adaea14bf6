"""Models of the kinds that break toolchains silently, with default options."""

import os

import pytest
from models import sqnr
from tricky_models import CASES

import edgequant as eq

BOTH = 'extends = "tflite-micro"\nformats = ["tflite", "tosa"]\ntosa = "TOSA-1.0+INT+int16+int4"\n'


@pytest.mark.parametrize("target", ["litert", "tflite-micro", "tosa"] if os.environ.get("EXHAUSTIVE") else ["both"])
@pytest.mark.parametrize("name", CASES)
def test_reaches_its_floor_fully_integer(name, target, tmp_path):
    """One build for both formats is checked in LiteRT, in TFLite Micro and in the TOSA reference model."""
    (tmp_path / "both.toml").write_text(BOTH)
    model, calibration, fresh = CASES[name].build()
    build = eq.compile(model, calibration, tmp_path / "both.toml" if target == "both" else target)
    assert not build.report.float_operators and (target != "both" or len(build.report.checks) == 4)
    assert min(sqnr(model, build, fresh)) >= CASES[name].floor_db
