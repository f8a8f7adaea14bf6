"""One spelling an operator: rules that leave only operators with a record, and the refusal of what remains."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from edgequant._errors import Error
from edgequant._ops import Unsupported, arguments, module_of, read, source_line
from edgequant._torch import aten

from .decompositions import Rule
from .edits import add_constant, constant_value, mutates, replace_with, substitute
from .marks import COMPOSITE, REFUSED, widen
from .mutation import remove_mutation

_QUANTIZATION = ("quantized_decomposed", "torchao")


def is_quantization(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) in _QUANTIZATION


def inline_regions(module: fx.GraphModule) -> None:
    """Export wraps code under no_grad or autocast in a subgraph. Neither matters to a quantized model."""
    first_operand = {"wrap_with_set_grad_enabled": 2, "wrap_with_autocast": 5}
    while regions := [n for n in module.graph.nodes if getattr(n.target, "__name__", None) in first_operand]:
        for node in regions:
            start = first_operand[node.target.__name__]
            body = module.get_submodule(node.args[start - 1].target)
            copies = dict(zip(body.graph.find_nodes(op="placeholder"), node.args[start:], strict=True))  # type: ignore[union-attr, operator]
            with module.graph.inserting_before(node):
                results = module.graph.graph_copy(body.graph, copies)  # type: ignore[arg-type]
            for part, copy in copies.items():
                if part.op == "get_attr":
                    copy.target = f"{node.args[start - 1].target}.{part.target}"
            substitute(node, results)
        remove_mutation(module.graph)


def fold_constant(node: Any, training: bool) -> bool:
    def stored(operand: fx.Node) -> bool:
        value = operator.attrgetter(str(operand.target))(node.graph.owning_module) if operand.op == "get_attr" else None
        return isinstance(value, torch.Tensor) and not (training and value.requires_grad)

    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if is_random or mutates(node) or not all(map(stored, node.all_input_nodes)):
        return False
    value = constant_value(node)
    if not isinstance(value, torch.Tensor | tuple | list):
        return False

    def store(tensor: torch.Tensor) -> fx.Node:
        return add_constant(node, tensor.float() if tensor.is_floating_point() else tensor)

    substitute(node, store(value) if isinstance(value, torch.Tensor) else [store(item) for item in value])
    return True


def take_part(node: Any) -> bool:
    """The real or imaginary part of a value that was just joined from them."""
    parts = aten.real.default, aten.imag.default
    if node.target not in parts or node.args[0].target is not aten.complex.default:
        return False
    substitute(node, node.args[0].args[parts.index(node.target)])
    return True


def decompose(node: Any, rule: Rule) -> list[fx.Node]:
    """The nodes that replace this one. There are none if the rule refuses it."""
    name = node.meta.get(COMPOSITE, node.target.overloadpacket.__name__)
    try:
        parts = replace_with(node, rule.function, *arguments(node), lowered=rule.lowered)
    except Unsupported as reason:
        node.meta[REFUSED] = str(reason)
        return []
    if any(map(mutates, parts)):  # Some of torch's own definitions work in place.
        remove_mutation(node.graph)
    for part in parts:
        part.meta[COMPOSITE] = name
    if rule.wide:
        widen(parts, rule.wide if isinstance(rule.wide, str) else f"8 bits are too few inside {name}")
    return parts


def require_supported(graph: fx.Graph, exempt: Callable[[fx.Node], bool] = lambda _: False) -> None:
    """Name every operator that cannot be lowered, all at once."""
    faults: dict[str, None] = {}
    for node in graph.nodes:
        if node.op not in ("call_function", "call_module", "call_method") or node.target is operator.getitem:
            continue
        if not is_quantization(node) and not exempt(node) and (reason := _refusal(node)):
            path = module_of(node) or "the model's own forward"
            name = node.meta.get(COMPOSITE) or getattr(node.target, "overloadpacket", node.target)
            faults[f"  {str(name).removeprefix('aten.')} in {path} ({source_line(node)}): {reason}"] = None
    if faults:
        raise Error(
            "\n".join(["These operators cannot be lowered:", *faults])
            + "\nWrite them with supported operators (docs/operators.md), or move them out of the model."
        )


def _refusal(node: fx.Node) -> str | None:
    if node.target is aten.complex.default:
        return "its result is complex; take its abs(), angle() or view_as_real()"
    if not (call := read(node)):
        return node.meta.get(REFUSED) or f"{node.target} has no integer form"
    try:
        _ = call.attrs
    except Unsupported as reason:
        return str(reason)
    return "its result is empty" if node.meta["val"].numel() == 0 else None
