"""Rewriting a fused graph until it calls only what one library registers and gets right."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from edgequant._backends.executorch.program import module_of
from edgequant._capture.decompositions import decomposition_of
from edgequant._capture.edits import add_constant, constant_value, replace_with, substitute, tidy
from edgequant._errors import Error
from edgequant._ops import Unsupported, Weighted, arguments, read
from edgequant._quantize.qdq import operator_of
from edgequant._torch import FakeTensorMode, aten, pytree, schema_of

from .forms import DETOURS, FORMS
from .functions import FUNCTIONS
from .library import Library

STANDS_FOR = "edgequant_stands_for"  # In a node's `meta`: the name of the simulation's node that has its values.
_DEEPEST = 24  # A node still undone after so many rules is going in circles.


def legalize(module: fx.GraphModule, examples: Sequence[torch.Tensor], library: Library) -> None:
    """What has no form here stays, for ExecuTorch to decompose and for `require_registered` to judge."""
    FakeTensorProp(module, FakeTensorMode(allow_non_fake_inputs=True)).propagate(*examples)
    pending = [(node, 0) for node in reversed(module.graph.nodes)]
    while pending:
        node, depth = pending.pop()
        if node.op != "call_function" or not node.users or depth > _DEEPEST:
            continue
        reader, name = next(iter(node.users)), node.meta.get(STANDS_FOR)
        before = set(reader.all_input_nodes)
        pending += [(part, depth + 1) for part in reversed(_rewrite(node, library))]
        if name and len(new := set(reader.all_input_nodes) - before) == 1:
            new.pop().meta.setdefault(STANDS_FOR, name)
    tidy(module)


def _rewrite(node: Any, library: Library) -> list[fx.Node]:
    """The nodes that replace this one, if any do."""
    if all(operand.op == "get_attr" for operand in node.all_input_nodes):
        value = constant_value(node)
        substitute(node, pytree.tree_map_only(torch.Tensor, lambda each: add_constant(node, each.contiguous()), value))
        return []
    if node.target is operator.getitem:
        return []
    if schema_of(node.target) is None:  # Plain PyTorch, which fusion left to be traced.
        return replace_with(node, node.target, *node.args)
    if library.has(node.target):
        fault, shows, detour = DETOURS.get(node.target, (None, lambda _: False, None))
        if detour and (fault is None or fault in library.faults) and shows(node):
            return replace_with(node, detour, *arguments(node))
        return _merge_permutes(node)
    try:
        return _respell(node)
    except Unsupported:
        return []


def _respell(node: Any) -> list[fx.Node]:
    if node.target in FUNCTIONS:
        return replace_with(node, FUNCTIONS[node.target], *arguments(node))
    if (call := read(node)) and call.op.name in FORMS:
        stored = (call.weight, call.bias) if isinstance(call, Weighted) else ()
        return replace_with(node, FORMS[call.op.name](call), *call.inputs, *stored)
    rule = decomposition_of(node, training=False)
    return replace_with(node, rule.function, *arguments(node), lowered=rule.lowered) if rule else []


def _merge_permutes(node: Any) -> list[fx.Node]:
    """A matrix product turns its right operand, which the model has often just turned itself."""
    if node.target is aten.permute.default:
        x, order = node.args
        if x.target is aten.permute.default:
            node.args = x, order = x.args[0], [x.args[1][axis] for axis in order]
        if list(order) == sorted(order):
            substitute(node, x)
    return []


def require_registered(called: Iterable[str], nodes: Sequence[fx.Node], library: Library) -> None:
    """`called` are the file's own names for its kernels, and `nodes` the calls that they were made from."""
    missing = sorted({name.removeprefix("aten::") for name in called} - library.operators)
    if missing:
        bare = {name.partition(".")[0] for name in missing}
        places = dict.fromkeys(
            module_of(node) or "forward" for node in nodes if operator_of(node).overloadpacket.__name__ in bare
        )
        raise Error(
            f"The program needs {', '.join(missing)} (in {', '.join(places)}), which the kernel library of "
            f"{library.target} does not register, so it would not load. Write that with other operators, or link "
            "ExecuTorch's portable kernel and list it under library.also in a target file."
        )
