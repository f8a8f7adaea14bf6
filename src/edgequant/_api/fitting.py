"""From samples to the numbers of a quantized model: one pass over the data, then a fit for any selection."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from edgequant._capture import Samples
from edgequant._progress import step
from edgequant._quantize.calibration import Ranges, chunk_size
from edgequant._quantize.parameters import Parameters, round_to_nearest
from edgequant._quantize.plan import Plan
from edgequant._quantize.planning import make_plan
from edgequant._report.quality import Run

from .problem import Problem

# The runs that are kept to measure the files on: at most so many, and past the first few, so many bytes.
_KEPT_RUNS, _KEPT_BYTES = 100, 16 << 20


@dataclass(frozen=True)
class Observed:
    """All that is kept of the calibration data. `runs` are what the files are measured on; `runs_are` says which."""

    ranges: Ranges
    count: int
    runs: Sequence[Run]
    runs_are: str


@dataclass(frozen=True)
class Fit:
    """`module` is the float graph that the plan and the parameters are for."""

    module: fx.GraphModule
    plan: Plan
    parameters: Parameters
    notes: tuple[str, ...] = ()


def observe(problem: Problem, samples: Samples) -> Observed:
    module, kept = problem.captured.module, []
    ranges = Ranges(module, make_plan(module.graph, problem.target, problem.selection))
    any_shape = problem.dynamic_shapes is not None
    size = 1 if any_shape else chunk_size(module.graph)
    with step("Calibrating", samples.total) as advance:
        for inputs in samples.stream(size, problem.captured.input_names, any_shape=any_shape):
            outputs = ranges.observe([tensor.to(problem.device) for tensor in inputs])
            most = min(max(_KEPT_BYTES // sum(tensor[0].nbytes for tensor in (*inputs, *outputs)), 4), _KEPT_RUNS)
            for index in range(min(len(inputs[0]), most - len(kept))):
                kept.append(Run(*(tuple(t[index].cpu().numpy().copy() for t in side) for side in (inputs, outputs))))
            advance(len(inputs[0]))
    return Observed(ranges, samples.count, kept, "calibration samples")


def fit(problem: Problem, observed: Observed) -> Fit:
    """The problem may have another selection or a lower effort than the one that was observed with."""
    module = problem.captured.module
    plan = make_plan(module.graph, problem.target, problem.selection, observed.ranges.observed)
    return Fit(module, plan, round_to_nearest(plan, observed.ranges.of))
