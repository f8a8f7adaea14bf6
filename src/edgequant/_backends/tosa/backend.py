"""The TOSA file, verified in Arm's reference model."""

from contextlib import suppress
from dataclasses import replace

from edgequant._backends.job import Draft, Job
from edgequant._backends.runtimes import open_tosa
from edgequant._errors import Error
from edgequant._ir import Graph
from edgequant._progress import step
from edgequant._targets import Target
from edgequant._targets.tosa_spec import TosaSpecification
from edgequant._verify.operators import check_operators

FILE, _RUNTIME = "model.tosa", "the TOSA reference model"
_LARGE_MACS = 10**9  # Past this, the reference model takes as long as all the rest of a fast build.


def add(job: Job, draft: Draft) -> None:
    from edgequant._backends import tosa

    asked = specification(job.target)
    try:
        spec, data = asked, tosa.write(job.graph, asked)
    except Error as error:
        if not _is_by_product(job):
            raise
        if not (widened := _widened(job.graph, asked)):
            draft.extend(warnings=[f"There is no {FILE}. {error}"])
            return
        spec, data = widened
        draft.extend(notes=[f"{FILE} needs {spec}, which is more than the NPU's {asked}, so Vela will not take it."])
    draft.add_file("tosa", FILE, data)
    draft.take_interface()
    if _is_by_product(job) and draft.report.effort != "best" and _macs(job.graph) > _LARGE_MACS:
        draft.extend(notes=[f"{FILE} was not run: for so large a model, only effort 'best' waits for {_RUNTIME}."])
        return
    with step(f"Verifying in {_RUNTIME}"):
        real = open_tosa(data)
        check = check_operators(
            job.simulation,
            job.graph,
            job.operator_runs,
            file=FILE,
            runtime=_RUNTIME,
            real=real,
            tapped=lambda taps: open_tosa(tosa.write(job.graph, spec, taps)),
        )
    draft.extend(checks=[check])
    if job.target.runtime == "tosa":
        draft.measure(real, _RUNTIME, job.affordable_runs(2e8, 1))


def specification(target: Target) -> TosaSpecification:
    if target.tosa is None:
        raise Error(f"Target {target.name}: the tosa format needs a specification string in the field 'tosa'.")
    return TosaSpecification.create_from_string(target.tosa)


def _is_by_product(job: Job) -> bool:
    """Whether another file is the one to run, so that what TOSA lacks is no reason to make no build."""
    return job.target.runtime != "tosa" and job.target.formats[0] != "tosa"


def _macs(graph: Graph) -> int:
    weighted = (node for node in graph.nodes if node.kind in ("conv", "conv_transpose", "linear"))
    return sum(node.output.size * node.inputs[1].size // node.inputs[1].shape[0] for node in weighted)


def _widened(graph: Graph, spec: TosaSpecification) -> tuple[TosaSpecification, bytes] | None:
    """The nearest specification that holds the graph, and the file."""
    from edgequant._backends import tosa

    with_float = replace(spec, profiles=spec.profiles | {"FP"})
    standard = (replace(each, extensions=each.extensions - {"u55"}) for each in (spec, with_float))
    for wider in (with_float, *standard):
        with suppress(Error):
            return wider, tosa.write(graph, wider)
    return None
