"""Meeting a limit on cycles or flash with less work: sparse layers and fewer channels, where they cost least error."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from edgequant._ops import module_of
from edgequant._pipeline.flow import Problem, Solution
from edgequant._recover import Thinning
from edgequant._recover.thinning import named_layers
from edgequant._transform.tracks import Tracks, trace
from edgequant._verify.sensitivity import channel_weights

from .allocation import SRAM, Allocation, Menu
from .costs import Probe
from .space import Space
from .thin_menu import Rung, ThinMenu
from .usefulness import Family, families, readers_of

Prober = Callable[[Allocation, Thinning], Solution]  # A quick build, with no recovery.
_PROBED_SHARE = 0.25
_LEAST_SAVING, _MOST_SAVING = 0.02, 0.9  # Of a layer's cost. Any less is the compiler's whim.
_MOST_PROBES = 5
_CLOSE_ENOUGH = 0.995  # Of the limit.
_MARGINS = (0.0, 0.01, 0.04)  # Likewise, for one full build after another.


@torch.no_grad()
def survey(problem: Problem, space: Space, menu: Menu, plain: Probe, prober: Prober) -> ThinMenu:
    """Errors come from statistics, and costs from two builds: with every layer sparse, and with all narrower."""
    module, evidence, tracks = problem.captured.module, problem.observed.evidence, trace(problem.captured.module.graph)
    assert evidence
    layers = [call for name, call in named_layers(tracks).items() if name in space.layers]
    weights = channel_weights(module, layers, [run.inputs for run in problem.observed.seen], problem.options.seed)
    readers = readers_of(module, layers, evidence.pool.fitted, weights)
    found = families(tracks, readers, [call for call in layers if call.node in readers])
    errors = {space.layers.index(module_of(node)): reader.sparse_error() for node, reader in readers.items()}
    errors = {at: error for at, error in errors.items() if np.isfinite(error)}
    costs = menu.each(menu.plain)[:SRAM]
    thin = ThinMenu(space.layers, found, _shares(tracks, space.layers, found), errors, 0 * costs, 0 * costs)

    def saved(rung: Rung) -> np.ndarray:
        probe = Probe.of(space, prober(menu.plain, thin.thinning(rung))) if rung != thin.plain else plain
        each, total = (plain.each - probe.each)[:SRAM], (plain.totals - probe.totals)[:SRAM, None]
        shares = each * (total / np.maximum(each.sum(1, keepdims=True), 1e-9)).clip(0, 8) / np.maximum(costs, 1e-9)
        return np.where(shares > _LEAST_SAVING, np.minimum(shares, _MOST_SAVING), 0)

    sparse, narrow = thin.plain._replace(sparse=frozenset(errors)), Rung(frozenset(), tuple(map(_probed_level, found)))
    return replace(
        thin, by_sparsity=saved(sparse), by_channels=saved(narrow) / np.maximum(thin.work_saved(narrow), 1e-9)
    )


def _shares(tracks: Tracks, layers: Sequence[str], found: Sequence[Family]) -> np.ndarray:
    """A module counts as its layer, or else as its last operator."""
    shares = np.zeros((2, len(layers), len(found)))
    sides = [(0, node, tracks.ids[node]) for node in (*tracks.ids, *tracks.layers)]
    for side, node, ids in (*sides, *((1, call.node, tracks.ids[call.inputs[0]]) for call in tracks.readers())):
        if module_of(node) in layers:
            shares[side, layers.index(module_of(node))] = [torch.isin(ids, each.ids).float().mean() for each in found]
    return shares


def _probed_level(family: Family) -> int:
    misses = [abs(count - _PROBED_SHARE * len(family.ids)) for count in family.counts[1:]]
    return 1 + int(np.argmin(misses)) if misses else 0


def fitting(thin: ThinMenu, menu: Menu, limits: np.ndarray, prober: Prober) -> Iterator[tuple[Allocation, Thinning]]:
    """The least thinning whose quick build is within the limits, and then more, for a full build that is not."""
    limits = limits[:SRAM]
    choice, rungs, loads = _most_promising(thin, menu, limits)
    low, high, offset = 0, len(rungs), 0.0  # The first is over the limits, and the second is known to be within.
    for _ in range(_MOST_PROBES):
        if high - low > 1:
            at = int(np.clip(_first(loads + offset <= 1), low + 1, high - 1))
            load = (prober(choice, thin.thinning(rungs[at])).candidate.costs[:SRAM] / limits).max()
            offset, (low, high) = load - loads[at], (low, at) if load <= 1 else (at, high)
            low = high - 1 if _CLOSE_ENOUGH < load <= 1 else low
    start = loads[high] if high < len(rungs) else 1 - offset - _MARGINS[1]
    for at in dict.fromkeys(min(_first(loads <= start - margin), len(rungs) - 1) for margin in _MARGINS):
        if at:
            yield choice, thin.thinning(rungs[at])


def _first(holds: np.ndarray) -> int:
    return int(np.argmax([*holds, True]))


def _most_promising(thin: ThinMenu, menu: Menu, limits: np.ndarray) -> tuple[Allocation, list[Rung], np.ndarray]:
    """Of the ladders that start from one width for all weights, with every further bit that costs nothing."""
    levels = (tuple(np.maximum(level, menu.cheapest.levels).tolist()) for level in range(menu.weight_errors.shape[1]))
    choices = [replace(menu.plain, levels=each) for each in dict.fromkeys(levels)]
    ladders = [(x, *thin.ladder(menu.each(x)[:SRAM], menu.totals(x)[:SRAM], limits)) for x in choices]

    def outlook(ladder: tuple[Allocation, list[Rung], np.ndarray]) -> tuple[float, float]:
        choice, rungs, loads = ladder
        at = int(np.maximum(loads[1:], 1).argmin()) + 1 if len(rungs) > 1 else 0
        return max(loads[at], 1), 10 ** (-menu.sqnr_db(choice) / 10) + thin.error(rungs[at])

    return min(ladders, key=outlook)
