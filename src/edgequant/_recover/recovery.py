"""The steps of recovery in their order, and the check that they helped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from edgequant._progress import step
from edgequant._quantize.calibration import Ranges
from edgequant._quantize.groups import grouped
from edgequant._quantize.parameters import Parameters, round_to_nearest
from edgequant._quantize.plan import Plan

from .answers import answers, error
from .equalization import equalize
from .evidence import Chunk, Evidence
from .sweep import Sweep
from .tuner import blocks, learn_block

_ALL_FLOAT = Plan(), Parameters({}, {})
_EFFORTS = ("fast", "default", "best")
# Half a dB. Each step was already checked layer by layer, on far more numbers than a few runs' outputs.
_BENEFIT_OF_DOUBT = 1.12


@dataclass(frozen=True)
class Fit:
    """`module` is the float graph that the plan and the parameters are for."""

    module: fx.GraphModule
    plan: Plan
    parameters: Parameters
    notes: tuple[str, ...] = ()


def nearest(module: fx.GraphModule, plan: Plan, ranges: Ranges) -> Fit:
    plan = grouped(plan, module.graph, ranges.observed)
    return Fit(module, plan, round_to_nearest(plan, ranges.of))


@torch.no_grad()
def recover(
    plain: Fit,
    ranges: Ranges,
    evidence: Evidence,
    device: torch.device,
    seed: int,
    *,
    learn: bool,
    judge: Callable[[Fit], float] | None = None,
) -> Fit:
    """A better fit than `plain`, or `plain` itself if the validation runs show it to be nearer to the float model.

    `judge` gives a fit's noise where single runs cannot show it, as in a stream.
    """
    module, copies = equalize(plain.module, plain.plan, evidence.channels)
    observed = {copies[node]: interval for node, interval in ranges.observed.items()}
    plan = grouped(plain.plan.on_copy(copies), module.graph, observed)
    fits = [plain]
    for learns in (False, True)[: 1 + learn]:
        sweep = Sweep(module, plan, ranges.on_copy(module, plan, copies).of, evidence.pool, device, seed)
        with step("Learning to round" if learns else "Recovering accuracy", len(sweep.nodes)) as advance:
            for nodes in blocks(sweep.nodes, plan) if learns else ([node] for node in sweep.nodes):
                if learns:
                    learn_block(sweep, nodes)
                else:
                    sweep.advance(*nodes)
                    sweep.unrounded.clear()
                advance(len(nodes))
        fits.append(Fit(module, plan, sweep.parameters()))

    with step("Checking on validation samples"):
        errors = list(map(judge or _judge_on(evidence.pool.validation, plain.module, device), fits))
    kept = min(range(len(fits)), key=lambda index: errors[index] / _BENEFIT_OF_DOUBT**index)
    if kept == len(fits) - 1:
        return fits[kept]
    note = (
        f"On the validation samples, effort {_EFFORTS[len(fits) - 1]!r} did worse than {_EFFORTS[kept]!r}, "
        "whose result was kept. More calibration samples, or more varied ones, may let it help."
    )
    return replace(fits[kept], notes=(note,))


def _judge_on(runs: Sequence[Chunk], module: fx.GraphModule, device: torch.device) -> Callable[[Fit], float]:
    exact = answers(module, *_ALL_FLOAT, runs, device)
    return lambda fit: error(exact, answers(fit.module, fit.plan, fit.parameters, runs, device))
