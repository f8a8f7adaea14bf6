"""Small edits of an exported graph that keep its metadata whole."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from edgequant._ops import arguments
from edgequant._torch import schema_of

from .marks import COMPOSITE, FLOAT, WIDE

EXAMPLE_SHAPE = "edgequant_example_shape"  # In an input's `meta`: the example's, which may not be the one traced.
_INHERITED = ("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn", "custom", COMPOSITE, FLOAT, WIDE)
_DEEPEST = 12  # A node still undone after so many rules is going in circles, and is left as it is.


def rewrite(graph: fx.Graph, rule: Callable[[fx.Node], Sequence[fx.Node] | None]) -> None:
    """Show the rule each call that is read, in order. It edits the graph, and returns any new calls to be shown too."""
    pending = [(node, 0) for node in reversed(graph.nodes)]
    while pending:
        node, depth = pending.pop()
        # A node without users is dead, or was replaced while it waited here.
        if node.op == "call_function" and node.users and depth <= _DEEPEST:
            pending += [(part, depth + 1) for part in reversed(rule(node) or ())]


def copied(module: fx.GraphModule) -> tuple[fx.GraphModule, dict[fx.Node, fx.Node]]:
    """A module to edit, and each node's copy in it. It shares the stored tensors, so never write into those."""
    graph, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    graph.output(graph.graph_copy(module.graph, copies))
    return fx.GraphModule(module, graph), copies


def insert(before: fx.Node, target: Callable[..., Any], *args: Any, like: fx.Node | None = None) -> fx.Node:
    """A new call, of `before`'s module. It has the shape and type of `like`, where a later step needs to know them."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta = inherited(before) | ({"val": like.meta.get("val")} if like else {})
    return node


def constant_value(node: fx.Node) -> torch.Tensor:
    """The value of a node for which `is_constant` holds."""
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(node.graph.owning_module).detach()
    return node.target(*fx.map_arg(node.args, constant_value), **fx.map_arg(node.kwargs, constant_value))  # type: ignore[operator]


def add_constant(user: fx.Node, value: torch.Tensor, name: str = "constant") -> fx.Node:
    """A new stored tensor, placed just before `user`."""
    graph, module = user.graph, user.graph.owning_module
    assert module is not None
    with graph.inserting_before(user):
        node = graph.create_node("get_attr", "", name=f"{user.name}_{name}")
    node.target = node.name
    while hasattr(module, node.target):
        node.target += "_"
    module.register_buffer(node.target, value)
    node.meta = inherited(user) | {"val": _fake_mode(graph).from_tensor(value, static_shapes=True)}
    return node


def set_constant(user: fx.Node, position: int, value: torch.Tensor, name: str = "constant") -> fx.Node:
    """Give one argument of `user` a new value. The old tensor, which the user's model may own, is left as it was."""
    user.args = (*user.args, *arguments(user)[len(user.args) : position + 1])
    positional = [argument.name for argument in schema_of(user.target).arguments[: len(user.args)]]
    user.kwargs = {name: given for name, given in user.kwargs.items() if name not in positional}
    constant = add_constant(user, value, name)
    user.update_arg(position, constant)
    return constant


def inherited(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in _INHERITED if key in node.meta}


def _fake_mode(graph: fx.Graph) -> Any:
    return next(node.meta["val"].fake_mode for node in graph.nodes if hasattr(node.meta.get("val"), "fake_mode"))


def replace_with(node: fx.Node, function: Callable[..., Any], *args: Any, lowered: bool = False) -> list[fx.Node]:
    """Put the operators of `function(*args)`, which is plain PyTorch, in place of a node. Returns them in order.

    If `lowered`, torch first breaks up every operator that it defines in terms of others.
    """
    operands: list[fx.Node] = []
    fx.map_arg(args, operands.append)
    operands = list(dict.fromkeys(operands))

    def flat(*values: Any) -> Any:
        return function(*fx.map_arg(args, dict(zip(operands, values, strict=True)).__getitem__))

    with torch.no_grad(), _fake_mode(node.graph):
        # Detached, so that two operands with one example value are still told apart.
        examples = [v.detach() if isinstance(v := operand.meta["val"], torch.Tensor) else v for operand in operands]
        traced = make_fx(flat, pre_dispatch=not lowered)(*examples).graph
    traced.eliminate_dead_code()
    placeholders = [part for part in traced.nodes if part.op == "placeholder"]
    copies, added = dict(zip(placeholders, operands, strict=True)), []
    for part in traced.nodes:
        if part.op == "get_attr":
            copies[part] = add_constant(node, constant_value(part))
        elif part.target is torch.ops.aten.detach_.default:  # Left by torch.tensor().
            copies[part] = copies[part.args[0]]
        elif part.op == "call_function":
            with node.graph.inserting_before(node):
                copies[part] = node.graph.node_copy(part, copies.__getitem__)
            copies[part].meta = inherited(node) | {"val": part.meta.get("val")}
            added.append(copies[part])
    substitute(node, fx.map_arg(traced.output_node().args[0], copies.__getitem__))
    return added


def substitute(node: fx.Node, result: Any) -> None:
    """Remove a node in favour of another, or of a sequence of others if it has several results."""
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    else:
        for item in list(node.users):
            substitute(item, result[item.args[1]])
    node.graph.erase_node(node)


def tidy(module: fx.GraphModule) -> None:
    """Drop the nodes and the stored tensors that nothing reads."""
    for node in reversed(module.graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not mutates(node):
            module.graph.erase_node(node)
    used = {node.target for node in module.graph.nodes if node.op == "get_attr"}
    for name, _ in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        if name not in used:
            delattr(module, name)
    module.recompile()


def mutates(node: fx.Node) -> bool:
    schema = schema_of(node.target)
    return schema is not None and schema.is_mutable


def sole_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
