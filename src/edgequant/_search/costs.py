"""A model of what each layer costs at each precision, from a few quick builds that give all layers the same."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgequant._ops import is_float, size_of
from edgequant._pipeline.diagnosis import stored_bytes
from edgequant._pipeline.flow import Solution

from .allocation import CYCLES, FLASH, SRAM, Allocation
from .space import Space

Prober = Callable[[Allocation], Solution]
_BETWEEN = (4, 5)  # The weight bits that are probed besides the two ends. Formats that pack weights start at 4.
_LEAST_SAVING = 0.05  # Of what the bits would save if packed. Any less is chance, such as two tensors made equal.


@dataclass(frozen=True)
class Probe:
    """`each` is [resource, layer]. Its flash is only an estimate, and `totals` are the real figures."""

    each: np.ndarray
    totals: np.ndarray

    @classmethod
    def of(cls, space: Space, solution: Solution) -> "Probe":
        fitted, draft = solution.fitted, solution.candidate.draft
        index = {layer: number for number, layer in enumerate(space.layers)}
        each, totals, largest = np.zeros((3, len(index))), solution.candidate.costs, 1.0
        for step in fitted.plan:
            if not (step.call and step.precision):
                continue
            values = sum(size_of(node) for node in (step.node, *step.call.inputs) if is_float(node))
            largest = max(largest, size := values * step.precision.activation_bits / 8)
            if (layer := index.get(step.module)) is None:
                continue
            each[CYCLES, layer] += size  # Where nothing counts cycles, this stands for the time that 16 bits take.
            each[SRAM, layer] = max(each[SRAM, layer], size)
            if weight := fitted.parameters.weights.get(step.node):
                packed = weight.values.numel() * step.precision.weight_bits / 8
                each[FLASH, layer] += (stored_bytes(weight, step, compressed=True) if draft.npu else packed) / 1024
        each[SRAM] *= totals[SRAM] / largest
        if draft.layer_costs:
            each[CYCLES:] = 0
            for cost in (cost for cost in draft.layer_costs if cost.module in index):
                each[CYCLES:, index[cost.module]] = cost.cycles, cost.sram_bytes / 1024
        return cls(each, totals)


def narrow_costs(space: Space, plain: Probe, prober: Prober) -> np.ndarray:
    """[resource, layer, level], at the activations' usual width."""
    bits, count = [level.weight_bits for level in space.levels], len(space.layers)
    known = {bits[-1]: plain.each}
    for level in (n for n, width in enumerate(bits[:-1]) if n == 0 or width in _BETWEEN) if space.weighted else ():
        probe = Probe.of(space, prober(Allocation((level,) * count, (False,) * count)))
        savings = plain.each[FLASH] - probe.each[FLASH]
        real = (plain.totals[FLASH] - probe.totals[FLASH]) / max(savings.sum(), 1e-9)
        if real < _LEAST_SAVING and level == 0 and not plain.totals[CYCLES]:
            break  # The format stores every width alike.
        flash = plain.each[FLASH] - savings * (real if real >= _LEAST_SAVING else 0)
        known[bits[level]] = np.where(savings > 0, [flash, *probe.each[CYCLES:]], plain.each)
    widths = sorted(known)
    blends = np.array([np.interp(bits, widths, row) for row in np.eye(len(widths))])
    costs = np.stack([known[width] for width in widths], -1) @ blends
    # More bits never cost less: where they seem to, it is the compiler's schedule that changed.
    return np.minimum.accumulate(costs[..., ::-1], -1)[..., ::-1].round(6)


def wide_costs(narrow: np.ndarray, plain: Probe, wide: Probe) -> np.ndarray:
    """The same at 16 bits. Fewer weight bits save time only until the arithmetic, twice as slow, is the limit."""
    extra = np.maximum(wide.each - plain.each, 0)
    extra[FLASH] = max(wide.totals[FLASH] - plain.totals[FLASH], 0) / max(extra.shape[1], 1)
    costs = narrow + extra[..., None]
    costs[CYCLES] = np.maximum(costs[CYCLES], np.minimum(costs[CYCLES, :, -1:], 2 * narrow[CYCLES]))
    return costs


def other_costs(plain: Probe) -> np.ndarray:
    """What no choice changes. SRAM is a peak, so the rest counts only if no free layer reaches it."""
    rest = plain.totals - plain.each.sum(1)
    rest[CYCLES] *= plain.totals[CYCLES] > 0
    rest[SRAM] = plain.totals[SRAM] * (plain.each[SRAM].max(initial=0) < 0.8 * plain.totals[SRAM])
    return rest
