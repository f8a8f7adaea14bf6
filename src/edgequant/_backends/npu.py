"""What the NPU formats share: each operator's place, and stages as programs that run in turn."""

from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec

import numpy as np

from edgequant._errors import Error, install_advice
from edgequant._ir import Graph, Node, Tensor
from edgequant._lower.placement import Stage, operator_name, partition, why_on_cpu
from edgequant._progress import step
from edgequant._report import Placement
from edgequant._targets import Target
from edgequant._verify.operators import check_operators

from . import tflite
from .job import Draft, Job
from .runtimes import Runner, open_executorch, open_litert

PTE = "model.pte"
_IDLE = "it only reshapes, with no other work for the NPU beside it"
_EXECUTORCH = "ExecuTorch, with LiteRT in place of each delegate"


def predict(graph: Graph, target: Target) -> dict[Node, str]:
    """The nodes that the target's limits leave on the CPU, each with the reason. `graph` is legal for TFLite."""
    if target.npu is None:
        raise Error(f"Target {target.name}: an NPU's format needs the NPU's limits. Add an [npu] table.")
    reasons = {node: reason for node in graph.nodes if (reason := why_on_cpu(node, target.npu))}
    if target.npu.takes_lone_reshapes:
        return reasons
    on_cpu = (node for stage in partition(graph, reasons) if not stage.on_npu for node in stage.graph.nodes)
    return {node: reasons.get(node, _IDLE) for node in on_cpu}


def placements(graph: Graph, on_cpu: Mapping[Node, str]) -> tuple[Placement, ...]:
    return tuple(
        Placement(node.origin.module, operator_name(node), "cpu" if node in on_cpu else "npu", on_cpu.get(node, ""))
        for node in graph.nodes
    )


def can_write_pte(draft: Draft) -> bool:
    """If not, the report says how to get it."""
    if find_spec("executorch") is None:
        draft.extend(notes=[f"There is no {PTE}, which needs ExecuTorch. {install_advice('executorch')}"])
        return False
    return True


def add_pte(job: Job, draft: Draft, graph: Graph, stages: list[Stage], backend: str, payloads: list[bytes]) -> None:
    from .executorch import staged

    with step(f"Writing {PTE}"):
        draft.add_file("pte", PTE, staged.write(graph, stages, backend, payloads))
    if all(stage.on_npu for stage in stages):
        draft.extend(notes=[f"{PTE} was not run: no host has the {backend}."])
        return
    with step(f"Verifying the CPU's share of {PTE}"):
        chain = Chain(graph, stages, [node.output for node in graph.nodes], executorch=True)
        check = check_operators(
            job.simulation,
            job.graph,
            job.operator_runs,
            file=f"{PTE}, stage by stage,",
            runtime=_EXECUTORCH,
            real=chain.runner(),
            tapped=chain.runner,
            legalized=graph,
        )
    note = f"{PTE} was not run whole: no host has the {backend}. Its CPU stages were run as programs of their own."
    draft.extend(checks=[check], notes=[note])


class Chain:
    """Stages in turn on the host: each in LiteRT, or with `executorch` those of the CPU in that."""

    def __init__(
        self, graph: Graph, stages: Sequence[Stage], taps: Collection[Tensor] = (), *, executorch: bool = False
    ) -> None:
        self._graph, tapped = graph, [stage.giving(set(taps)) for stage in stages]
        self._steps = [(stage.graph, _open(stage, executorch and not stage.on_npu)) for stage in tapped]

    def runner(self, taps: Sequence[Tensor] = ()) -> Runner:
        def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
            values = dict(zip((port.tensor for port in self._graph.inputs), inputs, strict=True))
            for graph, runner in self._steps:
                results = runner([values[port.tensor] for port in graph.inputs])
                values |= zip((port.tensor for port in graph.outputs), results, strict=True)
            return [values[tensor] for tensor in (*(port.tensor for port in self._graph.outputs), *taps)]

        return run


def _open(stage: Stage, in_executorch: bool) -> Runner:
    if not in_executorch:
        return open_litert(tflite.write(stage.graph), delegate=False)
    from .executorch import staged

    return open_executorch(staged.write(stage.graph, [stage]))
