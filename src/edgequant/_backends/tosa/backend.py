"""The TOSA file, verified in Arm's reference model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from edgequant._backends.job import Draft, Job
from edgequant._backends.npu import foreseen
from edgequant._backends.protocol import Backend, Host
from edgequant._errors import Error
from edgequant._ir import Graph, Tensor
from edgequant._progress import step
from edgequant._report import Placement
from edgequant._targets import Target
from edgequant._targets.tosa_spec import TosaSpecification
from edgequant._verify.operators import check_operators
from edgequant._verify.work import work_of

from .runtime import open_tosa

FILE, _RUNTIME = "model.tosa", "the TOSA reference model"
_LARGE_MACS = 10**9  # Past this, the reference model takes as long as all the rest of a fast build.
_MOST_CALLS = 500  # The reference model reads the whole file for each.


class Tosa(Backend[TosaSpecification | None]):
    fields = ("tosa",)
    files = (FILE,)

    def needs(self, target: Target) -> Mapping[str, str]:
        return {"tosa_serializer": "arm"}

    def place(self, job: Job) -> tuple[Placement, ...]:
        write(job.graph, specification(job.target))  # For what it refuses.
        return foreseen(job.graph, job.target)

    def emit(self, job: Job, draft: Draft) -> TosaSpecification | None:
        """Gives the specification that the file is written to, if there is a file."""
        spec = asked = specification(job.target)
        try:
            data = write(job.graph, asked)
        except Error as error:
            if not _is_by_product(job):
                raise
            if not (widened := _widened(job.graph, asked)):
                draft.warnings.append(f"There is no {FILE}. {error}")
                return None
            spec, data = widened
            draft.notes.append(f"{FILE} needs {spec}, which is more than the NPU's {asked}, so Vela will not take it.")
        draft.add_file("tosa", FILE, data)
        draft.take_interface(job)
        return spec

    def verify(self, job: Job, draft: Draft, spec: TosaSpecification | None) -> Host | None:
        if spec is None:
            return None
        if _is_by_product(job) and job.effort != "best" and work_of(job.captured.module.graph, 0) > _LARGE_MACS:
            draft.notes.append(f"{FILE} was not run: for so large a model, only effort 'best' waits for {_RUNTIME}.")
            return None
        with step(f"Verifying in {_RUNTIME}"):
            real = open_tosa(draft.files["tosa"][1])
            check = check_operators(
                job.simulation,
                job.graph,
                job.operator_runs,
                file=FILE,
                runtime=_RUNTIME,
                real=real,
                tapped=lambda taps: open_tosa(write(job.graph, spec, taps)),
            )
        draft.checks.append(check)
        return Host(real, _RUNTIME, min(job.affordable(2e8, 1), _MOST_CALLS)) if job.target.runtime == "tosa" else None


def specification(target: Target) -> TosaSpecification:
    return TosaSpecification.create_from_string(target.tosa or "")


def write(graph: Graph, spec: TosaSpecification, taps: Sequence[Tensor] = ()) -> bytes:
    from . import writer  # It imports Arm's serializer.

    return writer.write(graph, spec, taps)


def _is_by_product(job: Job) -> bool:
    """Whether another file is the one to run, so that what TOSA lacks is no reason to make no build."""
    return job.target.runtime != "tosa" and job.target.formats[0] != "tosa"


def _widened(graph: Graph, spec: TosaSpecification) -> tuple[TosaSpecification, bytes] | None:
    """The nearest specification that holds the graph, and the file."""
    with_float = replace(spec, profiles=spec.profiles | {"FP"})
    standard = (replace(each, extensions=each.extensions - {"u55"}) for each in (spec, with_float))
    for wider in (with_float, *standard):
        with suppress(Error):
            return wider, write(graph, wider)
    return None
