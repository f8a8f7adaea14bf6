"""One pass over the calibration data, and all that is kept of it."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from edgequant._build.pixel_bytes import to_bytes
from edgequant._capture import Captured
from edgequant._data.draws import Reservoir, one_in
from edgequant._data.samples import Runs, Samples
from edgequant._progress import step
from edgequant._quantize.calibration import Ranges, chunk_size
from edgequant._quantize.plan import Plan
from edgequant._recover import Collector, Evidence
from edgequant._verify.quality import Run

from .options import Options

FEWEST_SAMPLES = 16  # Of fewer, none can be spared from the ranges.
_FITTED, _VALIDATION, _HELD_OUT = range(3)
_ONE_HELD_OUT_IN, _ONE_TO_VALIDATE_IN = 7, 10
_KEPT = 100, 100, 16 << 20  # Of each role: so many runs, and past the first few, so many bytes.


@dataclass(frozen=True)
class Observed:
    """An even choice of the runs in each role.

    `fitted` ones set ranges and weights. `validation` ones set ranges, and judge recovery and a budget's candidates.
    `held_out` ones set nothing, and give the report's figures. `samples` counts all that were read.
    """

    ranges: Ranges
    samples: int
    fitted: Sequence[Run]
    validation: Sequence[Run]
    held_out: Sequence[Run]
    evidence: Evidence | None

    @property
    def seen(self) -> list[Run]:
        return [*self.validation, *self.fitted]


def observe(options: Options, captured: Captured, plan: Plan, samples: Samples) -> Observed:
    graph, ranges = captured.module.graph, Ranges(captured.module, plan)
    any_shape = options.dynamic_shapes is not None
    size = 1 if any_shape else chunk_size(graph)
    masks = [index for index, node in enumerate(graph.find_nodes(op="placeholder")) if node in ranges.fills]
    chunks = samples.stream(size, captured.input_names, any_shape=any_shape, masks=masks)
    if (pixels := captured.pixels) and pixels.raw:
        chunks = ((torch.from_numpy(to_bytes(x.numpy(), pixels, x.shape[1:])),) for (x,) in chunks)
    batch = max(len(tensor) if tensor.ndim > 1 else 1 for tensor in samples.binding.tensors)
    collector = None if options.effort == "fast" else Collector(graph, options.seed)
    rng = random.Random(options.seed)
    kept = [Reservoir[Run](*_KEPT, rng) for _ in range(3)]
    with step("Calibrating", samples.total) as advance:
        for inputs, numbers, roles in _with_roles(chunks, max(-(-FEWEST_SAMPLES // batch), 3), rng):
            fitted = [role == _FITTED for role in roles if role != _HELD_OUT]
            if collector:
                collector.begin(fitted)
            on_device = [tensor.to(options.device) for tensor in inputs]
            outputs = ranges.observe(on_device, collector.visit if collector else None, numbers, len(fitted))
            if collector:
                collector.end(inputs)
            for index, role in enumerate(roles):
                run = Run.of(inputs, outputs, index, numbers[index])
                kept[role].offer(run, sum(array.nbytes for array in (*run.inputs, *run.outputs)))
            advance(len(roles))
    runs = [reservoir.items() for reservoir in kept]
    evidence = collector.evidence(size) if collector and runs[_VALIDATION] else None
    return Observed(ranges, samples.count * batch, runs[_FITTED], runs[_VALIDATION], runs[_HELD_OUT], evidence)


def _with_roles(
    chunks: Iterator[Runs], fewest_runs: int, rng: random.Random
) -> Iterator[tuple[Runs, list[int], list[int]]]:
    """Each chunk with its held-out runs last, and each run's place in the data and its role."""
    first: list[Runs] = []
    while (count := sum(len(chunk[0]) for chunk in first)) < fewest_runs and (chunk := next(chunks, None)):
        first.append(chunk)
    # Generators of their own, so that a run's role does not depend on the size of the chunks.
    holds_out, validates = (one_in(n, random.Random(rng.random())) for n in (_ONE_HELD_OUT_IN, _ONE_TO_VALIDATE_IN))
    roles = (_HELD_OUT if pick and count >= fewest_runs else int(next(validates)) for pick in holds_out)
    start = 0
    for chunk in itertools.chain(first, chunks):
        mine = list(itertools.islice(roles, len(chunk[0])))
        order = sorted(range(len(mine)), key=lambda index: mine[index] == _HELD_OUT)
        moved = chunk if order == sorted(order) else tuple(tensor[torch.tensor(order)] for tensor in chunk)
        yield moved, [start + index for index in order], [mine[index] for index in order]
        start += len(mine)
