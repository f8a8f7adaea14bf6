"""A graph with the numbers that quantize it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, fx

from edgequant._quantize.calibration import Ranges
from edgequant._quantize.groups import grouped
from edgequant._quantize.parameters import Parameters, round_to_nearest
from edgequant._quantize.plan import Plan


@dataclass(frozen=True)
class Fit:
    """`module` is the float graph that the plan and the parameters are for. A weight is zero outside its mask."""

    module: fx.GraphModule
    plan: Plan
    parameters: Parameters
    notes: tuple[str, ...] = ()
    masks: Mapping[fx.Node, Tensor] = field(default_factory=dict)


def nearest(module: fx.GraphModule, plan: Plan, ranges: Ranges) -> Fit:
    plan = grouped(plan, module.graph, ranges.observed)
    return Fit(module, plan, round_to_nearest(plan, ranges.of))
