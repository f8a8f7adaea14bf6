"""Neutron's partitions as TFLite files, and where NXP's converter is at hand, its file and the ExecuTorch program."""

import json
from collections import Counter
from dataclasses import asdict

import numpy as np

from edgequant._backends.job import Draft, Job
from edgequant._backends.npu import PTE, Chain, add_pte, can_write_pte, placements, predict, verify_pte
from edgequant._backends.protocol import Backend
from edgequant._backends.tflite.legalize import legalize
from edgequant._backends.tflite.runtimes import open_litert
from edgequant._backends.tflite.writer import write
from edgequant._build.manifest import PortSpec
from edgequant._errors import Error
from edgequant._lower.placement import Stage, partition
from edgequant._verify.quality import encoded

from . import converter as neutron

_CONVERTED = "model_neutron.tflite"
_NO_CONVERTER = (
    f"There is no {_CONVERTED} and no {PTE}, since NXP's SDK is not installed, and neutron-compiler or "
    "neutron-converter is not on the PATH. For them, install eiq-neutron-sdk from NXP's package index."
)
_BY_PROGRAM = (
    "{} ran with its own choice of passes. ExecuTorch leaves out two that move transposes, and so does edgequant "
    "where eiq-neutron-sdk is installed in its environment."
)


class Neutron(Backend[list[Stage]]):
    follows, fields = ("tflite",), ("neutron", "npu")

    def emit(self, job: Job, draft: Draft) -> list[Stage]:
        graph = job.derived(legalize)
        on_cpu = predict(graph, job.target)
        stages = partition(graph, on_cpu)
        draft.placement = placements(graph, on_cpu)
        draft.notes.append("Placement is predicted from the target's limits. Nothing was run on a Neutron NPU.")
        _convert(job, draft, stages, _add_stages(draft, stages))
        return stages

    def verify(self, job: Job, draft: Draft, stages: list[Stage]) -> None:
        inputs = encoded(draft.inputs, job.runs[0])
        whole = open_litert(draft.files["tflite"][1], delegate=False)(inputs)
        in_turn = Chain(job.derived(legalize), stages).runner()(inputs)
        if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(whole, in_turn, strict=True)):
            raise Error("The partitions do not give model.tflite's results. Please report this with the model.")
        if "pte" in draft.files:
            verify_pte(job, draft, stages, neutron.BACKEND_ID)


def _convert(job: Job, draft: Draft, stages: list[Stage], partitions: dict[str, bytes]) -> None:
    if (converter := neutron.Converter.find()) is None:
        draft.notes.append(_NO_CONVERTER)
        return
    chip, whole = job.target.neutron or "", draft.files["tflite"][1]
    converted = converter(whole, chip)
    draft.add_file("neutron", _CONVERTED, converted)
    draft.notes.append(f"{_CONVERTED} runs only on the NPU, so it was not run; model.tflite, its source, was.")
    if converter.program:
        draft.notes.append(_BY_PROGRAM.format(converter.name))
    if not can_write_pte(draft):
        return
    payloads = []
    for role, source in partitions.items():
        try:
            payloads.append(neutron.payload(converted if source == whole else converter(source, chip)))
        except neutron.NotOneGraph as cause:
            advice = "Keep the layer that it refuses in float with overrides=, or tighten the limits in a target file."
            draft.warnings.append(f"There is no {PTE}. Given {role}.tflite to convert, {cause}. {advice}")
            return
    add_pte(job, draft, stages, neutron.BACKEND_ID, payloads)


def _add_stages(draft: Draft, stages: list[Stage]) -> dict[str, bytes]:
    """Each stage's file, and the list that joins them. They are for study, so the report lists no sizes for them."""
    entries, partitions, counts = [], {}, Counter[str]()
    for stage in stages:
        stem, graph = "partition" if stage.on_npu else "cpu", stage.graph
        role, data = f"{stem}_{counts[stem]}", write(graph)
        counts[stem] += 1
        draft.files[role] = f"{role}.tflite", data
        if stage.on_npu:
            partitions[role] = data
        entry = {"role": role, "place": "npu" if stage.on_npu else "cpu"}
        modules = list(dict.fromkeys(node.origin.module for node in graph.nodes))
        inputs, outputs = ([_described(PortSpec.of(p)) for p in side] for side in (graph.inputs, graph.outputs))
        entries.append(entry | {"modules": modules, "inputs": inputs, "outputs": outputs})
    draft.files["stages"] = "stages.json", (json.dumps(entries, indent=2) + "\n").encode()
    return partitions


def _described(port: PortSpec) -> dict[str, object]:
    return {
        key: value for key, value in asdict(port).items() if key in ("name", "shape", "dtype", "scale", "zero_point")
    }
