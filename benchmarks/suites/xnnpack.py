"""Static int8 XNNPACK programs: edgequant at effort "fast" beside ExecuTorch's own flow with per-channel weights.

Each `.pte` runs in ExecuTorch's runtime, on all evaluation inputs. ExecuTorch's takes and gives floats, so edgequant's
is measured that way too.
"""

from collections.abc import Iterator

from benchmarks import manifest, measures, workloads
from benchmarks.case import Case
from benchmarks.results import Row
from benchmarks.runners import Runner

WORKLOADS = tuple(workloads.WORKLOADS)


def run(case: Case) -> Iterator[Row]:
    builds = {
        "ExecuTorch": case.peer("benchmarks.tools.executorch:xnnpack"),
        "edgequant": case.ours("xnnpack", effort="fast"),
        "edgequant, float IO": case.ours("xnnpack", effort="fast", io="float"),
    }
    runners = {tool: Runner(built.folder, "pte") for tool, built in builds.items()}
    inputs = case.workload.evaluation.inputs
    latencies = measures.latencies(runners, inputs[:1])
    for tool, built in builds.items():
        accuracy = measures.accuracy(case.workload, runners[tool].over(inputs))
        yield "Model to file", {"Tool": tool} | built.cost
        yield "In ExecuTorch's runtime", {"Tool": tool} | latencies[tool] | accuracy
        yield "What each `.pte` holds", {"Tool": tool} | measures.pte_contents(manifest.file(built.folder, "pte"))
