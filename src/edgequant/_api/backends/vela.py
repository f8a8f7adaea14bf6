"""Vela's compilation of the TFLite file for an Ethos-U, and its estimates."""

from dataclasses import asdict

from edgequant._errors import Error
from edgequant._formats.vela import compile_with_vela
from edgequant._report import CpuOperator, Npu

from .job import Draft, Job


def add(job: Job, draft: Draft) -> None:
    settings = job.target.vela
    if settings is None or "tflite" not in draft.files:
        raise Error(f"Target {job.target.name}: the vela format needs a [vela] table, and tflite before it in formats.")
    result = compile_with_vela(draft.files["tflite"][1], ".tflite", **asdict(settings))
    draft.add_file("vela", "model_vela.tflite", result.data)
    on_cpu = tuple(CpuOperator(*entry) for entry in result.cpu_operators)
    costs = result.cycles, result.inference_seconds * 1000, result.sram_kib, result.flash_kib
    system = settings.accelerator, settings.system_config, settings.memory_mode
    draft.update(npu=Npu(*system, *costs, result.npu_operators, on_cpu))
    draft.extend(notes=["model_vela.tflite runs only on the NPU, so it was not run; model.tflite, its source, was."])
