"""What a release offered or stored keeps working. Never write the files in tests/stored again."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import small_cnn
from public_interface import lines

import edgequant as eq

STORED = Path(__file__).parents[1] / "stored"
SAMPLES = torch.randn(8, 3, 12, 10, generator=torch.Generator().manual_seed(0))


def test_every_released_name_parameter_and_flag_is_still_there():
    assert set((STORED / "interface_0.1.txt").read_text().splitlines()) - set(lines()) == set()


def test_nothing_becomes_public_by_accident():
    """To add to the interface: python tests/public_interface.py > tests/public_interface.txt"""
    assert lines() == (STORED.parent / "public_interface.txt").read_text().splitlines()


def test_a_recipe_of_format_1_gives_its_precisions():
    report = eq.compile(small_cnn(), SAMPLES, effort="fast", recipe=STORED / "recipe_version_1.toml").report
    precisions = {layer.module: layer.precision for layer in report.layers}
    assert precisions == {"0": "a8w6", "3": "a8w5", "4": "float", "5": "float", "6": "a8w5", "7": "a16w8"}


def test_a_target_file_of_format_1_keeps_its_meaning():
    report = eq.compile(small_cnn(), SAMPLES, STORED / "target_version_1.toml", effort="fast").report
    assert report.target == "stored board" and list(report.file_bytes) == ["model.tflite", "model.tosa"]
    with pytest.raises(eq.Error, match="It runs a8w8, a8w4"):
        eq.compile(small_cnn(), SAMPLES, STORED / "target_version_1.toml", precision="a16w8")


def test_a_type_checker_sees_the_interface(tmp_path):
    """Imports that are skipped become Any, which spares reading torch."""
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\n[mypy-edgequant,edgequant._api.*,edgequant._build.*]\nfollow_imports = silent"
    )
    program = "import edgequant as eq\neq.load('build').save(3)\neq.compile(1, 2, efort='fast')\neq.compil"
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    for fault in ('"save" of "Build" has incompatible type', 'keyword argument "efort"', 'no attribute "compil"'):
        assert fault in checked.stdout
