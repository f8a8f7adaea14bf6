"""A file against the simulation at its outputs, for a runtime that shows nothing in between.

A value that rounds the other way early in a deep model changes much that follows. So a file that is more than a step
off is held to a yardstick: how far the simulation itself moves when its integers are nudged by one step.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import fx

from edgequant._build.calls import Runner
from edgequant._build.manifest import PortSpec
from edgequant._capture import run_stacked
from edgequant._errors import Error
from edgequant._quantize.qdq import parse

from .quality import Run, encoded, sqnr_db

_FLOAT_DB = 60.0  # Float kernels sum in their own order.
_NUDGED = 1 / 6  # The mean square of the difference between two unrelated roundings, in steps.
_MARGIN_DB = 3.0
_TRIES = 4  # A small model's outputs may happen not to move.

Arrays = list[np.ndarray]


def compare_outputs(
    simulation: fx.GraphModule,
    ports: tuple[Sequence[PortSpec], Sequence[PortSpec]],
    runs: Sequence[Run],
    real: Runner,
    subject: str,
) -> tuple[float, int | None]:
    """The SQNR of the worst output against the simulation, and the most steps that an integer output is off."""
    inputs, outputs = ports
    results = [[p.decode(y) for p, y in zip(outputs, real(encoded(inputs, run)), strict=True)] for run in runs]
    for run, result in zip(runs, results, strict=True):
        if run.outputs and (shapes := [list(y.shape) for y in result]) != (
            expected := [list(y.shape) for y in run.outputs]
        ):
            raise Error(f"{subject} gives the shapes {shapes}, where the model gives {expected}. {ADVICE}")
    given = [as_given(inputs, run) for run in runs]
    got, simulated = _joined(results), _simulate(simulation, given)
    decibels = [_sqnr_db(exact, values) for exact, values in zip(simulated, got, strict=True)]
    steps = {
        index: round(float(np.abs(got[index] - simulated[index]).max()) / port.scale)
        for index, port in enumerate(outputs)
        if port.scale
    }
    doubtful = [index for index, db in enumerate(decibels) if db < _FLOAT_DB and steps.get(index, 2) > 1]
    for seed in range(_TRIES):
        if doubtful:
            nudged = _simulate(simulation, given, torch.Generator().manual_seed(seed))
            doubtful = [i for i in doubtful if decibels[i] < _sqnr_db(simulated[i], nudged[i]) - _MARGIN_DB]
    if doubtful:
        raise Error(
            f"{subject} disagrees with the simulation at the output {outputs[doubtful[0]].name!r} by more than "
            f"rounding explains: their SQNR is {decibels[doubtful[0]]:.1f} dB. {ADVICE}"
        )
    return min(decibels), max(steps.values(), default=None)


def as_given(ports: Sequence[PortSpec], run: Run) -> Arrays:
    """A run's inputs, rounded as the file gets them."""
    return [port.decode(x) for port, x in zip(ports, encoded(ports, run), strict=True)]


def _sqnr_db(exact: np.ndarray, got: np.ndarray) -> float:
    """A mask's infinities must be the same on both sides, and then count for nothing."""
    finite = np.isfinite(exact) & np.isfinite(got)
    if not np.array_equal(exact[~finite], got[~finite], equal_nan=True):
        return -np.inf
    return sqnr_db(exact[finite], got[finite])


def _joined(results: Sequence[Sequence[np.ndarray]]) -> Arrays:
    """Each output's values over all runs, flat."""
    return [np.concatenate([y.ravel() for y in side], dtype=np.float64) for side in zip(*results, strict=True)]


def _simulate(simulation: fx.GraphModule, runs: Sequence[Arrays], random: torch.Generator | None = None) -> Arrays:
    def nudge(node: fx.Node, integers: torch.Tensor) -> torch.Tensor | None:
        qdq = parse(node)
        if not (random and qdq and qdq.quantizes) or (qdq.input.op == "placeholder" and not qdq.dynamic):
            return None
        draw = torch.rand(integers.shape, generator=random)
        moves = (draw < _NUDGED / 2).to(integers.dtype) - (draw > 1 - _NUDGED / 2).to(integers.dtype)
        return torch.where((integers > qdq.qmin) & (integers < qdq.qmax), integers + moves, integers)

    is_stack = len({tuple(x.shape for x in run) for run in runs}) == 1
    results = []
    for group in [runs] if is_stack else [[run] for run in runs]:
        stacked = [torch.from_numpy(np.stack(side)) for side in zip(*group, strict=True)]
        results.append([y.numpy() for y in run_stacked(simulation, stacked, nudge)])
    return _joined(results)


ADVICE = "No build was made. Please report this with the model; meanwhile, overrides= can leave a module in float."
