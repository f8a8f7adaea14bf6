"""Budgets on cycles that bits alone cannot meet, and training from the build.

Accuracy is that of the TFLite file in LiteRT's default delegate. Cycles are Vela's estimates, from the build's report.
kws is trained on the first 500 evaluation inputs without their labels, and scored on the other 400.
"""

from collections.abc import Iterator

import edgequant as eq
from benchmarks import measures
from benchmarks.case import Case
from benchmarks.results import Row
from benchmarks.runners import Runner

CYCLES = {
    "kws": ("ethos-u55-128", 76_000),
    "resnet18": ("ethos-u85-256", 7_200_000),
    "efficientnet_lite0": ("ethos-u85-256", 3_400_000),
}
WORKLOADS = tuple(CYCLES)
TRAINED_ON = 500


def run(case: Case) -> Iterator[Row]:
    (target, cycles), workload = CYCLES[case.name], case.workload
    inputs, labels = workload.evaluation.inputs, workload.evaluation.labels
    built = case.ours(target, budget={"cycles": cycles})
    [chosen] = (each for each in eq.load(built.folder).report.candidates if each.is_chosen)
    columns = {"Target": target, "Limit": cycles, "Cycles": round(chosen.cycles), "Means": chosen.means}
    yield "Within a budget", columns | measures.accuracy(workload, Runner(built.folder, "tflite").over(inputs))
    for training in (None, eq.Training(inputs[:TRAINED_ON])) if case.name == "kws" else ():
        build = eq.compile(workload.model, workload.calibration, precision="a8w2", training=training)
        hits = build(inputs[TRAINED_ON:]).argmax(1) == labels[TRAINED_ON:]
        yield "At a8w2", {"Trained": "yes" if training else "no", "Top-1 %": 100 * float(hits.double().mean())}
