"""Vela's compilation of the TFLite file for an Ethos-U, and its estimates."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict

from edgequant._backends.job import Draft, Job
from edgequant._backends.npu import placements, predict
from edgequant._backends.protocol import Backend
from edgequant._backends.tflite.legalize import legalize
from edgequant._ir import Graph, Node
from edgequant._report import CpuOperator, LayerCost, Npu
from edgequant._targets import Target

from .vela import Layer, VelaResult, compile_with_vela, require_config, result_names


class EthosU(Backend[None]):
    follows, fields = ("tflite",), ("vela",)
    options = ("system_config", "memory_mode", "vela_config", "vela_flags")
    files = ("model_vela.tflite",)

    def check(self, target: Target) -> None:
        require_config(target.vela.config_file if target.vela else None)

    def needs(self, target: Target) -> Mapping[str, str]:
        return {"ethosu": "arm"}

    def costs(self, target: Target) -> Collection[str]:
        return "flash_kib", "cycles", "sram_kib"

    def emit(self, job: Job, draft: Draft) -> None:
        settings, graph, source = job.target.vela, job.derived(legalize), draft.files["tflite"][1]
        assert settings
        result = compile_with_vela(source, ".tflite", **asdict(settings))
        draft.add_file("vela", "model_vela.tflite", result.data)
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
        draft.npu = Npu(*system, result.cycles, *costs, result.npu_operators, listed)
        draft.placement, draft.layer_costs = placements(graph, on_cpu), _layer_costs(nodes, result.layers)

    def verify(self, job: Job, draft: Draft, emitted: None) -> None:
        draft.notes.append("model_vela.tflite runs only on the NPU, so it was not run; model.tflite, its source, was.")


def nodes_by_name(graph: Graph, source: bytes) -> dict[str, Node]:
    """By the name that each node's result has in `source`, the graph's TFLite file."""
    return dict(zip(result_names(source), graph.nodes, strict=True))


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
