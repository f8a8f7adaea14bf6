"""The report against the truth: its SQNR and interval beside the same file's SQNR on fresh data.

Each model is compiled for `litert` from 100 samples, with five seeds, on its own data and on a heavy-tailed variant in
which every sample is scaled by a log-normal factor with a deviation of 1.2. Odd seeds, and the two large models, take
the fast effort. `tricky` stands for the 40 small models of tests/tricky_models.py, whose samples are drawn anew for
each seed. A build is good if its fresh SQNR is at least 25 dB, and no more than 3 dB below the report's figure.
"""

import logging
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import edgequant as eq
from benchmarks.case import ROOT, Case
from benchmarks.results import Row

WORKLOADS = ("tricky", "kws", "vww", "resnet18", "efficientnet_lite0")
LARGE = WORKLOADS[3:]
SEEDS, CALIBRATION, FRESH, FRESH_IF_LARGE = range(5), 100, 400, 50
Calls = Sequence[tuple[torch.Tensor, ...]]


class Outcome(NamedTuple):
    figure: float
    low: float
    fresh: float
    warnings: tuple[str, ...]


def run(case: Case) -> Iterator[Row]:
    logging.getLogger("edgequant").disabled = True
    for is_heavy in (False, True):
        found = [
            outcome(model, *(heavy_tailed(calls) if is_heavy else calls for calls in data), seed, case.name in LARGE)
            for seed in SEEDS
            for model, *data in _problems(case, seed)
        ]
        good = [each for each in found if each.fresh >= max(25, each.figure - 3)]
        yield (
            "The report on fresh data",
            {
                "Data": "heavy-tailed" if is_heavy else "own",
                "Builds": len(found),
                "Within or above the interval": sum(each.fresh >= each.low for each in found),
                "6 dB below, unwarned": sum(each.fresh <= each.figure - 6 and not each.warnings for each in found),
                "Good": len(good),
                "Good, but warned": sum(bool(each.warnings) for each in good),
                "Median figure less fresh, dB": float(torch.tensor([e.figure - e.fresh for e in found]).median()),
                "Median figure less low end, dB": float(torch.tensor([e.figure - e.low for e in found]).median()),
            },
        )


def _problems(case: Case, seed: int) -> Iterator[tuple[nn.Module, Calls, Calls]]:
    if case.name != "tricky":
        torch.manual_seed(seed)
        inputs = case.workload.evaluation.inputs
        fresh = inputs[torch.randperm(len(inputs))[: FRESH_IF_LARGE if case.name in LARGE else FRESH]]
        yield case.workload.model, *([(x[None],) for x in part] for part in (case.workload.calibration, fresh))
        return
    sys.path.append(str(ROOT / "tests"))
    from tricky_models import CASES

    for index, tricky in enumerate(CASES.values()):
        torch.manual_seed(1000 * seed + index)
        yield tricky.make().eval(), *([tricky.draw() for _ in range(count)] for count in (CALIBRATION, FRESH))


def heavy_tailed(calls: Calls) -> Calls:
    factors = (1.2 * torch.randn(len(calls))).exp()
    return [tuple(x * f if x.is_floating_point() else x for x in call) for call, f in zip(calls, factors, strict=True)]


@torch.no_grad()
def outcome(model: nn.Module, calibration: Calls, fresh: Calls, seed: int, is_large: bool) -> Outcome:
    effort = "fast" if is_large or seed % 2 else "default"
    build = eq.compile(model, calibration, example_inputs=calibration[0], effort=effort, seed=seed)
    exact, got = (
        [
            torch.stack(output).double()
            for output in zip(*(tree_leaves(run(*map(torch.clone, c))) for c in fresh), strict=True)
        ]
        for run in (model, build)
    )
    ratios = [a.square().sum() / (a - b).square().sum() for a, b in zip(exact, got, strict=True)]
    decibels = min(min(float(10 * ratio.nan_to_num(1e20).log10()) for ratio in ratios), 200.0)
    return Outcome(build.report.sqnr_db, build.report.sqnr_interval[0], decibels, build.report.warnings)
