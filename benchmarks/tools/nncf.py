"""NNCF's `quantize_pt2e`, with its default bias correction. It writes no file, so its result is simulated."""

import nncf
import torch
from nncf.experimental.torch.fx import quantize_pt2e
from nncf.quantization.range_estimator import RangeEstimatorParametersSet

from benchmarks.job import Job
from benchmarks.tools.executorch import per_channel_xnnpack_quantizer


def simulate(job: Job) -> None:
    """Leaves outputs.pt: what the Q/DQ graph, run in PyTorch, gives on the evaluation inputs."""
    workload = job.workload()
    samples = workload.calibration.split(1)
    with job.measured():
        graph = torch.export.export(workload.model, samples[:1]).module(check_guards=False)
        quantized = quantize_pt2e(
            graph,
            per_channel_xnnpack_quantizer(),
            nncf.Dataset(samples),
            # NNCF at its best: its default ranges lose 9 dB more on kws.
            activations_range_estimator_params=RangeEstimatorParametersSet.HISTOGRAM,
        )
    with torch.no_grad():
        outputs = torch.cat([quantized(sample) for sample in workload.evaluation.inputs.split(1)])
    torch.save(outputs, job.folder / "outputs.pt")
