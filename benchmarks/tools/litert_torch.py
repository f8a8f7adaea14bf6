"""litert-torch, then ai-edge-quantizer's static int8 recipe. Runs in litert-torch.txt's environment."""

from collections.abc import Sequence
from pathlib import Path

import litert_torch
import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe
from torch import nn

from benchmarks import architectures, manifest
from benchmarks.job import Job

CHANNELS_LAST = (0, 2, 3, 1)
LATE_IMPORTS = ("scipy.sparse.csgraph", "scipy.cluster.vq", "jaxlib.mlir.dialects.mhlo")


def build(job: Job) -> None:
    workload = job.workload()
    _convert(job, workload.model, [workload.calibration])


def architecture(job: Job) -> None:
    model, inputs = architectures.load(job.name, job.data)
    _convert(job, model, [x if x.is_floating_point() else x.int() for x in inputs])  # Its files take ids as int32.


def _convert(job: Job, model: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
    """The float file is left in the folder "float"."""
    is_image = inputs[0].ndim == 4  # A channels-last input spares the file its transpose.
    order = CHANNELS_LAST if is_image else range(inputs[0].ndim)
    samples = list(zip(*(x.permute(*order).contiguous().split(1) for x in inputs), strict=True))
    float_file, int8_file = job.folder / "float/model.tflite", job.folder / "model.tflite"
    float_file.parent.mkdir()

    with job.measured(*LATE_IMPORTS):
        model = litert_torch.to_channel_last_io(model, args=[0]).eval() if is_image else model
        litert_torch.convert(model, samples[0]).export(str(float_file))
        tool = quantizer.Quantizer(str(float_file))
        tool.load_quantization_recipe(recipe.static_wi8_ai8())
        feeds = [{f"args_{index}": x.numpy() for index, x in enumerate(sample)} for sample in samples]
        ranges = tool.calibrate({"serving_default": feeds}, num_threads=torch.get_num_threads())
        tool.quantize(ranges).export_model(str(int8_file))

    for path in (float_file, int8_file):
        _describe(path, inputs, order)


def _describe(path: Path, inputs: Sequence[torch.Tensor], order: Sequence[int]) -> None:
    engine = Interpreter(str(path))
    sources = zip(inputs, engine.get_input_details(), strict=True)
    manifest.write(
        path.parent,
        {"tflite": path.name},
        [manifest.port(x[:1].shape, order, *_encoding(source)) for x, source in sources],
        [manifest.port(result["shape"], None, *_encoding(result)) for result in engine.get_output_details()],
    )


def _encoding(tensor: dict) -> tuple[str, float | None, int]:
    scale, zero_point = tensor["quantization"]
    return np.dtype(tensor["dtype"]).name, scale or None, zero_point
