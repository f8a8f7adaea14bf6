"""An ExecuTorch program for its XNNPACK delegate, verified in ExecuTorch's runtime."""

from edgequant._backends.executorch.clusters import editable
from edgequant._backends.executorch.direct import FILE, add_program, affordable_runs, interface_of, lines
from edgequant._backends.executorch.embeddings import look_up_integers
from edgequant._backends.executorch.program import Finding, module_of
from edgequant._backends.job import Draft, Job
from edgequant._backends.runtimes import open_executorch
from edgequant._progress import step
from edgequant._quantize.float_operators import operator_name
from edgequant._quantize.insertion import WIDER
from edgequant._report.report import Check
from edgequant._verify.outputs import compare_outputs

from .delegation import delegate, undelegated
from .forms import prepare

_RUNTIME = "ExecuTorch"


def add(job: Job, draft: Draft) -> None:
    with step("Writing the ExecuTorch program"):
        module = editable(job.simulation)
        look_up_integers(module.graph)
        in_float = prepare(module.graph)
        interface = interface_of(job, module.graph)
        program = delegate(module, interface)
    add_program(draft, program, interface, in_float)
    widened = [node for node in job.simulation.graph.nodes if WIDER in node.meta]
    wider = (Finding(operator_name(node), module_of(node), node.meta[WIDER]) for node in widened)
    draft.extend(undelegated=lines(undelegated(program)), notes=lines(wider))

    with step(f"Verifying in {_RUNTIME}"):
        runner, runs = open_executorch(program.data), affordable_runs(job, 1e9, 2)[:16]
        ports = interface.inputs, interface.outputs
        decibels, steps = compare_outputs(job.simulation, ports, runs, runner, f"{FILE} in {_RUNTIME}")
    draft.extend(checks=[Check(FILE, _RUNTIME, len(interface.outputs), steps, decibels)])
    draft.measure(runner, _RUNTIME, affordable_runs(job, 2e10, 16))
