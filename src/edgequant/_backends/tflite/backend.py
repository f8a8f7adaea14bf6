"""The plain TFLite file, and the C files for firmware."""

from collections.abc import Callable
from functools import cache, partial

from edgequant._backends import tflite
from edgequant._backends.job import Draft, Job
from edgequant._backends.runtimes import MicroRuntime, Runner, open_litert
from edgequant._progress import step
from edgequant._verify.operators import check_operators
from edgequant._verify.quality import encoded

from .firmware import firmware_files

_FILE = "model.tflite"
_LITERT, _LITERT_KERNELS, _MICRO = "LiteRT with XNNPACK", "LiteRT's own kernels", "TFLite Micro"


def add(job: Job, draft: Draft) -> None:
    graph = tflite.legalize(job.graph, job.target)
    data, outputs = tflite.write(graph), len(graph.outputs)
    draft.add_file("tflite", _FILE, data)
    draft.take_interface()
    draft.update(operators=tflite.operator_counts(data))
    with_taps = cache(lambda *taps: tflite.write(graph, taps))

    def verified(runtime: str, opener: Callable[[bytes, int], Runner]) -> Runner:
        with step(f"Verifying in {runtime}"):
            real = opener(data, outputs)
            check = check_operators(
                job.simulation,
                job.graph,
                job.operator_runs,
                file=_FILE,
                runtime=runtime,
                real=real,
                tapped=lambda taps: opener(with_taps(*taps), outputs + len(taps)),
                legalized=graph,
            )
        draft.extend(checks=[check])
        return real

    runtime, runner = _LITERT_KERNELS, verified(_LITERT_KERNELS, lambda model, _: open_litert(model, delegate=False))
    delegated = verified(_LITERT, lambda model, _: open_litert(model))
    if job.target.runtime == "micro":
        runtime, runner = _MICRO, verified(_MICRO, MicroRuntime)
        assert isinstance(runner, MicroRuntime)
        draft.update(arena_bytes=runner.arena_bytes)
        draft.measure(runner, _MICRO, job.affordable_runs(2e9, 2))
    else:
        draft.measure(delegated, _LITERT, job.affordable_runs(2e10, 8))
    inputs = encoded(draft.inputs, job.runs[0])
    draft.test_vector = inputs, runner(inputs), runtime


def add_firmware(job: Job, draft: Draft) -> None:
    assert draft.test_vector
    inputs, outputs, runtime = draft.test_vector
    to_flash = next(draft.files[role] for role in ("vela", "neutron", "tflite") if role in draft.files)[1]
    write = partial(firmware_files, arena_bytes=draft.report.arena_bytes, test_runtime=runtime)
    draft.files |= write(to_flash, draft.inputs, draft.outputs, test_inputs=inputs, test_outputs=outputs)
