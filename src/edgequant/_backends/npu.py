"""What the NPU formats share: each operator's place, and stages as programs that run in turn."""

from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.util import find_spec

import numpy as np

from edgequant._build.calls import Runner
from edgequant._errors import Error, install_advice
from edgequant._ir import Graph, Node, Tensor
from edgequant._lower.placement import Stage, broken_limits, operator_name, partition, why_on_cpu
from edgequant._progress import step
from edgequant._report import Placement
from edgequant._targets import Target
from edgequant._verify.operators import check_operators
from edgequant._verify.quality import encoded

from .executorch.runtime import open_executorch
from .job import Draft, Job
from .tflite.legalize import legalize
from .tflite.micro.kernels import kernels_of
from .tflite.runtimes import MicroRuntime, open_litert
from .tflite.writer import write

PTE = "model.pte"
_IDLE = "it only reshapes, with no other work for the NPU beside it"
_EXECUTORCH = "ExecuTorch, with LiteRT in place of each delegate"
_MICRO = "TFLite Micro, with LiteRT in place of the NPU"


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
    limits = kernels_of(target).limits

    def remark(node: Node) -> str:
        faults = (f"{reason}, so {limit.effect}" for limit, reason in broken_limits(node, limits))
        return next(faults, "it is in float" if node.output.dtype == "float32" else "")

    return placements(graph, {node: remark(node) for node in graph.nodes})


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
    with step(f"Verifying the CPU's share of {PTE}"):
        _check_stages(job, draft, _tapped(job, stages, _in_executorch), PTE, _EXECUTORCH)
    draft.notes.append(
        f"{PTE} was not run whole: no host has the {delegate}. Its CPU stages were run as programs of their own."
    )


def verify_in_micro(job: Job, draft: Draft, file: str, on_cpu: Collection[Node]) -> None:
    """Run what the NPU leaves to the CPU in TFLite Micro. A build has other files, so a refusal only warns."""
    if find_spec("tflite_micro") is None:
        draft.notes.append(f"The CPU operators of {file} were not run in TFLite Micro. {install_advice('micro')}")
        return
    with step(f"Verifying the CPU's share of {file}"):
        chain = _tapped(job, partition(job.derived(legalize), on_cpu), _in_micro)
        try:
            chain.runner()(encoded(draft.inputs, job.runs[0]))
        except Error as refusal:
            advice = "Let the layer be quantized, or register a kernel of your own"
            draft.warnings.append(f"{file} will not run in TFLite Micro. {advice}. {refusal}")
        else:
            _check_stages(job, draft, chain, file, _MICRO)


def _tapped(job: Job, stages: Sequence[Stage], on_cpu: Callable[[Stage], Runner]) -> "Chain":
    graph = job.derived(legalize)
    return Chain(graph, stages, [node.output for node in graph.nodes], on_cpu)


def _check_stages(job: Job, draft: Draft, chain: "Chain", file: str, runtime: str) -> None:
    check = check_operators(
        job.simulation,
        job.graph,
        job.operator_runs,
        file=f"{file}, stage by stage,",
        runtime=runtime,
        real=chain.runner(),
        tapped=chain.runner,
        legalized=job.derived(legalize),
    )
    draft.checks.append(check)


def _in_litert(stage: Stage) -> Runner:
    return open_litert(write(stage.graph), delegate=False)


def _in_micro(stage: Stage) -> Runner:
    return MicroRuntime(write(stage.graph), len(stage.graph.outputs))


def _in_executorch(stage: Stage) -> Runner:
    from .executorch import staged

    return open_executorch(staged.write(stage.graph, [stage]))


class Chain:
    """Stages in turn on the host: each in LiteRT, unless `on_cpu` opens those of the CPU otherwise."""

    def __init__(
        self,
        graph: Graph,
        stages: Sequence[Stage],
        taps: Collection[Tensor] = (),
        on_cpu: Callable[[Stage], Runner] = _in_litert,
    ) -> None:
        self._graph, tapped = graph, [stage.giving(set(taps)) for stage in stages]
        self._steps = [(stage.graph, (_in_litert if stage.on_npu else on_cpu)(stage)) for stage in tapped]

    def runner(self, taps: Sequence[Tensor] = ()) -> Runner:
        def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
            values = dict(zip((port.tensor for port in self._graph.inputs), inputs, strict=True))
            for graph, runner in self._steps:
                results = runner([values[port.tensor] for port in graph.inputs])
                values |= zip((port.tensor for port in graph.outputs), results, strict=True)
            return [values[tensor] for tensor in (*(port.tensor for port in self._graph.outputs), *taps)]

        return run
