"""ExecuTorch's documented int8 flows: its quantizer for the backend, torchao's PT2E steps, then its partitioner.

With `drop_in`, the quantizer and its config come from edgequant, and nothing else changes.
"""

from importlib import import_module
from types import ModuleType

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from benchmarks import manifest
from benchmarks.job import Job
from benchmarks.workloads import Workload


def ethos_u(job: Job, target: str, drop_in: bool = False) -> None:
    """Leaves model.pte, with integer inputs and outputs, and under vela/ what Vela said of its command stream."""
    workload = job.workload()
    names = _quantizers("executorch.backends.arm.quantizer", drop_in)
    with job.measured():
        spec = EthosUCompileSpec(target)
        spec.dump_intermediate_artifacts_to(str(job.folder / "vela"))
        quantizer = names.EthosUQuantizer(spec)
        quantizer.set_global(names.get_symmetric_quantization_config())
        edge = to_edge_transform_and_lower(
            _quantized(workload, quantizer),
            partitioner=[EthosUPartitioner(spec)],
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
        integer_io = ExecutorchBackendConfig(passes=[QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])
        (job.folder / "model.pte").write_bytes(edge.to_executorch(integer_io).buffer)
    manifest.write(job.folder, {"pte": "model.pte"}, [], [])  # No host runtime runs it.


def xnnpack(job: Job, drop_in: bool = False) -> None:
    workload = job.workload()
    names = _quantizers("executorch.backends.xnnpack.quantizer.xnnpack_quantizer", drop_in)
    with job.measured():
        config = names.get_symmetric_quantization_config(is_per_channel=True)
        program = _quantized(workload, names.XNNPACKQuantizer().set_global(config))
        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        (job.folder / "model.pte").write_bytes(edge.to_executorch().buffer)
    example = workload.calibration[:1]
    ports = [manifest.port(example.shape)], [manifest.port(workload.model(example).shape)]
    manifest.write(job.folder, {"pte": "model.pte"}, *ports)


def _quantizers(theirs: str, drop_in: bool) -> ModuleType:
    return import_module("edgequant" if drop_in else theirs)


def _quantized(workload: Workload, quantizer: Quantizer) -> torch.export.ExportedProgram:
    samples = workload.calibration.split(1)
    observed = prepare_pt2e(torch.export.export(workload.model, samples[:1]).module(check_guards=False), quantizer)
    with torch.no_grad():
        for sample in samples:
            observed(sample)
    return torch.export.export(convert_pt2e(observed), samples[:1])
