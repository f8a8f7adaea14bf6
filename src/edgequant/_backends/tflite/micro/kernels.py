"""A target's facts about its kernels, as rules for the graph and as warnings."""

from collections.abc import Iterable, Iterator

from edgequant._errors import Error, suggest
from edgequant._ir import Builder, Graph, Node, Tensor
from edgequant._ir.builder import Rule
from edgequant._lower.placement import broken_limits, operator_name
from edgequant._targets import Target, builtin_targets, load_target
from edgequant._targets.schema import Kernels

from .faster import FASTER, Memory
from .forms import FORMS


def cpu_of(target: Target) -> Target:
    return load_target(target.cpu) if target.cpu else target


def kernels_of(target: Target) -> Kernels:
    return target.kernels or cpu_of(target).kernels or Kernels()


def check_kernels(target: Target) -> None:
    """A user's target file may misspell a name."""
    kernels = target.kernels or Kernels()
    named = [(f"kernels.limits.{name}.form", limit.form, [*FORMS]) for name, limit in kernels.limits.items()]
    named += [(f"kernels.slow.{name}.form", limit.form, [*FASTER]) for name, limit in kernels.slow.items()]
    if target.cpu:
        named.append(("cpu", target.cpu, [other.name for other in builtin_targets() if other.formats == ("tflite",)]))
    for field, name, choices in named:
        if name and name not in choices:
            raise Error(f"Target {target.name}: {field} cannot be {name!r}.{suggest(name, choices)}")


def within_limits(kernels: Kernels) -> Rule:
    def rule(builder: Builder, node: Node) -> Tensor | None:
        forms = (FORMS[limit.form] for limit, _ in broken_limits(node, kernels.limits) if limit.form)
        return next((form(builder, node) for form in forms), None)

    return rule


def faster_form(kernels: Kernels, graph: Graph) -> Rule:
    memory = Memory(graph)

    def rule(builder: Builder, node: Node) -> Tensor | None:
        forms = (FASTER[limit.form] for limit, _ in broken_limits(node, kernels.slow) if limit.form)
        return next((result for form in forms if (result := form(builder, node, memory))), None)

    return rule


def kernel_warnings(nodes: Iterable[Node], kernels: Kernels) -> Iterator[str]:
    """Of the nodes that still break a limit."""
    for node in nodes:
        for limit, reason in broken_limits(node, kernels.limits):
            yield (
                f"The {operator_name(node)} in {node.origin} will fail in TFLite Micro on a Cortex-M: {reason}, so "
                f"{limit.effect} ({limit.source}). Change that layer, or confirm that your kernels get it right."
            )
