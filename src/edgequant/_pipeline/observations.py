"""One pass over the calibration data, and all that is kept of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from edgequant._build.pixel_bytes import to_bytes
from edgequant._capture import Captured
from edgequant._data.samples import Samples
from edgequant._progress import step
from edgequant._quantize.calibration import Ranges, chunk_size
from edgequant._quantize.plan import Plan
from edgequant._recover import Collector, Evidence
from edgequant._verify.quality import Run

from .options import Options

# The runs that are kept to measure the files on: at most so many, and past the first few, so many bytes.
_KEPT_RUNS, _KEPT_BYTES = 100, 16 << 20


@dataclass(frozen=True)
class Observed:
    """All that is kept of the calibration data. `runs` are what the files are measured on; `runs_are` says which."""

    ranges: Ranges
    count: int
    runs: Sequence[Run]
    runs_are: str
    evidence: Evidence | None = None

    def all_inputs(self) -> list[Any]:
        """The held-out runs', then fitted ones. The first may be too few: only a classifier's close calls tell much."""
        inputs: list[Any] = [run.inputs for run in self.runs]
        for chunk in self.evidence.pool.fitted if self.evidence else ():
            inputs += zip(*chunk, strict=True)
        return inputs


def observe(options: Options, captured: Captured, plan: Plan, samples: Samples) -> Observed:
    module = captured.module
    ranges = Ranges(module, plan)
    any_shape = options.dynamic_shapes is not None
    size = 1 if any_shape else chunk_size(module.graph)
    # A budget is judged on samples that were held out, which the fast effort would not do.
    collector = None if options.effort == "fast" and not options.budget else Collector(module.graph, options.seed)
    masks = [index for index, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in ranges.fills]
    seen: list[Run] = []
    held_out: list[Run] = []
    with step("Calibrating", samples.total) as advance:
        for inputs in samples.stream(size, captured.input_names, any_shape=any_shape, masks=masks):
            if captured.pixels and captured.pixels.raw:
                inputs = (torch.from_numpy(to_bytes(inputs[0].numpy(), captured.pixels, inputs[0].shape[1:])),)
            runs = range(len(inputs[0]))
            fitted = collector.begin(len(runs)) if collector else [True] * len(runs)
            outputs = ranges.observe([t.to(options.device) for t in inputs], collector.visit if collector else None)
            if collector:
                collector.end(inputs)
            _keep(held_out, inputs, outputs, [run for run in runs if not fitted[run]])
            if not held_out:
                _keep(seen, inputs, outputs, runs)
            advance(len(runs))
    if not (collector and held_out):
        return Observed(ranges, samples.count, seen, "calibration samples")
    return Observed(ranges, samples.count, held_out, "held-out calibration samples", collector.evidence(size))


def _keep(
    kept: list[Run], inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], runs: Sequence[int]
) -> None:
    most = min(max(_KEPT_BYTES // sum(tensor[0].nbytes for tensor in (*inputs, *outputs)), 4), _KEPT_RUNS)
    for run in runs[: max(most - len(kept), 0)]:
        kept.append(Run(*(tuple(t[run].cpu().numpy().copy() for t in side) for side in (inputs, outputs))))
