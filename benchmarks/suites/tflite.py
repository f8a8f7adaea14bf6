"""Full-integer TFLite files: edgequant at effort "fast" beside litert-torch 0.10.0 and MLPerf Tiny's own files.

litert-torch has a channels-last input and ai-edge-quantizer's static int8 recipe. Accuracy, on all evaluation inputs,
and latency are those of LiteRT's default delegate. Cycles are Vela's estimates; nothing ran on an NPU.
"""

from collections.abc import Iterator

from benchmarks import manifest, measures, workloads
from benchmarks.case import PEER_PYTHON, Case
from benchmarks.results import Row
from benchmarks.runners import Runner

WORKLOADS = tuple(workloads.WORKLOADS)
MLPERF_TINY = ("kws", "vww")


def run(case: Case) -> Iterator[Row]:
    peer = case.peer("benchmarks.tools.litert_torch:build", PEER_PYTHON)
    builds = {"edgequant": case.ours("litert", effort="fast"), "litert-torch": peer}
    runners = {tool: Runner(built.folder, "tflite") for tool, built in builds.items()}
    inputs = case.workload.evaluation.inputs
    latencies = measures.latencies(runners, inputs[:1])
    for tool, built in builds.items():
        accuracy = measures.accuracy(case.workload, runners[tool].over(inputs))
        contents = measures.tflite_contents(manifest.file(built.folder, "tflite"))
        yield "Model to file", {"Tool": tool} | built.cost
        yield "In LiteRT", {"Tool": tool} | latencies[tool] | accuracy
        yield "What the files hold", {"Tool": tool} | contents

    rivals = {"litert-torch": manifest.file(peer.folder, "tflite")}
    if case.name in MLPERF_TINY:
        rivals["MLPerf Tiny"] = case.data / f"mlperf_tiny/{case.name}_reference_int8.tflite"

    ours = manifest.file(case.ours(measures.NPU, effort="fast").folder, "tflite")
    for tool, path in ({"edgequant": ours} | rivals).items():
        yield f"Vela's estimates on {measures.NPU}", {"Tool": tool} | measures.vela(path)

    if case.name in MLPERF_TINY:
        ours = manifest.file(case.ours("tflite-micro", effort="fast").folder, "tflite")
        for tool, path in ({"edgequant": ours} | rivals).items():
            yield "In TFLite Micro", {"Tool": tool} | measures.micro_arena(path)
