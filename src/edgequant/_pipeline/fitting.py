"""From observed data to a fit: as far as the effort, a thinning and any training take it."""

from dataclasses import replace
from functools import partial

from edgequant._capture import Captured
from edgequant._quantize.insertion import insert_qdq
from edgequant._quantize.plan import Plan
from edgequant._quantize.widening import listed
from edgequant._recover import Fit, nearest, recover
from edgequant._recover.lessons import Course
from edgequant._recover.ranks import Ranks, joined
from edgequant._recover.thinning import masked, without_removed
from edgequant._recover.training import train
from edgequant._verify.sensitivity import affordable_runs
from edgequant._verify.streams import graph_player, noise_share, played

from .observations import Observed
from .options import Options
from .roles import FITTED, VALIDATION
from .training import on_calibration

_TOO_FEW = "One calibration sample is too few to both fit and check, so only ranges were used. Pass about a hundred."
_BEST = "The training at effort 'best'"
_CHANCE = 0.1  # The best of ten checks on a few validation samples is about so much lower by luck.
_STEPS_A_RUN = 4  # A step of the simulation takes far less than a run's gradients.


def fit(options: Options, captured: Captured, plan: Plan, observed: Observed, course: Course | None) -> Fit:
    found, evidence, thinning = nearest(captured.module, plan, observed.ranges), observed.evidence, options.thinning
    judge = partial(_closed_loop_noise, captured, observed) if observed.streams else None
    is_best = options.effort == "best"
    if options.effort == "fast" or evidence is None:
        found = replace(masked(found, thinning), notes=(_TOO_FEW,) * (options.effort != "fast"))
    else:
        found = recover(
            found,
            observed.ranges,
            evidence,
            options.device,
            options.seed,
            thinning=thinning,
            judge=judge,
            varies=is_best,
        )
    if is_best and evidence:
        learned = _trained(found, on_calibration(evidence.pool), options, _BEST, "validation samples", Ranks(), _CHANCE)
        is_worse = judge and judge(learned) > judge(found)
        found = (
            replace(found, notes=(*found.notes, f"{_BEST} did not help in the closed loop.")) if is_worse else learned
        )
    if options.training and course:
        with joined(options.device) as ranks:
            found = _trained(found, course, options, "Training", "samples held out from its data", ranks)
    notes = [f"Two of every four weights are zero in {listed(sorted(thinning.sparse))}."] * bool(thinning.sparse)
    if count := sum(map(len, thinning.removed.values())):
        notes.append(f"The {count:,} least useful channels were removed, from {listed(thinning.removed)}.")
    return replace(without_removed(found, thinning), notes=(*found.notes, *notes))


def _trained(
    start: Fit, course: Course, options: Options, subject: str, judged_on: str, ranks: Ranks, chance: float = 0.0
) -> Fit:
    best, first, least = train(start, course, options.device, options.seed, ranks)
    if least < first - chance * abs(first):
        note = f"{subject} lowered the loss on {judged_on} from {first:.3g} to {least:.3g}, in {course.steps:,} steps."
        return replace(best, notes=(*start.notes, note))
    note = f"{subject} found nothing better on {judged_on}, so the model before it was kept."
    return replace(ranks.that_of_the_first(start), notes=(*start.notes, note))


def _closed_loop_noise(captured: Captured, observed: Observed, fit: Fit) -> float:
    assert observed.streams
    player = graph_player(insert_qdq(fit.module, fit.plan, fit.parameters), captured.state)
    steps = _STEPS_A_RUN * affordable_runs(fit.module.graph)
    return noise_share(played(player, observed.streams.stretches(VALIDATION, FITTED), steps))
