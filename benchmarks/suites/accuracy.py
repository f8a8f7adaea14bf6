"""Accuracy recovery at 8 bits and at 4 bits, beside NNCF's `quantize_pt2e`.

edgequant's figures are those of its TFLite files in LiteRT's default delegate, on all evaluation inputs. NNCF writes
no such file: its figures are simulated in PyTorch, with histogram ranges and torchao's X86InductorQuantizer, which
favours it by leaving some tensors in float, the outputs among them. Cycles and flash are Vela's estimates.
"""

from collections.abc import Iterator

import torch

from benchmarks import manifest, measures
from benchmarks.case import Built, Case
from benchmarks.measures import NPU
from benchmarks.results import Row
from benchmarks.runners import Runner

WORKLOADS = ("kws", "vww", "resnet18", "efficientnet_lite0")


def run(case: Case) -> Iterator[Row]:
    peer = case.peer("benchmarks.tools.nncf:simulate")
    simulated = measures.accuracy(case.workload, torch.load(peer.folder / "outputs.pt"))
    yield "a8w8", {"Tool": "NNCF, simulated"} | simulated | peer.cost
    yield "a8w8", {"Tool": "edgequant, `litert`"} | _figures(case, case.ours("litert", effort="default"))

    for effort in ("default", "best"):
        built = case.ours(NPU, effort=effort, precision="a8w4")
        costs = measures.vela(manifest.file(built.folder, "tflite"))
        yield f"a8w4 in every layer, on {NPU}", {"Effort": effort} | costs | _figures(case, built)


def _figures(case: Case, built: Built) -> dict:
    outputs = Runner(built.folder, "tflite").over(case.workload.evaluation.inputs)
    return measures.accuracy(case.workload, outputs) | built.cost
