"""What the reader of a Q/DQ graph needs of it, beyond its target's data."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import fx

from edgequant._numerics import QParams
from edgequant._ops import Call, read
from edgequant._quantize.plan import Layer, Plan, Step
from edgequant._targets import Target

# Puts another spelling in the place of a call, and returns its nodes; or none, if the call may stay as it is.
Form = Callable[[Call], list[fx.Node]]


class Dialect:
    """`eq.lower` reads any Q/DQ graph, so this one asks for nothing. Those of ExecuTorch's partitioners do."""

    forms: ClassVar[Mapping[str, Form]] = {}  # By operator.
    float_bias: ClassVar[bool] = False
    tags: ClassVar[Mapping[str, Any]] = {}  # What a quantized node has in meta["custom"], which export keeps.

    def adapted(self, target: Target) -> Target:
        return target

    def reads_at(self, step: Step, plan: Plan, operands: list[QParams | None], result: QParams) -> list[QParams | None]:
        """The parameters at which a step must read its operands, given the Plan's. None is no rounding."""
        return operands

    def has_channel_scales(self, layer: Layer) -> bool:
        return layer.per_channel

    def respell(self, graph: fx.Graph, applies: Callable[[fx.Node], bool]) -> bool:
        """Returns whether anything changed."""
        nodes = list(graph.nodes)
        count = len(nodes)
        for node in nodes:
            if (call := read(node)) and (form := self.forms.get(call.op.name)) and applies(node):
                nodes += form(call)
        return len(nodes) > count


def tag(node: fx.Node, tags: Mapping[str, Any]) -> None:
    """The parts of one operator share a dict, so it is not changed in place."""
    if tags:
        node.meta["custom"] = {**node.meta.get("custom", {}), **tags}
