"""What a build may cost, and how accurate it must stay."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from edgequant._backends.table import backend
from edgequant._capture import constant_value
from edgequant._errors import Error, users_code
from edgequant._ops import is_constant
from edgequant._quantize.plan import Plan
from edgequant._targets import Target

COSTS = ("flash_kib", "cycles", "sram_kib")


@dataclass(frozen=True, kw_only=True)
class Budget:
    """With costs alone, the most accurate model within them. With a floor, the cheapest model that keeps it.

    `metric` takes something to call as the model is called, and gives a score: higher is better. It is given the float
    model once, and then builds, whose score may be at most `max_drop` lower. docs/budget.md has the rest.
    """

    flash_kib: float | None = None
    sram_kib: float | None = None
    cycles: float | None = None
    min_sqnr_db: float | None = None
    metric: Callable[[Any], Any] | None = None
    max_drop: float | None = None

    def __post_init__(self) -> None:
        for name in (*COSTS, "min_sqnr_db", "max_drop"):
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
                raise Error(f"Budget: {name} must be a finite number, not {value!r}.")
            if name in COSTS and value <= 0:
                raise Error(f"Budget: {name} must be more than 0, not {value!r}.")
        if self.max_drop is not None and self.max_drop < 0:
            raise Error(f"Budget: max_drop is how far the metric may fall, so it cannot be {self.max_drop!r}.")
        if (self.metric is None) != (self.max_drop is None):
            raise Error("Budget: give metric and max_drop together, as in Budget(metric=accuracy, max_drop=0.01).")
        if self.metric is not None and not callable(self.metric):
            raise Error(f"Budget: metric must be a function from a model to its score, not {self.metric!r:.80}.")
        if all(value is None for value in vars(self).values()):
            raise Error("The Budget is empty. Give flash_kib, sram_kib, cycles, min_sqnr_db, or metric with max_drop.")


def require_measurable(budget: Budget, target: Target) -> None:
    if not isinstance(budget, Budget):
        raise Error(f"budget must be an eq.Budget, such as eq.Budget(flash_kib=500), not {budget!r:.80}.")
    measured = {"flash_kib", *(cost for name in target.formats for cost in backend(name).costs(target))}
    obstacles = {
        **{cost: cost not in measured and "none of its formats gives that figure" for cost in COSTS},
        **dict.fromkeys(("min_sqnr_db", "metric"), target.runtime is None and "no runtime on a host runs its files"),
    }
    for name, obstacle in obstacles.items():
        if obstacle and getattr(budget, name) is not None:
            raise Error(f"Budget: {name} cannot be measured for target {target.name}: {obstacle}. Leave it out.")


def require_room(budget: Budget, plan: Plan) -> None:
    """Refuse before calibration what no precision can reach. A weight that even 2 bits keep takes at least one."""
    bits = {}
    for layer in (layer for layer in plan.weighted() if is_constant(layer.call.weight)):
        sizes = (
            constant_value(layer.call.weight).movedim(layer.call.roles.channel_axis, 0).unsqueeze(-1).flatten(1).abs()
        )
        # Equal weights are stored once.
        bits[sizes.shape, float(sizes.sum())] = int((2 * sizes > sizes.amax(1, keepdim=True)).sum())
    if budget.flash_kib and (least := sum(bits.values()) / 8 / 1024) > budget.flash_kib:
        raise Error(
            f"The budget cannot be met: the weights alone take over {least:,.1f} KiB of flash at any precision, and "
            f"flash_kib is {budget.flash_kib:g}. Loosen the budget, or use a smaller model."
        )


@torch.no_grad()
def score(budget: Budget, model: Any) -> float:
    assert budget.metric
    with users_code(f"The budget's metric, given a {type(model).__name__},"):
        result = budget.metric(model)
    try:
        number = float(result)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise Error(f"Budget: metric must give one finite number, higher for better, but gave {result!r:.80}.")
    return number
