"""Models of the kinds that break toolchains silently, with default options."""

import pytest
from models import sqnr
from tricky_models import CASES

import edgequant as eq

BOTH = 'extends = "tflite-micro"\nformats = ["tflite", "tosa"]\ntosa = "TOSA-1.0+INT+int16+int4"\n'


# In CI every model runs in LiteRT, and every fifth in the other runtimes too.
PAIRS = [
    pytest.param(
        name, target, marks=() if target == ("both" if index % 5 == 0 else "litert") else pytest.mark.exhaustive
    )
    for index, name in enumerate(CASES)
    for target in ("litert", "both", "tosa")
]


@pytest.mark.parametrize(("name", "target"), PAIRS)
def test_reaches_its_floor_fully_integer(name, target, tmp_path):
    """One build for both formats is checked in LiteRT, in TFLite Micro and in the TOSA reference model."""
    (tmp_path / "both.toml").write_text(BOTH)
    model, calibration, fresh = CASES[name].build()
    build = eq.compile(model, calibration, tmp_path / "both.toml" if target == "both" else target)
    assert not build.report.float_operators and (target != "both" or len(build.report.checks) == 4)
    assert min(sqnr(model, build, fresh)) >= CASES[name].floor_db
