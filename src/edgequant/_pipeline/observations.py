"""From samples to the numbers of a quantized model: one pass over the data, then a fit for any selection."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from edgequant._data.samples import Samples
from edgequant._progress import step
from edgequant._quantize.calibration import Ranges, chunk_size
from edgequant._quantize.plan import Plan
from edgequant._quantize.planner import make_plan
from edgequant._quantize.selection import Selection
from edgequant._recover import Collector, Evidence, Fit, nearest, recover
from edgequant._verify.quality import Run

from .problem import Problem

__all__ = ["Fit", "Observed", "fit", "observe"]

# The runs that are kept to measure the files on: at most so many, and past the first few, so many bytes.
_KEPT_RUNS, _KEPT_BYTES = 100, 16 << 20
_TOO_FEW = "One calibration sample is too few to both fit and check, so only ranges were used. Pass about a hundred."


@dataclass(frozen=True)
class Observed:
    """All that is kept of the calibration data. `runs` are what the files are measured on; `runs_are` says which."""

    selection: Selection
    plan: Plan
    ranges: Ranges
    count: int
    runs: Sequence[Run]
    runs_are: str
    evidence: Evidence | None = None


def observe(problem: Problem, samples: Samples) -> Observed:
    module = problem.captured.module
    plan = make_plan(module.graph, problem.target, problem.selection)
    ranges = Ranges(module, plan)
    any_shape = problem.dynamic_shapes is not None
    size = 1 if any_shape else chunk_size(module.graph)
    collector = None if problem.effort == "fast" else Collector(module.graph, problem.seed)
    masks = [index for index, node in enumerate(module.graph.find_nodes(op="placeholder")) if node in ranges.fills]
    seen: list[Run] = []
    held_out: list[Run] = []
    with step("Calibrating", samples.total) as advance:
        for inputs in samples.stream(size, problem.captured.input_names, any_shape=any_shape, masks=masks):
            runs = range(len(inputs[0]))
            fitted = collector.begin(len(runs)) if collector else [True] * len(runs)
            outputs = ranges.observe([t.to(problem.device) for t in inputs], collector.visit if collector else None)
            if collector:
                collector.end(inputs)
            _keep(held_out, inputs, outputs, [run for run in runs if not fitted[run]])
            if not held_out:
                _keep(seen, inputs, outputs, runs)
            advance(len(runs))
    if not (collector and held_out):
        return Observed(problem.selection, plan, ranges, samples.count, seen, "calibration samples")
    return Observed(
        problem.selection,
        plan,
        ranges,
        samples.count,
        held_out,
        "held-out calibration samples",
        collector.evidence(size),
    )


def _keep(
    kept: list[Run], inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], runs: Sequence[int]
) -> None:
    most = min(max(_KEPT_BYTES // sum(tensor[0].nbytes for tensor in (*inputs, *outputs)), 4), _KEPT_RUNS)
    for run in runs[: max(most - len(kept), 0)]:
        kept.append(Run(*(tuple(t[run].cpu().numpy().copy() for t in side) for side in (inputs, outputs))))


def fit(problem: Problem, observed: Observed) -> Fit:
    """The problem may have another selection or a lower effort than the one that was observed with."""
    module, plan = problem.captured.module, observed.plan
    if problem.selection is not observed.selection:
        plan = make_plan(module.graph, problem.target, problem.selection)
    plain = nearest(module, plan, observed.ranges)
    if problem.effort == "fast":
        return plain
    if observed.evidence is None:
        return replace(plain, notes=(_TOO_FEW,))
    learn = problem.effort == "best"
    return recover(plain, observed.ranges, observed.evidence, problem.device, problem.seed, learn=learn)
