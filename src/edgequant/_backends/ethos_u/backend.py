"""Vela's compilation of the TFLite file for an Ethos-U, and its estimates."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict

from edgequant._backends.job import Draft, Job
from edgequant._backends.npu import placements, predict, verify_in_micro
from edgequant._backends.protocol import Backend
from edgequant._backends.tflite.legalize import legalize
from edgequant._backends.tflite.micro.arena import arena_bytes
from edgequant._backends.tflite.micro.kernels import cpu_of, kernel_warnings, kernels_of
from edgequant._backends.tflite.writer import nodes_by_name, write
from edgequant._errors import Error
from edgequant._ir import Graph, Node, Port
from edgequant._progress import step
from edgequant._report import CpuOperator, LayerCost, Npu
from edgequant._targets import Target
from edgequant._targets.schema import Vela

from .vela import Layer, VelaResult, check_flags, compile_with_vela, require_config

_FILE = "model_vela.tflite"


class EthosU(Backend[list[Node]]):
    follows, fields = ("tflite",), ("vela",)
    options = ("system_config", "memory_mode", "vela_config", "vela_flags")
    files = (_FILE,)

    def check(self, target: Target) -> None:
        require_config(target.vela.config_file if target.vela else None)
        check_flags(target.vela.flags if target.vela else ())

    def needs(self, target: Target) -> Mapping[str, str]:
        return {"ethosu": "arm"}

    def costs(self, target: Target) -> Collection[str]:
        return "flash_kib", "cycles", "sram_kib"

    def emit(self, job: Job, draft: Draft) -> list[Node]:
        settings, graph, source = job.target.vela, job.derived(legalize), draft.files["tflite"][1]
        assert settings
        try:
            result = compile_with_vela(source, ".tflite", **asdict(settings))
        except Error as error:
            if "did not finish" not in str(error) and (culprit := _first_failing(graph, settings)):
                advice = "Write that with other operators, or move it out of the model."
                raise Error(f"Vela cannot compile {culprit.kind} in {culprit.origin}. {advice}\n{error}") from error
            raise
        draft.add_file("vela", _FILE, result.data)
        draft.costs |= {name: getattr(result, name) for name in self.costs(job.target)}

        # Vela has the last word on the place, and the target's limits give the reason with its numbers.
        nodes, predicted = nodes_by_name(graph, source), predict(graph, job.target)
        on_cpu = {node: predicted.get(node, reason) for node, reason in refusals(graph, source, result).items()}
        listed = tuple(
            CpuOperator(
                operator, (node.origin.module or str(node.origin)) if node else output, on_cpu[node] if node else why
            )
            for operator, output, why in result.cpu_operators
            for node in [nodes.get(output)]
        )
        costs = result.inference_seconds * 1000, result.sram_kib, result.flash_kib
        system = settings.accelerator, settings.system_config, settings.memory_mode
        memory = result.dram_kib, result.weights_in_sram
        draft.npu = Npu(*system, result.cycles, *costs, result.npu_operators, listed, *memory)
        draft.placement, draft.layer_costs = placements(graph, on_cpu), _layer_costs(nodes, result.layers)
        draft.notes += _memory_notes(result, settings.memory_mode)
        kernels = kernels_of(job.target)
        draft.arena_bytes = arena_bytes(result.data, {name: n for name, n in nodes.items() if n in on_cpu}, kernels)
        draft.warnings += kernel_warnings(on_cpu, kernels)
        return list(on_cpu)

    def verify(self, job: Job, draft: Draft, on_cpu: list[Node]) -> None:
        draft.notes.append(f"{_FILE} runs only on the NPU, so it was not run; model.tflite, its source, was.")
        if on_cpu and cpu_of(job.target).runtime == "micro":
            verify_in_micro(job, draft, _FILE, on_cpu)


def _first_failing(graph: Graph, settings: Vela) -> Node | None:
    """Vela's log seldom says, so ever shorter beginnings of the graph are tried. None if even the first node fails."""

    def fails(count: int) -> bool:
        nodes = graph.nodes[:count]
        read = {x for node in nodes for x in node.inputs}
        ends = (y for node in nodes if (y := node.output) not in read)
        outputs = tuple(Port(f"end_{index}", y, y.shape, tuple(range(y.rank))) for index, y in enumerate(ends))
        try:
            compile_with_vela(write(Graph(graph.inputs, outputs, nodes)), ".tflite", **asdict(settings))
        except Error:
            return True
        return False

    with step("Finding what Vela fails on"):
        if len(graph.nodes) < 2 or fails(1):  # Then the settings may as well be at fault.
            return None
        return graph.nodes[bisect_left(range(1, len(graph.nodes)), True, 1, key=fails)]


def _memory_notes(result: VelaResult, mode: str) -> Iterator[str]:
    """What the report's figures alone would not say of where each memory must be."""
    if result.weights_in_sram:
        yield (
            f"In {mode} the weights must be in SRAM too: {result.flash_kib:,.1f} KiB beside the working memory, "
            f"{result.flash_kib + result.sram_kib:,.1f} KiB in all. A budget counts them under flash_kib, not sram_kib."
        )
    if result.dram_kib:
        yield (
            f"In {mode} the tensors take {result.dram_kib:,.1f} KiB of DRAM: the arena or the scratch goes there. The "
            f"{result.sram_kib:,.1f} KiB of SRAM are a cache, which ethosu_init takes as its fast memory, and "
            "ExecuTorch as ethosu_fast_scratch."
        )


def refusals(graph: Graph, source: bytes, result: VelaResult) -> dict[Node, str]:
    """The nodes that Vela left on the CPU, with its reasons."""
    nodes = nodes_by_name(graph, source)
    return {nodes[entry.output]: entry.reason for entry in result.cpu_operators if entry.output in nodes}


def _layer_costs(nodes: dict[str, Node], layers: list[Layer]) -> tuple[LayerCost, ...]:
    """Vela adds to a result's name for the steps on the way to it. A step with another name counts with the next."""
    by_module, module = defaultdict(list), ""
    for layer in reversed(layers):
        if name := max((name for name in nodes if layer.name.startswith(name)), key=len, default=None):
            module = nodes[name].origin.module
        by_module[module].append(layer)
    return tuple(
        LayerCost(module, sum(layer.cycles for layer in own), sram_bytes=max(layer.sram_bytes for layer in own))
        for module, own in reversed(by_module.items())
    )
