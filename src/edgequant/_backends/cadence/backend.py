"""An ExecuTorch program of Cadence's operators. No host can run it, so their arithmetic is evaluated instead."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import fx

from edgequant._backends.executorch.clusters import editable
from edgequant._backends.executorch.direct import FILE, add_program, interface_of
from edgequant._backends.executorch.embeddings import look_up_integers
from edgequant._backends.executorch.program import module_of, write
from edgequant._backends.job import Draft, Job
from edgequant._backends.protocol import Backend, Host
from edgequant._capture import run_stacked
from edgequant._errors import Error
from edgequant._progress import step
from edgequant._report.report import Check
from edgequant._targets import Target
from edgequant._verify.outputs import ADVICE, as_given
from edgequant._verify.quality import Run, encoded

from .fusion import convert_with_own_kernels, fuse
from .kernels import Evaluator
from .legalize import legalize, require_registered
from .library import Library

_MODEL = "a model of Cadence's C++ kernels"
_NOT_RUN = (
    "No vendor kernel was run: ExecuTorch's host runtime has none of Cadence's. Each fused operator's arguments were "
    "evaluated with the arithmetic of the generic C++ kernels."
)


class Cadence(Backend[Evaluator]):
    files = ("model.pte",)

    def needs(self, target: Target) -> Mapping[str, str]:
        return {"executorch": "executorch"}

    def emit(self, job: Job, draft: Draft) -> Evaluator:
        library = Library.of(job.target)
        with step("Writing the ExecuTorch program"):
            module = editable(job.simulation)
            look_up_integers(module.graph)
            in_float = fuse(module.graph, library)
            interface = interface_of(job, module.graph)
            convert_with_own_kernels(module.graph)
            legalize(module, interface.examples, library)
            program = write(module, interface)
        require_registered(program.registered, program.kernels, library)
        add_program(draft, program, interface, in_float)
        return Evaluator(module)

    def verify(self, job: Job, draft: Draft, kernels: Evaluator) -> Host:
        with step(f"Verifying in {_MODEL}"):
            draft.checks.append(_check_operators(job.simulation, kernels, draft, job.affordable_runs(2e9, 2)[:4]))
        draft.notes.append(_NOT_RUN)
        return Host(kernels, None, job.affordable(2e9, 2))


def _check_operators(simulation: fx.GraphModule, kernels: Evaluator, draft: Draft, runs: Sequence[Run]) -> Check:
    """The simulation goes on with the kernels' value of each tensor, so each operator is judged on the same inputs."""
    worst = 0

    def compare(place: str, got: np.ndarray, expected: np.ndarray) -> None:
        nonlocal worst
        if got.shape != expected.shape:
            raise Error(f"{FILE} has the shape {list(got.shape)} at {place}, not {list(expected.shape)}. {ADVICE}")
        worst = max(worst, int(np.abs(got.astype(np.int64) - expected).max(initial=0)))
        if worst > 1:
            raise Error(f"{FILE} in {_MODEL} is {worst} integer steps from the simulation at {place}. {ADVICE}")

    def visit(node: fx.Node, expected: torch.Tensor) -> torch.Tensor | None:
        if (got := kernels.values.get(node.name)) is None:
            return None
        compare(module_of(node) or "the model's own forward", got.numpy(), expected[0].numpy())
        return got[None]

    for run in runs:
        results = kernels(encoded(draft.inputs, run))
        simulated = run_stacked(simulation, [torch.from_numpy(x)[None] for x in as_given(draft.inputs, run)], visit)
        for port, got, (expected,) in zip(draft.outputs, results, simulated, strict=True):
            if port.scale:
                compare(f"the output {port.name!r}", got, port.encode(expected.numpy()))
            elif not np.allclose(got, expected, 1e-3, 1e-5, equal_nan=True):
                raise Error(f"{FILE} in {_MODEL} disagrees with the simulation at the output {port.name!r}. {ADVICE}")
    return Check(FILE, _MODEL, max(len(kernels.values), len(draft.outputs)), worst)
