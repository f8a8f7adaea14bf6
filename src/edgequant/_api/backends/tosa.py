"""The TOSA file, verified in Arm's reference model."""

from edgequant._errors import Error
from edgequant._formats.runtimes import open_tosa
from edgequant._progress import step
from edgequant._report.verification import check_operators
from edgequant._targets.tosa_spec import TosaSpecification

from .job import Draft, Job

_FILE, _RUNTIME = "model.tosa", "the TOSA reference model"


def add(job: Job, draft: Draft) -> None:
    from edgequant._formats import tosa

    if job.target.tosa is None:
        raise Error(f"Target {job.target.name}: the tosa format needs a specification string in the field 'tosa'.")
    spec = TosaSpecification.create_from_string(job.target.tosa)
    data = tosa.write(job.graph, spec)
    draft.add_file("tosa", _FILE, data)
    draft.take_interface()
    with step(f"Verifying in {_RUNTIME}"):
        real = open_tosa(data)
        check = check_operators(
            job.simulation,
            job.graph,
            job.operator_runs,
            file=_FILE,
            runtime=_RUNTIME,
            real=real,
            tapped=lambda taps: open_tosa(tosa.write(job.graph, spec, taps)),
        )
    draft.extend(checks=[check])
    if job.target.runtime == "tosa":
        draft.measure(real, _RUNTIME, job.affordable_runs(2e8, 1))
