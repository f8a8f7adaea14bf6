"""litert-torch, then ai-edge-quantizer's static int8 recipe. Runs in litert-torch.txt's environment."""

import litert_torch
import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe

from benchmarks import manifest
from benchmarks.job import Job

CHANNELS_LAST = (0, 2, 3, 1)
LATE_IMPORTS = ("scipy.sparse.csgraph", "scipy.cluster.vq", "jaxlib.mlir.dialects.mhlo")


def build(job: Job) -> None:
    workload = job.workload()
    samples = workload.calibration.permute(CHANNELS_LAST).contiguous().split(1)
    float_file, int8_file = job.folder / "float.tflite", job.folder / "model.tflite"

    with job.measured(*LATE_IMPORTS):
        # A channels-last input spares the file its transpose.
        model = litert_torch.to_channel_last_io(workload.model, args=[0]).eval()
        litert_torch.convert(model, samples[:1]).export(str(float_file))
        tool = quantizer.Quantizer(str(float_file))
        tool.load_quantization_recipe(recipe.static_wi8_ai8())
        feeds = {"serving_default": [{"args_0": sample.numpy()} for sample in samples]}
        ranges = tool.calibrate(feeds, num_threads=torch.get_num_threads())
        tool.quantize(ranges).export_model(str(int8_file))

    float_file.unlink()
    engine = Interpreter(str(int8_file))
    [source], [result] = engine.get_input_details(), engine.get_output_details()
    manifest.write(
        job.folder,
        {"tflite": int8_file.name},
        [manifest.port(workload.calibration[:1].shape, CHANNELS_LAST, *_encoding(source))],
        [manifest.port(result["shape"], None, *_encoding(result))],
    )


def _encoding(tensor: dict) -> tuple[str, float, int]:
    return np.dtype(tensor["dtype"]).name, *tensor["quantization"]
