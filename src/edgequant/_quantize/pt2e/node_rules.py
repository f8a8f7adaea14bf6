"""Choosing a precision for nodes, where a Selection chooses for modules."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import fx

from edgequant._ops import read
from edgequant._quantize.selection import Choice, Selection
from edgequant._targets import Precision

from .dialect import tag

_RULE = "edgequant_rule"  # In meta["custom"], which an operator's parts inherit: the index of the node's rule.


@dataclass(frozen=True)
class NodeRule:
    find: Callable[[fx.GraphModule], Iterable[fx.Node]]
    precision: Precision | None
    reason: str
    outranks_modules: bool = True
    expects_a_match: bool = True


@dataclass
class NodeSelection(Selection):
    """It keeps only the rules' choices, so that it can be copied with a prepared module."""

    choices: Sequence[tuple[Choice, bool]] = ()
    left_out: frozenset[str] = frozenset()  # Operators that stay float.

    def precisions(self) -> set[Precision]:
        return super().precisions() | {precision for (precision, _), _ in self.choices if precision}

    def choose(self, node: fx.Node) -> Choice:
        if self.left_out and (call := read(node)) and call.op.name in self.left_out:
            return None, "its quantizer was removed"
        by_module = super().choose(node)
        if (index := node.meta.get("custom", {}).get(_RULE)) is None:
            return by_module
        choice, outranks_modules = self.choices[index]
        return choice if outranks_modules or by_module[1] == "default" else by_module


def mark(module: fx.GraphModule, rules: Sequence[NodeRule]) -> None:
    """Before any rewrite, while the nodes are those that the user knows. A later rule wins."""
    for index, rule in enumerate(rules):
        found = list(rule.find(module))
        if rule.expects_a_match and not found:
            warnings.warn(f"The {rule.reason} matches nothing in the graph.", stacklevel=2)
        for node in found:
            tag(node, {_RULE: index})
