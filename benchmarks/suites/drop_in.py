"""ExecuTorch's own flows with edgequant's quantizers: only the import differs.

The suites `xnnpack` and `ethos-u` run the same flows with ExecuTorch's quantizers. Each XNNPACK program runs in
ExecuTorch's runtime, on all evaluation inputs. No host runs an Ethos-U program, so its cycles are Vela's estimate.
"""

from collections.abc import Iterator

from benchmarks import manifest, measures
from benchmarks.case import Case
from benchmarks.results import Row
from benchmarks.runners import Runner

WORKLOADS = ("kws", "vww", "resnet18")


def run(case: Case) -> Iterator[Row]:
    built = case.build("benchmarks.tools.executorch:xnnpack", drop_in=True)
    accuracy = measures.accuracy(case.workload, Runner(built.folder, "pte").over(case.workload.evaluation.inputs))
    yield "XnnpackPartitioner", accuracy | measures.pte_contents(manifest.file(built.folder, "pte")) | built.cost

    built = case.build("benchmarks.tools.executorch:ethos_u", target=measures.NPU, drop_in=True)
    contents = measures.pte_contents(manifest.file(built.folder, "pte"))
    yield "EthosUPartitioner", measures.vela_summary(built.folder / "vela") | contents | built.cost
