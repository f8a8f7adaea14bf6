"""One pass over the calibration data, and all that is kept of it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from edgequant._build.pixel_bytes import to_bytes
from edgequant._capture import Captured
from edgequant._data.draws import Reservoir
from edgequant._data.samples import Samples
from edgequant._progress import step
from edgequant._quantize.calibration import Ranges, chunk_size
from edgequant._quantize.plan import Plan
from edgequant._recover import Collector, Evidence
from edgequant._verify.quality import Run

from .options import Options
from .roles import FEWEST_SAMPLES, FITTED, HELD_OUT, VALIDATION, with_roles
from .streams import Streams

_KEPT = 100, 100, 16 << 20  # Of each role: so many runs, and past the first few, so many bytes.


@dataclass(frozen=True)
class Observed:
    """An even choice of the runs in each role.

    `fitted` ones set ranges and weights. `validation` ones set ranges, and judge recovery and a budget's candidates.
    `held_out` ones set nothing, and give the report's figures. `samples` counts all that were read.
    For a model with state the runs are single steps, and `streams` has what the closed loop is judged on.
    """

    ranges: Ranges
    samples: int
    fitted: Sequence[Run]
    validation: Sequence[Run]
    held_out: Sequence[Run]
    evidence: Evidence | None
    streams: Streams | None = None

    def runs(self, *roles: int) -> list[Run]:
        return [run for role in roles for run in (self.fitted, self.validation, self.held_out)[role]]

    @property
    def seen(self) -> list[Run]:
        return [*self.validation, *self.fitted]


def observe(options: Options, captured: Captured, plan: Plan, samples: Samples) -> Observed:
    graph, ranges = captured.module.graph, Ranges(captured.module, plan)
    any_shape = options.any_shape
    size = 1 if any_shape else chunk_size(graph)
    masks = [index for index, node in enumerate(graph.find_nodes(op="placeholder")) if node in ranges.fills]
    held = {pair.input for pair in captured.state}
    given = enumerate(zip(captured.input_names, samples.binding.tensors, strict=False))
    if samples.are_streams:
        chunks = samples.streams({name: example for index, (name, example) in given if index not in held})
    else:
        chunks = samples.stream(size, captured.input_names, any_shape=any_shape, masks=masks)
    if (pixels := captured.pixels) and pixels.raw:
        chunks = ((torch.from_numpy(to_bytes(x.numpy(), pixels, x.shape[1:])),) for (x,) in chunks)
    batch = max(len(tensor) if tensor.ndim > 1 else 1 for tensor in samples.binding.tensors)
    collector = None if options.effort == "fast" else Collector(graph, options.seed)
    rng = random.Random(options.seed)
    kept = [Reservoir[Run](*_KEPT, rng) for _ in range(3)]
    streams = Streams(captured, rng) if samples.are_streams else None
    cast = streams.cast(chunks, size) if streams else with_roles(chunks, max(-(-FEWEST_SAMPLES // batch), 3), rng)
    with step("Calibrating", samples.total) as advance:
        for inputs, numbers, roles in cast:
            fitted = [role == FITTED for role in roles if role != HELD_OUT]
            if collector:
                collector.begin(fitted)
            on_device = [tensor.to(options.device) for tensor in inputs]
            outputs = ranges.observe(on_device, collector.visit if collector else None, numbers, len(fitted))
            if collector:
                collector.end(inputs)
            for index, role in enumerate(roles):
                run = Run.of(inputs, () if captured.decoder else outputs, index, numbers[index])
                kept[role].offer(run, sum(array.nbytes for array in (*run.inputs, *run.outputs)))
            advance(len(roles))
    runs = [reservoir.items() for reservoir in kept]
    evidence = collector.evidence(size) if collector and runs[VALIDATION] else None
    count, streams = samples.count * batch, streams if captured.state else None
    return Observed(ranges, count, runs[FITTED], runs[VALIDATION], runs[HELD_OUT], evidence, streams)
