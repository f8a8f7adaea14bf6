"""The C files, verified on the host and then on the target's core in QEMU."""

from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from edgequant._backends.firmware import array_source, test_arrays
from edgequant._backends.job import Draft, Job
from edgequant._backends.protocol import Backend, Host
from edgequant._build.calls import Arrays, Runner
from edgequant._capture import run_stacked
from edgequant._errors import Error
from edgequant._ir import Tensor
from edgequant._progress import step
from edgequant._report import Core, LayerCost
from edgequant._targets import Target
from edgequant._verify.operators import check_operators
from edgequant._verify.quality import encoded

from .arena_image import CModel
from .board import BoardProgram, BoardRun, board_obstacle
from .host import NO_COMPILER, HostProgram, host_compiler
from .kernel_set import KERNEL_SETS
from .source import Program, write_program

_HOST = "a host process"
_LITTLE_WORK = 3e8  # Multiplications that take less time than optimizing them would.
_BEYOND_ANY_BUDGET = 2.0**53


class PlainC(Backend[Program]):
    fields = ("c",)
    options = ("name",)
    files = ("{name}.c", "{name}.h", "{name}_test.c")

    def costs(self, target: Target) -> Collection[str]:
        assert target.c
        return ("sram_kib", "cycles") if host_compiler() and not board_obstacle(target.c.core) else ("sram_kib",)

    def emit(self, job: Job, draft: Draft) -> Program:
        assert job.target.c
        with step("Writing C"):
            program = write_program(job.graph, KERNEL_SETS[job.target.c.kernels], job.name)
        draft.take_interface(job)
        model = program.model(draft.inputs, draft.outputs, draft.initial_state(job))
        draft.add_file("c_source", f"{job.name}.c", model.source)
        draft.files["c_header"] = f"{job.name}.h", model.header
        draft.operators = dict(Counter(layer.node.kind for layer in program.layers).most_common())
        draft.notes.append(f"Calling this build compiles {job.name}.c with the host's C compiler, and runs it.")
        draft.arena_bytes = program.arena.size
        draft.costs |= {"flash_kib": program.estimated_bytes / 1024, "sram_kib": program.arena.size / 1024}
        return program

    def verify(self, job: Job, draft: Draft, program: Program) -> Host:
        assert job.target.c
        model = program.model(draft.inputs, draft.outputs, draft.initial_state(job))
        calls = job.affordable(5e9, 4)
        if not host_compiler():
            draft.notes.append(f"{job.name}.c was not compiled or run, and its accuracy is simulated: {NO_COMPILER}.")
            _note_unmeasured(job, draft, program, "there is no run on the host to compare it with")
            return Host(_simulation(job, draft), None, calls)
        with step(f"Verifying {job.name}.c on the host"):
            host = _verified_on_host(
                job, draft, program, model, calls if job.captured.state else min(calls, len(job.runs))
            )
        _add_test_vector(job, draft, program, host)
        if obstacle := board_obstacle(job.target.c.core):
            _note_unmeasured(job, draft, program, obstacle)
        else:
            with step(f"Running {job.name}.c in QEMU"):
                _verify_on_board(job, draft, program, model, host)
        return Host(host, _HOST, calls)


def _verified_on_host(job: Job, draft: Draft, program: Program, model: CModel, calls: int) -> Runner:
    def compiled(traced: bool, count: int) -> HostProgram:
        return HostProgram(model, traced=traced, little_work=count <= job.affordable(_LITTLE_WORK, 0))

    with ThreadPoolExecutor() as pool:
        host, traced = pool.map(compiled, (False, True), (calls, len(job.operator_runs)))

    def tapped(taps: Sequence[Tensor]) -> Runner:
        def run(inputs: Arrays) -> Arrays:
            outputs = traced(inputs)
            values = program.values(inputs, traced.trace())
            return outputs + [values[tap] for tap in taps]

        return run

    graphs, file = (job.simulation, job.graph), f"{job.name}.c"
    draft.checks.append(check_operators(*graphs, job.operator_runs, file=file, runtime=_HOST, real=host, tapped=tapped))
    return host


def _add_test_vector(job: Job, draft: Draft, program: Program, host: Runner) -> None:
    inputs = encoded(draft.inputs, job.runs[0])
    vectors = test_arrays(job.name, "input", draft.inputs, inputs)
    vectors |= test_arrays(job.name, "output", draft.outputs, host(inputs))
    draft.files["c_header"] = (
        f"{job.name}.h",
        program.model(draft.inputs, draft.outputs, draft.initial_state(job), vectors).header,
    )
    draft.files["c_test"] = f"{job.name}_test.c", array_source(job.name, vectors)


def _verify_on_board(job: Job, draft: Draft, program: Program, model: CModel, host: Runner) -> None:
    """The file as it is gives the totals. A copy that also counts by layer is run on another sample."""
    assert job.target.c
    core, samples = job.target.c.core, [encoded(draft.inputs, run) for run in (job.runs[0], job.runs[-1])]

    def built_and_run(layers: int, inputs: Arrays) -> tuple[int, BoardRun | None]:
        board = BoardProgram(model, core, layers=layers)
        return board.flash_bytes, board(inputs) if board.fits else None

    with ThreadPoolExecutor() as pool:
        (flash, whole), (_, traced) = pool.map(built_and_run, (0, len(program.layers)), samples)
    if whole is None or traced is None:
        _note_unmeasured(job, draft, program, "it does not fit the memory of QEMU's board")
        draft.costs["cycles"] = _BEYOND_ANY_BUDGET
        return
    for run, inputs in zip((whole, traced), samples, strict=True):
        if any(a.tobytes() != b.tobytes() for a, b in zip(run.outputs, host(inputs), strict=True)):
            raise Error(
                f"{job.name}.c gives other results on {core} in QEMU than on the host, so no build was made. "
                "Please report this with the model and the versions of arm-none-eabi-gcc and QEMU."
            )
    draft.core = Core(core, whole.instructions, whole.stack_bytes, flash)
    ram = program.arena.size + whole.stack_bytes
    draft.costs |= {"flash_kib": flash / 1024, "sram_kib": ram / 1024, "cycles": whole.instructions}
    draft.layer_costs = _by_module(program, traced.by_layer)


def _by_module(program: Program, instructions: Sequence[int]) -> tuple[LayerCost, ...]:
    costs: dict[str, LayerCost] = {}
    layers = ((layer, program.arena.in_use[stage]) for stage in program.stages for layer in stage.layers)
    for (layer, in_use), count in zip(layers, instructions, strict=True):
        before = costs.get(module := layer.node.origin.module, LayerCost(module, 0))
        costs[module] = LayerCost(module, before.cycles + count, max(before.sram_bytes, in_use))
    return tuple(costs.values())


def _note_unmeasured(job: Job, draft: Draft, program: Program, reason: str) -> None:
    assert job.target.c
    draft.notes.append(
        f"{job.name}.c was not run on {job.target.c.core}: {reason}. So instructions and stack are unknown, and "
        f"flash is an estimate: {program.estimated_bytes:,} bytes, of which {program.constant_bytes:,} are weights."
    )


def _simulation(job: Job, draft: Draft) -> Runner:
    def run(inputs: Arrays) -> Arrays:
        real = (torch.from_numpy(port.decode(array))[None] for port, array in zip(draft.inputs, inputs, strict=True))
        outputs = run_stacked(job.simulation, list(real))
        return [port.encode(tensor[0].numpy()) for port, tensor in zip(draft.outputs, outputs, strict=True)]

    return run
