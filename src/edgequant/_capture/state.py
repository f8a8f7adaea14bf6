"""State: inputs that an output feeds on the next call. A buffer that the model writes becomes such a pair."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from edgequant._build.manifest import StatePair
from edgequant._errors import Error, suggest
from edgequant._ops import Range, dtype_of, is_float, read, shape_of

from .edits import constant_value, tidy
from .export import Captured
from .marks import CARRIED, SOURCE, STATE_OUTPUT, WIDE, widen

ACCUMULATES = "a state accumulates their rounding from step to step"


def with_buffers_as_state(captured: Captured) -> Captured:
    """Their ports follow the model's own. A buffer that reaches no result, such as a count of calls, is dropped."""
    graph, end = captured.module.graph, captured.module.graph.output_node()
    written: dict[Any, Any] = {}
    for write in captured.writes:
        buffer, value = write.args[:2]
        written[buffer] = value
        write.replace_all_uses_with(written[buffer])
        graph.erase_node(write)
    needed = _reached(_results(graph), lambda node: [*node.all_input_nodes, *filter(None, [written.get(node)])])
    for buffer in [node for node in graph.nodes if node in written and node in needed]:
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            port = graph.placeholder(f"{buffer.name}_state")
        name = buffer.meta[SOURCE] if buffer.meta[SOURCE] not in captured.input_names else f"self.{buffer.meta[SOURCE]}"
        port.meta["val"], pair = buffer.meta["val"], StatePair(len(captured.input_names), len(captured.output_names))
        end.args = ((*_results(graph), written[buffer]),)
        captured = replace(
            captured,
            input_names=(*captured.input_names, name),
            output_names=(*captured.output_names, f"next_{name}"),
            state={**captured.state, pair: constant_value(buffer).clone()},
        )
        written = {key: port if value is buffer else value for key, value in written.items()}
        buffer.replace_all_uses_with(port)
    if written:
        tidy(captured.module)
    return replace(captured, writes=())


def with_declared_state(captured: Captured, declared: Mapping[Any, Any], example: Sequence[torch.Tensor]) -> Captured:
    """`declared` is the user's map from inputs to outputs. Each starts from the example's value."""
    pairs = [
        StatePair(_index(key, captured.input_names, "input"), _index(value, captured.output_names, "output"))
        for key, value in declared.items()
    ]
    if len({pair.input for pair in pairs}) < len(pairs) or len({pair.output for pair in pairs}) < len(pairs):
        raise Error(f"state={dict(declared)} names an input or an output twice. Give each state one of each.")
    if len(pairs) == len(captured.input_names):
        raise Error("state names every input, which leaves nothing for a stream to hold. Leave out the signal's.")
    initial = {pair: example[pair.input].clone() for pair in sorted(pairs, key=lambda pair: pair.input)}
    return replace(captured, state=initial)


def mark_carried(captured: Captured) -> None:
    """On a canonical graph: tie each state's two ends, and ask for 16 bits where its error would add up."""
    graph = captured.module.graph
    inputs, results = graph.find_nodes(op="placeholder"), _results(graph)
    for pair in captured.state:
        _require_alike(captured, pair, inputs[pair.input], results[pair.output])
        inputs[pair.input].meta |= {STATE_OUTPUT: pair.output, CARRIED: True}
    for pair in captured.state:
        widen(accumulating(graph, inputs[pair.input]), ACCUMULATES, weighted=True)
    for pair in captured.state:  # What is read in 16 bits must not pass through 8 on its way round.
        wide = [user.meta[WIDE] for user in inputs[pair.input].users if WIDE in user.meta]
        moves = _reached([results[pair.output]], lambda node: node.all_input_nodes if _only_moves(node) else ())
        for node in filter(_only_moves, moves) if wide else ():
            node.meta.setdefault(WIDE, wide[0])


def accumulating(graph: fx.Graph, state: fx.Node) -> list[fx.Node]:
    """The operators through which a state comes back to itself, unless they only move it along, as in a ring buffer."""
    carried = [node for node in graph.find_nodes(op="placeholder") if CARRIED in node.meta]
    source = {node: _results(graph)[node.meta[STATE_OUTPUT]] for node in carried}
    later = _reached([state], lambda node: [*node.users, *(port for port in carried if source[port] is node)])
    earlier = _reached([state], lambda node: [source[node]] if node in source else node.all_input_nodes)
    loop = [node for node in later if node in earlier and node.op == "call_function" and is_float(node)]
    return [] if all(map(_only_moves, loop)) else loop


def undeclared_state_notes(captured: Captured) -> Iterator[str]:
    inputs = zip(captured.input_names, captured.module.graph.find_nodes(op="placeholder"), strict=True)
    if found := {name: x.meta[STATE_OUTPUT] for name, x in inputs if STATE_OUTPUT in x.meta and CARRIED not in x.meta}:
        yield (
            f"The inputs {list(found)} look like state, and the figures are for single steps from the states in the "
            f"data. If outputs are fed back to them, pass state={found} and whole streams."
        )


def _results(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def _only_moves(node: fx.Node) -> bool:
    return bool((call := read(node)) and call.op.range is Range.SHARED)


def _reached(starts: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> dict[fx.Node, None]:
    found, pending = dict[fx.Node, None](), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += neighbours(node)
    return found


def _index(key: Any, names: Sequence[str], side: str) -> int:
    if key in names:
        return names.index(key)
    if type(key) is int and -len(names) <= key < len(names):
        return key % len(names)
    raise Error(
        f"state names the {side} {key!r}, and the model's {side}s are {list(names)}. Give one of those, or its index "
        f"from 0.{suggest(str(key), names)}"
    )


def _require_alike(captured: Captured, pair: StatePair, given: fx.Node, result: fx.Node) -> None:
    name = captured.input_names[pair.input]
    ends = [f"{str(dtype_of(node)).removeprefix('torch.')}{list(shape_of(node))}" for node in (given, result)]
    if ends[0] != ends[1]:
        raise Error(
            f"The state {name!r} is {ends[0]}, and the output {captured.output_names[pair.output]!r} that is to feed "
            f"it is {ends[1]}. Pair it with the output that holds its next value, in a shape that does not change."
        )
    if not given.users:
        raise Error(f"The model never reads the input {name!r}, so it is no state. Leave it out of state.")
