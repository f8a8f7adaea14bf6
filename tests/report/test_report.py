import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape
from pathlib import Path

import pytest
import torch
from models import small_cnn

import edgequant as eq
from edgequant._report import (
    Check,
    CpuOperator,
    Goal,
    Layer,
    LayerCost,
    Npu,
    OutputQuality,
    Placement,
    Port,
    Report,
)

NAME = """</title><img src=x onerror="alert(1)"><b id='injected'>&amp;"""
REPORT = Report(
    target=NAME,
    precision="a8w8",
    effort="default",
    measured_in=NAME,
    outputs=(OutputQuality(NAME, 31.5, 0.98), OutputQuality("other", 40.0)),
    checks=(Check(NAME, NAME, 3, 1), Check("model.pte", "ExecuTorch", 1, None, 55.0)),
    file_bytes={NAME: 2048},
    operators={NAME: 2},
    float_operators=(NAME,),
    undelegated=(NAME,),
    npu=Npu(NAME, NAME, NAME, 4000, 0.1, 10.0, 20.0, 1, (CpuOperator(NAME, NAME, NAME),)),
    placement=(Placement("body", "conv", "npu"), Placement(NAME, NAME, "cpu", "its stride is 4")),
    layer_costs=(LayerCost("body", 1000), LayerCost(NAME, 3000)),
    layers=(Layer("body", "conv", "a8w8", "default", 900, 0.1, 0.1), Layer(NAME, NAME, "a8w4", NAME, 300, 0.6, 0.2)),
    interface=(Port("input", NAME * 9, "int8", (1, 4, 4, 3), (0, 2, 3, 1), 0.5, -3),),
    goals=(Goal("cycles", 5000, 4000),),
    warnings=(NAME,),
    advice=(NAME,),
    notes=(NAME,),
)
# The page allows no script, so a page around it does the measuring.
FRAME = """<iframe src="report.html" width="{width}" height="800"></iframe><pre></pre><script>
onload = () => {{
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({{
    headings: all("h1, h2").sort((a, b) => a.offsetTop - b.offsetTop).map(heading => heading.textContent),
    bars: all(".bar").map(bar => [bar.firstChild.textContent, [...bar.querySelectorAll("i")].map(
      piece => piece.getBoundingClientRect().width / piece.parentNode.getBoundingClientRect().width)]),
    foreign: all("img, script, link, [src], [href], [onerror], #injected").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  }});
}};
</script>"""


@pytest.mark.parametrize("width", [1100, 380])
def test_the_page_in_a_browser(tmp_path, width):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    (tmp_path / "report.html").write_text(REPORT.pages()["report.html"], encoding="utf-8")
    (tmp_path / "frame.html").write_text(FRAME.format(width=width))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run([*command, (tmp_path / "frame.html").as_uri()], capture_output=True, text=True, timeout=180)
    found = re.search(r"<pre>(.+)</pre>", done.stdout)
    assert found, done.stderr[-2000:]
    seen = json.loads(unescape(found[1]))
    assert seen["headings"][:6] == [
        *("1 warning to read before you deploy", "What to try", "Error by layer"),
        *("Cost by layer", "Placement", "Interface"),
    ]
    assert seen["foreign"] == seen["overflow"] == 0
    expected = [
        *((f"{NAME} · {NAME} · a8w4", [0.75, 0.25]), ("body · conv · a8w8", [0.125, 0.125])),
        *((NAME, [1]), ("body", [1 / 3]), ("body", [1]), (NAME, [1 / 3]), ("NPU", [0.5]), ("CPU", [0.5])),
    ]
    assert seen["bars"] == [[label, pytest.approx(lengths, abs=0.01)] for label, lengths in expected]


def test_names_are_escaped_and_nothing_is_loaded():
    page = REPORT.pages()["report.html"]
    assert "<img" not in page and "id='injected'" not in page and page.count("</title>") == 1
    assert not re.search(r"<script|<link|url\(|@import|https?:", page)


def test_the_verdict_claims_only_what_was_done():
    def verdict(**changes):
        return re.search(r"<h1.*?>(.*?)</h1>", replace(REPORT, warnings=(), **changes).pages()["report.html"])[1]

    assert verdict() == "Verified, and within the budget" and verdict(goals=()) == "Verified, with no warnings"
    assert verdict(measured_in=None) == "Built, but not run"
    assert "not run; simulated" in str(replace(REPORT, measured_in=None))


def test_the_text_gives_each_finding():
    text = str(replace(REPORT, npu=None))
    assert "Budget     cycles 4,000, for at most 5,000" in text and "on the CPU: its stride is 4" in text
    assert "20%  body (conv, a8w8): weights 10%, activations 10%" in text
    assert "int8 [1, 4, 4, 3], the model's axes [0, 2, 3, 1], scale 0.5, zero point -3" in text
    assert "model.pte in ExecuTorch: 1 output, 55.0 dB from the simulation" in text


def test_every_field_survives_json():
    assert Report.from_dict(json.loads(json.dumps(REPORT.to_dict()))) == REPORT


def test_a_saved_build_has_its_page_and_an_old_one_gets_one(tmp_path):
    eq.compile(small_cnn(), torch.randn(32, 3, 12, 10)).save(tmp_path / "new")
    page = (tmp_path / "new" / "report.html").read_text(encoding="utf-8")
    (port,) = json.loads((tmp_path / "new" / "manifest.json").read_text())["inputs"]
    assert f"<td>{port['scale']:.8g}</td>" in page and "7 · linear · a8w8" in page
    eq.load(Path(__file__).parents[1] / "stored" / "build_version_1").save(tmp_path / "old")
    assert "44.0 dB" in (tmp_path / "old" / "report.html").read_text(encoding="utf-8")
