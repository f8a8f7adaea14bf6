"""An ExecuTorch program for its XNNPACK delegate, verified in ExecuTorch's runtime."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from edgequant._backends.executorch.clusters import editable
from edgequant._backends.executorch.direct import FILE, add_program, interface_of, lines
from edgequant._backends.executorch.embeddings import look_up_integers
from edgequant._backends.executorch.program import Finding, module_of
from edgequant._backends.executorch.runtime import open_executorch
from edgequant._backends.job import Draft, Job
from edgequant._backends.protocol import Backend, Host
from edgequant._build.calls import Arrays, Runner
from edgequant._build.decoding import read, read_each
from edgequant._progress import step
from edgequant._quantize.float_operators import operator_name
from edgequant._quantize.insertion import WIDER
from edgequant._report.report import Check
from edgequant._targets import Target
from edgequant._verify.outputs import compare_outputs
from edgequant._verify.quality import Run

from .cache import add_cache, answer_last_token, for_text_runner
from .delegation import delegate, undelegated
from .float_forms import respell_floats
from .forms import prepare

_RUNTIME = "ExecuTorch"


class Xnnpack(Backend[None]):
    options = ("context",)
    files = ("model.pte",)

    def needs(self, target: Target) -> Mapping[str, str]:
        return {"executorch": "executorch"}

    def emit(self, job: Job, draft: Draft) -> None:
        with step("Writing the ExecuTorch program"):
            module = editable(job.simulation)
            look_up_integers(module.graph)
            in_float = prepare(module.graph)
            respell_floats(module.graph)
            interface = interface_of(job, module.graph)
            if decoder := job.captured.decoder:
                add_cache(module.graph, decoder)
                answer_last_token(module.graph)
                interface = for_text_runner(interface, decoder)
            program = delegate(module, interface)
        add_program(draft, program, interface, in_float)
        widened = [node for node in job.simulation.graph.nodes if WIDER in node.meta]
        draft.undelegated += lines(undelegated(program))
        draft.notes += lines(Finding(operator_name(node), module_of(node), node.meta[WIDER]) for node in widened)

    def verify(self, job: Job, draft: Draft, emitted: None) -> Host:
        with step(f"Verifying in {_RUNTIME}"):
            runner, runs = open_executorch(draft.files["pte"][1]), job.affordable_runs(1e9, 2)[:16]
            ports, whole = (draft.inputs, draft.outputs), runner
            if decoder := job.captured.decoder:
                ids, start = max((run.inputs for run in job.runs), key=lambda inputs: inputs[0].size)
                runs = [Run((ids[:, : decoder.chunk * 5 // 4], start), ())]
                ports = draft.inputs, (replace(draft.outputs[0], dynamic_axes=(1,)),)
                whole = partial(_in_pieces, runner, decoder.chunk)
            decibels, steps = compare_outputs(job.simulation, ports, runs, whole, f"{FILE} in {_RUNTIME}")
        draft.checks.append(Check(FILE, _RUNTIME, len(draft.outputs), steps, decibels))
        return Host(runner, _RUNTIME, job.affordable(2e10, 16))


def _in_pieces(runner: Runner, chunk: int, inputs: Arrays) -> Arrays:
    """A text's logits. Those of its end come first, from a cache that was filled in chunks."""
    start, end = np.split(inputs[0][0], [max(inputs[0].size * 7 // 8, 1)])
    read(runner, start, chunk)
    last = read_each(runner, end, len(start))
    return [np.concatenate([read_each(runner, start), last])[None]]
