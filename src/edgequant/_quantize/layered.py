"""A selection that also has a precision for each layer, from a search or from a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from torch import fx

from edgequant._ops import is_constant, module_of
from edgequant._targets import Precision

from .selection import DEFAULT, Choice, Selection


def free_layers(graph: fx.Graph, selection: Selection) -> list[str]:
    """The modules that have operators of their own and that no override selects, in the order that they run."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and not is_constant(node)]
    taken = {module_of(node) for node in nodes if selection.override_of(node)}
    return list(dict.fromkeys(module for node in nodes if (module := module_of(node)) not in taken))


@dataclass
class Layered(Selection):
    """An entry of `layers` stands for a module's own operators, not for those of the modules in it. Overrides win."""

    layers: Mapping[str, Precision | None] = field(default_factory=dict)
    why: str = ""

    @classmethod
    def over(cls, selection: Selection, layers: Mapping[str, Precision | None], why: str) -> "Layered":
        base = {entry.name: getattr(selection, entry.name) for entry in fields(Selection)}
        return cls(**base, layers=layers, why=why)

    def precisions(self) -> set[Precision]:
        return super().precisions() | set(filter(None, self.layers.values()))

    def choose(self, node: fx.Node) -> Choice:
        precision, reason = super().choose(node)
        if reason == DEFAULT and (own := self.layers.get(module_of(node), precision)) != precision:
            return own, self.why
        return precision, reason
