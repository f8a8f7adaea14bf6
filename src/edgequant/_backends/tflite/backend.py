"""The plain TFLite file, and the C files for firmware."""

from collections.abc import Callable, Collection, Mapping
from functools import cache

from edgequant._backends.job import Draft, Job
from edgequant._backends.npu import foreseen
from edgequant._backends.protocol import Backend, Host
from edgequant._build.calls import Runner
from edgequant._progress import step
from edgequant._report import Placement
from edgequant._targets import Target
from edgequant._verify.operators import check_operators
from edgequant._verify.quality import encoded

from .firmware import firmware_files
from .legalize import legalize
from .micro.arena import arena_bytes
from .micro.kernels import check_kernels, kernel_warnings, kernels_of
from .runtimes import MicroRuntime, open_litert
from .writer import nodes_by_name, operator_counts, write

_FILE = "model.tflite"
_LITERT, _LITERT_KERNELS, _MICRO = "LiteRT with XNNPACK", "LiteRT's own kernels", "TFLite Micro"


class TFLite(Backend[bytes]):
    options = ("name",)
    files = (_FILE, "{name}.h", "{name}.c", "{name}_test.c")

    def check(self, target: Target) -> None:
        check_kernels(target)

    def needs(self, target: Target) -> Mapping[str, str]:
        return {"tflite_micro": "micro"} if target.runtime == "micro" else {}

    def costs(self, target: Target) -> Collection[str]:
        return ("sram_kib",) if target.runtime == "micro" else ()

    def place(self, job: Job) -> tuple[Placement, ...]:
        self.check(job.target)
        return foreseen(job.derived(legalize), job.target)

    def emit(self, job: Job, draft: Draft) -> bytes:
        data = write(job.derived(legalize))
        draft.add_file("tflite", _FILE, data)
        draft.take_interface(job)
        draft.operators = operator_counts(data)
        return data

    def verify(self, job: Job, draft: Draft, data: bytes) -> Host:
        graph, outputs = job.derived(legalize), len(job.graph.outputs)
        with_taps = cache(lambda *taps: write(graph, taps))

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
            draft.checks.append(check)
            return real

        runtime = _LITERT_KERNELS
        runner = verified(runtime, lambda model, _: open_litert(model, delegate=False))
        host = Host(verified(_LITERT, lambda model, _: open_litert(model)), _LITERT, job.affordable(2e10, 8))
        if job.target.runtime == "micro":
            runtime, runner = _MICRO, verified(_MICRO, MicroRuntime)
            assert isinstance(runner, MicroRuntime)
            kernels = kernels_of(job.target)
            # The host's figure is the larger for a small model, and firmware is often tried on a host first.
            draft.arena_bytes = max(runner.arena_bytes, arena_bytes(data, nodes_by_name(graph, data), kernels))
            draft.costs["sram_kib"] = draft.arena_bytes / 1024
            draft.warnings += kernel_warnings(graph.nodes, kernels)
            host = Host(runner, _MICRO, job.affordable(2e9, 2))
        inputs = encoded(draft.inputs, job.runs[0])
        draft.test_vector = inputs, runner(inputs), runtime
        return host

    def package(self, job: Job, draft: Draft) -> None:
        assert draft.test_vector
        inputs, outputs, runtime = draft.test_vector
        to_flash = next(draft.files[role] for role in ("vela", "neutron", "tflite") if role in draft.files)[1]
        draft.files |= firmware_files(
            to_flash,
            draft.inputs,
            draft.outputs,
            arena_bytes=draft.arena_bytes,
            test_inputs=inputs,
            test_outputs=outputs,
            test_runtime=runtime,
            state=draft.initial_state(job),
            name=job.name,
        )
