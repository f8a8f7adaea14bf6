"""An ExecuTorch program from the stages of an integer graph: delegates that are already compiled, and CPU kernels."""

from collections.abc import Sequence

import torch
from torch import nn

from edgequant._errors import needs_extra
from edgequant._ir import Graph, Port, Tensor
from edgequant._lower.placement import Stage

from . import cpu_kernels
from .internals import unchecked_config


def write(graph: Graph, stages: Sequence[Stage], backend: str = "", payloads: Sequence[bytes] = ()) -> bytes:
    """`graph` gives the interface. There is one payload for each stage on the NPU."""
    with needs_extra("executorch", "Writing a .pte"):
        import executorch.kernels.quantized  # noqa: F401  Declares the forms of Q/DQ that the runtime has.
        from executorch.exir import EdgeProgramManager, to_edge
        from executorch.exir.lowered_backend_module import LoweredBackendModule

    on_npu = [stage for stage in stages if stage.on_npu]
    delegates = [
        LoweredBackendModule(_export(_Shapes(stage.graph), stage.graph), backend, payload, [])
        for stage, payload in zip(on_npu, payloads, strict=True)
    ]
    program = _export(_Stages(graph, stages, delegates), graph)
    config = unchecked_config(dim_order=True)
    # Delegates alone are in the edge dialect already, and to_edge would take longer than all the rest.
    edge = (EdgeProgramManager if len(on_npu) == len(stages) else to_edge)(program, compile_config=config)
    return bytes(edge.to_executorch().buffer)


def _zeros(ports: Sequence[Port]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.zeros(port.tensor.shape, dtype=cpu_kernels.dtype_of(port.tensor)) for port in ports)


def _export(module: nn.Module, graph: Graph) -> torch.export.ExportedProgram:
    return torch.export.export(module, _zeros(graph.inputs))


class _Shapes(nn.Module):
    """All that exir asks of a delegate's source is the shapes and types of its results. It is not stored."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.results = lambda: _zeros(graph.outputs)

    def forward(self, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.results()


class _Stages(nn.Module):
    def __init__(self, graph: Graph, stages: Sequence[Stage], delegates: Sequence[nn.Module]) -> None:
        super().__init__()
        self.delegates = nn.ModuleList(delegates)
        read = (x for stage in stages if not stage.on_npu for node in stage.graph.nodes for x in node.inputs)
        constants = list(dict.fromkeys(x for x in read if x.data is not None))
        for index, tensor in enumerate(constants):
            self.register_buffer(f"constant_{index}", cpu_kernels.constant(tensor))
        self.plan = lambda: (graph, stages, constants)  # Export would try to copy and compare a plain attribute.

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        graph, stages, constants = self.plan()
        values: dict[Tensor, torch.Tensor] = {x: getattr(self, f"constant_{i}") for i, x in enumerate(constants)}
        values |= zip((port.tensor for port in graph.inputs), inputs, strict=True)
        delegates = iter(self.delegates)
        for stage in stages:
            if stage.on_npu:
                results = next(delegates)(*(values[port.tensor] for port in stage.graph.inputs))
                values |= zip((port.tensor for port in stage.graph.outputs), results, strict=True)
                continue
            for node in stage.graph.nodes:
                values[node.output] = cpu_kernels.compute(node, [values[x] for x in node.inputs])
        return tuple(values[port.tensor] for port in graph.outputs)
