"""Neutron's partitions as TFLite files, and where NXP's converter is at hand, its file and the ExecuTorch program."""

import json
from collections import Counter
from dataclasses import asdict

import numpy as np

from edgequant._backends import tflite
from edgequant._backends.job import Draft, Job
from edgequant._backends.npu import PTE, Chain, add_pte, can_write_pte, placements, predict
from edgequant._backends.runtimes import open_litert
from edgequant._build.manifest import PortSpec
from edgequant._errors import Error
from edgequant._ir import Graph
from edgequant._lower.placement import Stage, partition
from edgequant._verify.quality import encoded

from . import converter as neutron

_CONVERTED = "model_neutron.tflite"
_NO_CONVERTER = (
    f"There is no {_CONVERTED} and no {PTE}, since {neutron.CONVERTER} is not on the PATH. For them, install "
    "eiq-neutron-sdk from NXP's package index and compile again."
)


def add(job: Job, draft: Draft) -> None:
    chip = job.target.neutron
    if chip is None or "tflite" not in draft.files:
        raise Error(f"Target {job.target.name}: the neutron format needs the field 'neutron', and tflite before it.")
    graph, whole = tflite.legalize(job.graph, job.target), draft.files["tflite"][1]
    on_cpu = predict(graph, job.target)
    stages = partition(graph, on_cpu)
    draft.update(placement=placements(graph, on_cpu))
    _check_stages(job, draft, graph, stages)
    partitions = _add_stages(draft, stages)
    draft.extend(notes=["Placement is predicted from the target's limits. Nothing was run on a Neutron NPU."])

    if (converter := neutron.find_converter()) is None:
        draft.extend(notes=[_NO_CONVERTER])
        return
    converted = neutron.convert(converter, whole, chip)
    draft.add_file("neutron", _CONVERTED, converted)
    draft.extend(notes=[f"{_CONVERTED} runs only on the NPU, so it was not run; model.tflite, its source, was."])
    if not can_write_pte(draft):
        return
    payloads = []
    for role, source in partitions.items():
        try:
            payloads.append(neutron.payload(converted if source == whole else neutron.convert(converter, source, chip)))
        except neutron.NotOneGraph as cause:
            advice = "Keep the layer that it refuses in float with overrides=, or tighten the limits in a target file."
            draft.extend(warnings=[f"There is no {PTE}. Given {role}.tflite to convert, {cause}. {advice}"])
            return
    add_pte(job, draft, graph, stages, neutron.BACKEND_ID, payloads)


def _check_stages(job: Job, draft: Draft, graph: Graph, stages: list[Stage]) -> None:
    inputs = encoded(draft.inputs, job.runs[0])
    whole, in_turn = open_litert(draft.files["tflite"][1], delegate=False), Chain(graph, stages).runner()
    if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(whole(inputs), in_turn(inputs), strict=True)):
        raise Error("The partitions do not give model.tflite's results. Please report this with the model.")


def _add_stages(draft: Draft, stages: list[Stage]) -> dict[str, bytes]:
    """Each stage's file, and the list that joins them. They are for study, so the report lists no sizes for them."""
    entries, partitions, counts = [], {}, Counter[str]()
    for stage in stages:
        stem, graph = "partition" if stage.on_npu else "cpu", stage.graph
        role, data = f"{stem}_{counts[stem]}", tflite.write(graph)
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
