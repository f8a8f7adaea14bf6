"""The ExecuTorch program for an Ethos-U: Vela's command streams as delegates, and the rest on CPU kernels."""

from contextlib import suppress
from dataclasses import asdict
from typing import NamedTuple

from edgequant._backends.job import Draft, Job
from edgequant._backends.npu import PTE, add_pte, can_write_pte, verify_pte
from edgequant._backends.protocol import Backend
from edgequant._backends.tflite.legalize import legalize
from edgequant._backends.tflite.writer import write
from edgequant._backends.tosa import backend as tosa
from edgequant._errors import Error
from edgequant._ir import Graph, Node
from edgequant._lower.placement import Stage, partition
from edgequant._report.text import counted
from edgequant._targets import Vela

from .backend import refusals
from .payload import BACKEND_ID, EthosUPayload
from .vela import compile_with_vela


class _Stream(NamedTuple):
    payload: EthosUPayload
    cycles: int
    source: str = "TFLite"


class EthosUProgram(Backend[list[Stage]]):
    follows = ("vela",)

    def emit(self, job: Job, draft: Draft) -> list[Stage]:
        if not can_write_pte(draft):
            return []
        settings, graph = job.target.vela, job.derived(legalize)
        assert settings
        stages, streams = partition(graph, ()), []
        if [stage.on_npu for stage in stages] == [True]:
            if payload := _payload(draft.files["vela"][1], stages[0].graph):
                streams.append(_Stream(payload, round(draft.costs["cycles"])))
            # The two routes are seldom far apart, so TOSA is tried only where that is cheap, or TFLite falls short.
            is_verified = any(check.file == tosa.FILE for check in draft.checks)
            if not streams or (is_verified and job.effort != "fast"):
                streams += _from_tosa(job, stages[0], settings)
        if streams:
            streams = [min(streams, key=lambda stream: stream.cycles)]
        else:
            places = zip(graph.nodes, draft.placement, strict=True)
            stages, streams = _in_stages(graph, {node for node, entry in places if entry.place == "cpu"}, settings)
        draft.notes.append(_summary(stages, streams))
        add_pte(job, draft, stages, BACKEND_ID, [stream.payload.pack() for stream in streams])
        return stages

    def verify(self, job: Job, draft: Draft, stages: list[Stage]) -> None:
        if "pte" in draft.files:
            verify_pte(job, draft, stages, BACKEND_ID)


def _payload(compiled: bytes, graph: Graph) -> EthosUPayload | None:
    payload = EthosUPayload.from_tflite(
        compiled, *([port.name for port in side] for side in (graph.inputs, graph.outputs))
    )
    return payload and _checked(payload, graph)


def _checked(payload: EthosUPayload, graph: Graph) -> EthosUPayload:
    payload.check_sizes(*([port.tensor.nbytes for port in side] for side in (graph.inputs, graph.outputs)))
    return payload


def _from_tosa(job: Job, whole: Stage, settings: Vela) -> list[_Stream]:
    """TOSA has a table for any function, which TFLite has not; but Vela takes all of a TOSA file or none of it."""
    if job.target.tosa:
        with suppress(Error):
            graph = Graph(whole.graph.inputs, job.graph.outputs, job.graph.nodes)
            source = tosa.write(graph, tosa.specification(job.target))
            result = compile_with_vela(source, ".tosa", **asdict(settings), raw=True)
            return [_Stream(_checked(EthosUPayload.from_vela(result.data), graph), result.cycles, "TOSA")]
    return []


def _in_stages(graph: Graph, on_cpu: set[Node], settings: Vela) -> tuple[list[Stage], list[_Stream]]:
    """Each stage is compiled alone, so that it holds only its own weights. What Vela then refuses moves to the CPU."""
    streams: dict[tuple[Node, ...], _Stream] = {}
    while True:
        stages = partition(graph, on_cpu)
        parts = [stage.graph for stage in stages if stage.on_npu]
        if all(part.nodes in streams for part in parts):
            return stages, [streams[part.nodes] for part in parts]
        for part in (part for part in parts if part.nodes not in streams):
            source = write(part)
            result = compile_with_vela(source, ".tflite", **asdict(settings))
            if payload := _payload(result.data, part):
                streams[part.nodes] = _Stream(payload, result.cycles)
            else:
                on_cpu.update(refusals(part, source, result) or part.nodes)


def _summary(stages: list[Stage], streams: list[_Stream]) -> str:
    on_cpu = [node for stage in stages if not stage.on_npu for node in stage.graph.nodes]
    held = f"{PTE} has {counted(len(streams), 'delegate')} and {counted(len(on_cpu), 'operator')} on the CPU"
    if not streams:
        return f"{held}."
    cycles, scratch = sum(s.cycles for s in streams), max(s.payload.scratch_bytes for s in streams)
    return (
        f"{held}. Compiled from {streams[0].source}: an estimated {cycles:,} cycles, in {scratch:,} bytes of scratch."
    )
