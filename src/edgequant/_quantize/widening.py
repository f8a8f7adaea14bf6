"""16 bits that nobody asked for: which marked operators get them, and how the report says so."""

import re
from collections.abc import Iterable, Iterator, Sequence

from torch import fx

from edgequant._capture.marks import WIDE
from edgequant._ops import Weighted, module_of, module_stack, read

from .plan import Plan
from .selection import Selection

_MOST_NAMES = 8


def wanted_widenings(nodes: Sequence[fx.Node], selection: Selection) -> dict[fx.Node, str]:
    """The reason of each node that needs 16 bits, unless an override can only be meant to deny them."""
    weighted = {path for node in nodes if isinstance(read(node), Weighted) for path, _ in module_stack(node)}

    def is_wide(node: fx.Node) -> bool:
        overridden = selection.override_of(node) is not None
        if isinstance(read(node), Weighted):
            return node.meta[WIDE].weighted and not overridden
        if overridden and selection.choose(node)[0] == selection.default:
            return False
        return module_of(node) in weighted or not selection.names_module_of(node)

    return {node: node.meta[WIDE].reason for node in nodes if WIDE in node.meta and is_wide(node)}


def widening_notes(plan: Plan, selection: Selection) -> Iterator[str]:
    """One for each reason, and one for each override under which some operators have more bits than it asks for."""
    by_reason: dict[str, list[str]] = {}
    by_override: dict[str, list[str]] = {}
    for step in plan:
        if step.widened and step.precision:
            by_reason.setdefault(step.reason, []).append(step.module)
            if override := selection.override_of(step.node):
                by_override.setdefault(f"{selection.choose(step.node)[0]} for {override}", []).append(step.module)
    for reason, modules in by_reason.items():
        yield f"Widened to 16-bit activations, as {reason}: {listed(modules)}."
    for asked, modules in by_override.items():
        yield (
            f"The override {asked} leaves 16-bit activations inside {listed(modules)}, where 8 bits are too few. "
            "An override is kept to the letter if it repeats the build's precision, or is for the very name or class "
            "of a module without weights, such as a norm."
        )


def listed(modules: Iterable[str]) -> str:
    """Names that differ only in their numbers stand as one, with their count."""
    alike: dict[str, list[str]] = {}
    for module in dict.fromkeys(modules):
        alike.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", module), []).append(module or "forward")
    names = [
        name
        for glob, same in alike.items()
        for name in (same if len(same) < 3 or glob == "*" else [f"{len(same)} of {glob}"])
    ]
    return ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
