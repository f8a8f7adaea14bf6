"""What the NPU formats share: each operator's place, and stages as programs that run in turn."""

from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec

import numpy as np

from edgequant._build.calls import Runner
from edgequant._errors import install_advice
from edgequant._ir import Graph, Node, Tensor
from edgequant._lower.placement import Stage, operator_name, partition, why_on_cpu
from edgequant._progress import step
from edgequant._report import Placement
from edgequant._targets import Target
from edgequant._verify.operators import check_operators

from .executorch.runtime import open_executorch
from .job import Draft, Job
from .tflite.legalize import legalize
from .tflite.runtimes import open_litert
from .tflite.writer import write

PTE = "model.pte"
_IDLE = "it only reshapes, with no other work for the NPU beside it"
_EXECUTORCH = "ExecuTorch, with LiteRT in place of each delegate"


def predict(graph: Graph, target: Target) -> dict[Node, str]:
    """The nodes that the target's limits leave on the CPU, each with the reason. `graph` is legal for TFLite."""
    if target.npu is None:
        return {}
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


def foreseen(graph: Graph, target: Target) -> tuple[Placement, ...]:
    """By the target's limits. Without an NPU, all is on the CPU."""
    if target.npu:
        return placements(graph, predict(graph, target))
    return placements(graph, {node: "it is in float" if node.output.dtype == "float32" else "" for node in graph.nodes})


def can_write_pte(draft: Draft) -> bool:
    """If not, the report says how to get it."""
    if find_spec("executorch") is None:
        draft.notes.append(f"There is no {PTE}, which needs ExecuTorch. {install_advice('executorch')}")
        return False
    return True


def add_pte(job: Job, draft: Draft, stages: list[Stage], delegate: str, payloads: list[bytes]) -> None:
    from .executorch import staged

    with step(f"Writing {PTE}"):
        draft.add_file("pte", PTE, staged.write(job.derived(legalize), stages, delegate, payloads))


def verify_pte(job: Job, draft: Draft, stages: list[Stage], delegate: str) -> None:
    if all(stage.on_npu for stage in stages):
        draft.notes.append(f"{PTE} was not run: no host has the {delegate}.")
        return
    graph = job.derived(legalize)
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
    draft.checks.append(check)
    draft.notes.append(
        f"{PTE} was not run whole: no host has the {delegate}. Its CPU stages were run as programs of their own."
    )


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
        return open_litert(write(stage.graph), delegate=False)
    from .executorch import staged

    return open_executorch(staged.write(stage.graph, [stage]))
