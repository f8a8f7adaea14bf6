"""Precisions searched layer by layer, to meet a budget on the NPU.

Accuracy is that of the TFLite file in LiteRT's default delegate, on all evaluation inputs. Cycles and flash are
Vela's estimates, from a run of its own on that file.
"""

from collections.abc import Iterator

from benchmarks import manifest, measures
from benchmarks.case import Case
from benchmarks.measures import NPU
from benchmarks.results import Row
from benchmarks.runners import Runner

BUDGETS = {"kws": {"flash_kib": 19}, "efficientnet_lite0": {"flash_kib": 2900, "cycles": 8_600_000}}
WORKLOADS = tuple(BUDGETS)


def run(case: Case) -> Iterator[Row]:
    budget = BUDGETS[case.name]
    built = case.ours(NPU, budget=budget)
    limits = {"Budget": ", ".join(f"{name}={limit:,}" for name, limit in budget.items())}
    costs = measures.vela(manifest.file(built.folder, "tflite"))
    outputs = Runner(built.folder, "tflite").over(case.workload.evaluation.inputs)
    yield f"Within a budget, on {NPU}", limits | costs | measures.accuracy(case.workload, outputs) | built.cost
