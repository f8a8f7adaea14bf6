"""Peak memory of a compile for `litert`, as the number of streamed calibration samples grows.

The figure is the whole process's resident set, with PyTorch and the model. The stream repeats the calibration photos.
"""

from collections.abc import Iterator
from itertools import product

from benchmarks.case import Case
from benchmarks.results import Row

WORKLOADS = ("resnet18",)


def run(case: Case) -> Iterator[Row]:
    for effort, samples in product(("fast", "default"), (100, 1000)):
        built = case.ours("litert", effort=effort, streamed=samples)
        yield "Streamed calibration", {"Effort": effort, "Samples": samples} | built.cost
