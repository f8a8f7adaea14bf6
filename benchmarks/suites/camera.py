"""A file that takes the camera's bytes, beside one that firmware must normalize for.

Both have uint8 ports, and are built at effort "fast". Cycles are Vela's estimates; nothing ran on an NPU.
"""

import json
from collections.abc import Iterator

import torch

from benchmarks import measures
from benchmarks.case import Case
from benchmarks.results import Row
from benchmarks.runners import Runner
from benchmarks.workloads import HALF, IMAGENET

NORMALIZATIONS = {"resnet18": IMAGENET, "efficientnet_lite0": HALF}
WORKLOADS = tuple(NORMALIZATIONS)


def run(case: Case) -> Iterator[Row]:
    mean, std = NORMALIZATIONS[case.name]
    values = case.workload.evaluation.inputs
    pixels = (values * torch.tensor(std)[:, None, None]).add_(torch.tensor(mean)[:, None, None]).mul_(255).round_()
    raw = {"pixels": {"mean": mean, "std": std, "raw": True}}
    for name, inputs, options in (("Normalized", values, {}), ("Camera bytes", pixels, raw)):
        folder = case.ours(measures.NPU, effort="fast", io="uint8", **options).folder
        npu = json.loads((folder / "figures.json").read_text())["npu"]
        costs = {"Cycles": npu["cycles"], "SRAM KiB": npu["sram_kib"], "On the CPU": len(npu["cpu_operators"])}
        accuracy = measures.accuracy(case.workload, Runner(folder, "tflite").over(inputs))
        yield f"On {measures.NPU}", {"Input": name} | accuracy | costs
