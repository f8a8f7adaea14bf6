"""Ethos-U builds beside ExecuTorch's own flow, and TOSA files in Arm's reference model.

edgequant's seconds cover all of its files and their verification, which for resnet18 leaves out the TOSA file's;
ExecuTorch's cover its `.pte`. Cycles are Vela's estimates for each `.pte`'s command stream; nothing ran on an NPU.
"""

import json
from collections.abc import Iterator

from benchmarks import manifest, measures, workloads
from benchmarks.case import Built, Case
from benchmarks.measures import NPU
from benchmarks.results import Row
from benchmarks.runners import Runner

WORKLOADS = tuple(workloads.WORKLOADS)
LARGER_NPU = "ethos-u85-256"
# The reference model is too slow for the larger workloads, or for every input.
TOSA_WORKLOADS = ("kws", "vww")
TOSA_INPUTS = 100


def run(case: Case) -> Iterator[Row]:
    speed = f"Model to files on {NPU}"
    peer = case.peer("benchmarks.tools.executorch:ethos_u", target=NPU)
    cycles = measures.vela_summary(peer.folder / "vela")["Cycles"]
    yield speed, {"Tool": "ExecuTorch", "Cycles": cycles} | peer.cost
    yield _placement("ExecuTorch", NPU, peer)

    # At this effort the .pte holds the very command stream that the report's cycles are for.
    built = case.ours(NPU, effort="fast")
    cycles = json.loads((built.folder / "figures.json").read_text())["npu"]["cycles"]
    yield speed, {"Tool": "edgequant, fast", "Cycles": round(cycles)} | built.cost
    yield speed, {"Tool": "edgequant, default"} | case.ours(NPU, effort="default").cost
    yield _placement("edgequant", NPU, built)
    yield _placement("edgequant", LARGER_NPU, case.ours(LARGER_NPU, effort="fast"))

    if case.name in TOSA_WORKLOADS:
        for precision in ("a8w8", "a16w8"):
            runner = Runner(case.ours("tosa", effort="fast", precision=precision).folder, "tosa")
            accuracy = measures.accuracy(case.workload, runner.over(case.workload.evaluation.inputs[:TOSA_INPUTS]))
            yield (
                f'TOSA reference model, effort "fast", first {TOSA_INPUTS} inputs',
                {"Precision": precision} | accuracy,
            )


def _placement(tool: str, target: str, built: Built) -> Row:
    contents = measures.pte_contents(manifest.file(built.folder, "pte"))
    return "What each `.pte` holds", {"Tool": tool, "Target": target} | contents
