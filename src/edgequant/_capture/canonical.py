"""The passes that make a graph canonical, in their order."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from edgequant._errors import Error, suggest
from edgequant._ops import Unsupported, arguments, module_stack, read, source_line
from edgequant._targets import Precision, Target
from edgequant._torch import schema_of

from .attention import soften_masks, widen_attention
from .decompositions import FORMS, decomposition_of, mark_states
from .edits import add_constant, constant_value, mutates, replace_with, substitute, tidy
from .folds import fold_affine, fold_norm
from .marks import COMPOSITE, REFUSED, WIDE
from .mutation import remove_mutation

PrecisionOf = Callable[[fx.Node], Precision | None]
_DEEPEST = 12  # A node still undone after so many rules is going in circles, and is refused.
_QUANTIZATION = ("quantized_decomposed", "torchao")


def canonicalize(
    module: fx.GraphModule,
    target: Target | None = None,
    precision_of: PrecisionOf = lambda _: Precision(),
    *,
    training: bool = False,
    keep: Callable[[fx.Node], bool] = lambda _: False,
) -> None:
    """Rewrite a graph in place, without changing what it computes.

    Without a target, as for a graph that is already quantized, operators are only respelled: nothing is merged.
    In `training`, parameters stay live, and batch norm and dropout stay. Nodes to `keep` are not decomposed.
    """
    if target:
        _check_forms(target)
    remove_mutation(module.graph)
    _inline_regions(module)
    mark_states(module.graph)
    pending = [(node, 0) for node in reversed(module.graph.nodes)]
    while pending:
        node, depth = pending.pop()
        # A node without users is dead, or was replaced while it waited here.
        if node.op != "call_function" or not node.users or is_quantization(node):
            continue
        if _fold_constant(node, training) or keep(node) or (target and not training and fold_norm(node)):
            continue
        if depth < _DEEPEST:
            pending += [(part, depth + 1) for part in reversed(_decompose(node, target, precision_of(node), training))]
    tidy(module)
    if target:
        soften_masks(module.graph, keep)
        widen_attention(module.graph)
        fold_affine(module.graph, precision_of, training)
        tidy(module)


def _check_forms(target: Target) -> None:
    known = [name + dtype for name in FORMS for dtype in ("", ":int8", ":int16")]
    for entry in target.decompose:
        if entry not in known:
            advice = suggest(entry, known) or f" It takes {', '.join(FORMS)}, each with :int8 or :int16 if need be."
            raise Error(f"Target {target.name}: decompose cannot hold {entry!r}.{advice}")


def is_quantization(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) in _QUANTIZATION


def _inline_regions(module: fx.GraphModule) -> None:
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


def _fold_constant(node: Any, training: bool) -> bool:
    def stored(operand: fx.Node) -> bool:
        value = operator.attrgetter(str(operand.target))(node.graph.owning_module) if operand.op == "get_attr" else None
        return isinstance(value, torch.Tensor) and not (training and value.requires_grad)

    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if is_random or mutates(node) or not node.users or not all(map(stored, node.all_input_nodes)):
        return False
    value = constant_value(node)
    if not isinstance(value, torch.Tensor | tuple | list):
        return False

    def store(tensor: torch.Tensor) -> fx.Node:
        return add_constant(node, tensor.float() if tensor.is_floating_point() else tensor)

    substitute(node, store(value) if isinstance(value, torch.Tensor) else [store(item) for item in value])
    return True


def _decompose(node: Any, target: Target | None, precision: Precision | None, training: bool) -> list[fx.Node]:
    """The nodes that replace this one, if any do."""
    if not schema_of(node.target) or mutates(node):
        return []
    name = node.meta.get(COMPOSITE, node.target.overloadpacket.__name__)
    rule = _preferred_form(node, target, precision) or decomposition_of(node, training)
    if rule is None:
        return []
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
            part.meta[WIDE] = True
    return parts


def _preferred_form(node: fx.Node, target: Target | None, precision: Precision | None) -> Any:
    if target is None or precision is None or precision.dynamic:
        return None
    for entry in target.decompose:
        name, _, dtype = entry.partition(":")
        if dtype in ("", f"int{precision.activation_bits}") and FORMS[name].applies(node):
            return FORMS[name]
    return None


def require_supported(graph: fx.Graph, exempt: Callable[[fx.Node], bool] = lambda _: False) -> None:
    """Name every operator that cannot be lowered, all at once."""
    faults: dict[str, None] = {}
    for node in graph.nodes:
        if node.op not in ("call_function", "call_module", "call_method") or node.target is operator.getitem:
            continue
        if not is_quantization(node) and not exempt(node) and (reason := _refusal(node)):
            path = next((path for path, _ in reversed(module_stack(node))), "") or "the model's own forward"
            name = node.meta.get(COMPOSITE) or getattr(node.target, "overloadpacket", node.target)
            faults[f"  {str(name).removeprefix('aten.')} in {path} ({source_line(node)}): {reason}"] = None
    if faults:
        raise Error(
            "\n".join(["These operators cannot be lowered:", *faults])
            + "\nWrite them with supported operators (docs/operators.md), or move them out of the model."
        )


def _refusal(node: fx.Node) -> str | None:
    if not (call := read(node)):
        return node.meta.get(REFUSED) or f"{node.target} has no integer form"
    try:
        _ = call.attrs
    except Unsupported as reason:
        return str(reason)
    return "its result is empty" if node.meta["val"].numel() == 0 else None
