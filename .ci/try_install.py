"""What check_install.py runs in the new environment: the command line, and a model through each back end."""

import json
import re
import subprocess
import sys
from importlib import metadata

import torch
from torch import nn

import edgequant as eq

TARGETS = ("litert", "tflite-micro", "tosa", "ethos-u55-128", "neutron", "xnnpack", "cadence", "c")


def command(*words: str) -> str:
    return subprocess.check_output([sys.executable, "-I", "-m", "edgequant", *words], text=True)


names = {re.split(r"[^\w-]", requirement)[0] for requirement in metadata.requires("edgequant")}
installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()}
print(", ".join(f"{name} {installed[name]}" for name in sorted(names & set(installed))), flush=True)

assert "--calibration" in command("compile", "--help")
assert json.loads(command("demo", "--json"))["int8_accuracy"] > 0.9

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).eval()
samples = torch.rand(40, 3, 8, 8)
for target in TARGETS:
    eq.compile(model, samples, target).save(target)
    build, expected = eq.load(target), model(samples).detach()
    sqnr_db = build.report.sqnr_db
    if runtime := build.report.measured_in:
        sqnr_db = 20 * torch.log10(expected.norm() / (build(samples) - expected).norm())
    print(f"{target}: {', '.join(build.files)}; {sqnr_db:.1f} dB in {runtime or 'simulation'}", flush=True)
    assert sqnr_db > 25
