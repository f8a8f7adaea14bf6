"""edgequant itself, through its public interface."""

import json
import pkgutil
from collections.abc import Iterator
from itertools import cycle, islice

import torch

import edgequant as eq
from benchmarks.job import Job
from edgequant import compile as compile_model

# What a compile would import on first use, by the start of the target's name.
EXIR = ("executorch.exir", "executorch.runtime", "executorch.kernels.quantized")
TOSA = ("tosa_serializer", "tosa_reference_model")
LATE_IMPORTS = {
    "": ("ai_edge_litert.interpreter", "ai_edge_litert.schema_py_generated"),
    "tflite-micro": ("tflite_micro",),
    "tosa": TOSA,
    "ethos-u": (*TOSA, *EXIR),
    "xnnpack": (*EXIR, "executorch.backends.xnnpack.partition.xnnpack_partitioner"),
}
STREAMED_BATCH = 10


def build(
    job: Job,
    target: str,
    streamed: int | None = None,
    budget: dict | None = None,
    pixels: dict | None = None,
    **options: str,
) -> None:
    """Leaves the saved build, and the report's figures in figures.json."""
    workload = job.workload()
    calibration = _stream(workload.calibration, streamed) if streamed else workload.calibration
    limits = {"budget": eq.Budget(**budget)} if budget else {}
    camera = {"pixels": eq.Pixels(**pixels)} if pixels else {}
    with job.measured(*late_imports(target)):
        result = compile_model(workload.model, calibration, target, **limits, **camera, **options)
        result.save(job.folder)
    (job.folder / "figures.json").write_text(json.dumps(result.report.to_dict()))


def late_imports(target: str) -> list[str]:
    own = [module.name for module in pkgutil.iter_modules(eq.__path__, "edgequant.") if module.ispkg]
    return own + [name for prefix, names in LATE_IMPORTS.items() if target.startswith(prefix) for name in names]


def _stream(samples: torch.Tensor, count: int) -> Iterator[torch.Tensor]:
    """The samples over and over, each batch in new memory, so that a compiler that keeps them pays for it."""
    return (batch.clone() for batch in islice(cycle(samples.split(STREAMED_BATCH)), count // STREAMED_BATCH))
