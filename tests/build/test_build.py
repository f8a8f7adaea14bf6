import copy
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import edgequant as eq
from edgequant._build.build import manifest_of
from edgequant._build.manifest import checksum

VERSION_1 = Path(__file__).parents[1] / "stored" / "build_version_1"


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, input, extras):
        features = self.conv(input)
        return {"features": features, "rest": (extras["a"] - extras["b"], None)}


@pytest.fixture(scope="module")
def compiled():
    torch.manual_seed(0)
    model, arguments = Nested(), (torch.rand(16, 3, 6, 5), {"a": torch.rand(16, 7), "b": torch.rand(16, 7)})
    return model, arguments, eq.compile(model, [arguments], effort="fast")


def test_a_build_is_called_as_its_model_is(compiled):
    model, (image, extras), build = compiled
    expected = model(image, extras)
    for result in (build(image, extras), build(extras={"b": extras["b"], "a": extras["a"]}, input=image.numpy())):
        assert result["rest"][1] is None
        torch.testing.assert_close(result["features"], expected["features"], atol=0.02, rtol=0)
        torch.testing.assert_close(result["rest"][0], expected["rest"][0], atol=0.02, rtol=0)


def test_a_saved_build_loads_as_it_was_and_saves_the_same_bytes(compiled, tmp_path):
    _, arguments, build = compiled
    build.save(tmp_path / "first")
    loaded = eq.load(tmp_path / "first")
    assert loaded.files == build.files and str(loaded.report) == str(build.report)
    assert torch.equal(loaded(*arguments)["features"], build(*arguments)["features"])
    copy.deepcopy(loaded).save(tmp_path / "second")
    for path in (tmp_path / "first").iterdir():
        assert path.read_bytes() == (tmp_path / "second" / path.name).read_bytes()


def test_a_build_survives_a_checkout_that_changes_line_ends(compiled, tmp_path):
    compiled[2].save(tmp_path)
    for path in tmp_path.iterdir():
        if b"\0" not in (content := path.read_bytes()):
            path.write_bytes(content.replace(b"\n", b"\r\n"))
    assert eq.load(tmp_path).files == compiled[2].files


def test_bytes_for_a_build_that_takes_0_to_1_are_questioned(compiled):
    _, (image, extras), build = compiled
    with pytest.warns(UserWarning, match="uint8 values far outside"):
        build.eval()((image * 255).byte(), extras)


def test_the_files_are_read_only(compiled):
    with pytest.raises(TypeError):
        compiled[2].files["tflite"] = b""


def test_threads_can_share_a_build(compiled):
    _, (image, extras), build = compiled
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: build(image * n / 8, extras)["features"], range(8)))
    assert all(torch.equal(result, build(image * n / 8, extras)["features"]) for n, result in enumerate(results))


def test_a_build_without_a_runtime_says_so(compiled):
    _, arguments, build = compiled
    with pytest.raises(eq.Error, match="No runtime on a host"):
        eq.Build(replace(manifest_of(build), runtime=None), build.files, build.report, None)(*arguments)


def test_a_build_of_format_version_1_always_opens():
    """Never write this folder again: it stands for the builds that users have."""
    result = eq.load(VERSION_1)(torch.tensor([[0.5, -1.0, 0.25]]))
    np.testing.assert_allclose(result, [[0.5 - 1.0 + 0.25, 0.5 + 1.0]], atol=0.05)


def test_loading_needs_no_torch():
    script = (
        f"import sys, edgequant; print(edgequant.load({str(VERSION_1)!r}).report); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize("report", [b"{", b"[]", b"{}"])
def test_a_report_that_is_not_one_is_an_error(tmp_path, report):
    folder = shutil.copytree(VERSION_1, tmp_path / "build")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["checksums"]["report.json"] = checksum(report)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "report.json").write_bytes(report)
    with pytest.raises(eq.Error, match=r"report\.json is not a valid report"):
        eq.load(folder)
