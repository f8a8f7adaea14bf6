"""Real architectures at `effort="fast"`: their `litert` files beside litert-torch's, and cycles on `ethos-u85-256`.

Where the default widens some tensors to 16 bits, the file with nothing widened is measured too. Latency is that of
LiteRT's default delegate, and cycles are Vela's estimates.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn

import edgequant as eq
from benchmarks import architectures, manifest, measures, text
from benchmarks.case import PEER_PYTHON, Built, Case
from benchmarks.job import Job
from benchmarks.results import Row
from benchmarks.runners import Runner
from benchmarks.tools.edgequant import late_imports

WORKLOADS = (*architectures.NAMES, "depth")
DEPTHS = (20, 200)
SETTINGS = {"default": {}, "narrow": {"overrides": {"*": "a8w8"}}}
NPU, ROUNDS = "ethos-u85-256", 50


def run(case: Case) -> Iterator[Row]:
    if case.name == "depth":
        for blocks in DEPTHS:
            yield "Time against depth", {"Blocks": blocks} | case.build(f"{__name__}:deep", blocks=blocks).cost
        return

    def ours(target: str, setting: str) -> Built:
        return case.build(f"{__name__}:build", target=target, setting=setting)

    builds = {"default": ours("litert", "default")}
    if measures.tflite_contents(manifest.file(builds["default"].folder, "tflite"))["16-bit tensors"]:
        builds["narrow"] = ours("litert", "narrow")
    peer = case.peer("benchmarks.tools.litert_torch:architecture", PEER_PYTHON).folder
    folders = {name: built.folder for name, built in builds.items()} | {"litert-torch": peer, "float": peer / "float"}
    runners = {name: Runner(folder, "tflite") for name, folder in folders.items()}
    first = [samples[:1] for samples in architectures.load(case.name, case.data)[1]]
    latencies = measures.latencies(runners, *first, rounds=ROUNDS)
    for name, folder in folders.items():
        yield "In LiteRT", {"File": name} | latencies[name] | measures.tflite_contents(manifest.file(folder, "tflite"))
    for setting, built in builds.items():
        npu = eq.load(ours(NPU, setting).folder).report.npu
        yield f"On {NPU}", {"Setting": setting, "Cycles": npu.cycles, "On the CPU": len(npu.cpu_operators)}
        yield "Model to `litert` file", {"Setting": setting} | built.cost
    if case.name == "minilm":
        model, inputs = architectures.minilm(case.data, text.EVALUATION)
        for setting, built in builds.items():
            with torch.no_grad():
                cosine = F.cosine_similarity(model(*inputs), eq.load(built.folder)(*inputs)).mean()
            yield "MiniLM", {"Setting": setting, "Mean cosine to float": f"{cosine:.4f}"}


def build(job: Job, target: str, setting: str) -> None:
    model, inputs = architectures.load(job.name, job.data)
    with job.measured(*late_imports(target)):
        eq.compile(model, [inputs], target, effort="fast", **SETTINGS[setting]).save(job.folder)


def deep(job: Job, blocks: int) -> None:
    torch.manual_seed(0)
    model, data = nn.Sequential(*(_Block() for _ in range(blocks))).eval(), torch.randn(16, 8, 16, 16)
    with job.measured(*late_imports("litert")):
        eq.compile(model, data, effort="fast").save(job.folder)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x)
