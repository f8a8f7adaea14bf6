"""NNCF's `quantize_pt2e`, with its default bias correction. It writes no file, so its result is simulated."""

import nncf
import torch
from nncf.experimental.torch.fx import quantize_pt2e
from nncf.quantization.range_estimator import RangeEstimatorParametersSet
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

from benchmarks.job import Job


def simulate(job: Job) -> None:
    """Leaves outputs.pt: what the Q/DQ graph, run in PyTorch, gives on the evaluation inputs."""
    workload = job.workload()
    samples = workload.calibration.split(1)
    # NNCF at its best. With ExecuTorch's XNNPACK quantizer, efficientnet_lite0 falls to 7 dB, and with NNCF's default
    # ranges in place of histograms, kws loses 9 dB.
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    with job.measured():
        graph = torch.export.export(workload.model, samples[:1]).module(check_guards=False)
        quantized = quantize_pt2e(
            graph,
            quantizer,
            nncf.Dataset(samples),
            activations_range_estimator_params=RangeEstimatorParametersSet.HISTOGRAM,
        )
    with torch.no_grad():
        outputs = torch.cat([quantized(sample) for sample in workload.evaluation.inputs.split(1)])
    torch.save(outputs, job.folder / "outputs.pt")
