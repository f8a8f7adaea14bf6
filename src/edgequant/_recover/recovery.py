"""The steps of recovery in their order, and the check that they helped."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import fx

from edgequant._progress import step
from edgequant._quantize.calibration import Ranges
from edgequant._quantize.groups import grouped
from edgequant._quantize.parameters import Parameters
from edgequant._quantize.plan import Plan

from .answers import answers, error
from .equalization import equalize
from .evidence import Chunk, Evidence
from .fit import Fit
from .sweep import Sweep
from .thinning import Thinning

_ALL_FLOAT = Plan(), Parameters({}, {})
# Half a dB. Each step was already checked layer by layer, on far more numbers than a few runs' outputs.
_BENEFIT_OF_DOUBT = 1.12
_NO_HELP = (
    "On the validation samples, effort 'default' did worse than 'fast', whose result was kept. "
    "More calibration samples, or more varied ones, may let it help."
)


@torch.no_grad()
def recover(
    plain: Fit,
    ranges: Ranges,
    evidence: Evidence,
    device: torch.device,
    seed: int,
    *,
    thinning: Thinning | None = None,
    judge: Callable[[Fit], float] | None = None,
    varies: bool = False,
) -> Fit:
    """A better fit than `plain`, or `plain` itself if the validation runs show it to be nearer to the float model.

    `judge` gives a fit's noise where single runs cannot show it, as in a stream. If it `varies`, layers that see
    few rows are fitted on variations of the runs too.
    """
    module, copies = equalize(plain.module, plain.plan, evidence.channels)
    observed = {copies[node]: interval for node, interval in ranges.observed.items()}
    plan = grouped(plain.plan.on_copy(copies), module.graph, observed)
    cuts = thinning.cuts(module.graph) if thinning else {}
    sweep = Sweep(module, plan, ranges.on_copy(module, plan, copies).of, evidence.pool, device, seed, cuts, varies)
    with step("Recovering accuracy", len(sweep.nodes)) as advance:
        for node in sweep.nodes:
            sweep.advance(node)
            advance(1)
    fit = Fit(module, plan, sweep.parameters(), masks=sweep.masks)
    if thinning:
        return fit
    with step("Checking on validation samples"):
        before, after = map(judge or _judge_on(evidence.pool.validation, plain.module, device), (plain, fit))
    return replace(plain, notes=(_NO_HELP,)) if before * _BENEFIT_OF_DOUBT <= after else fit


def _judge_on(runs: Sequence[Chunk], module: fx.GraphModule, device: torch.device) -> Callable[[Fit], float]:
    exact = answers(module, *_ALL_FLOAT, runs, device)
    return lambda fit: error(exact, answers(fit.module, fit.plan, fit.parameters, runs, device))
