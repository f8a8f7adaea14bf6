"""LSTM, GRU and plain recurrent layers, unrolled. Every step reads the same stored weights."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._capture.marks import STATE_OUTPUT
from edgequant._ops import Range, Unsupported, read
from edgequant._torch import aten

from .registry import decomposes

State = list[Tensor]
# (the input's share of each gate, the state's share of each gate, the state) -> the next state
Cell = Callable[[list[Tensor], list[Tensor], State], State]

MOST_STEPS = 1024


def _lstm(from_input: list[Tensor], from_state: list[Tensor], state: State) -> State:
    admit, forget, candidate, emit = map(operator.add, from_input, from_state)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


def _gru(from_input: list[Tensor], from_state: list[Tensor], state: State) -> State:
    reset, keep = ((a + b).sigmoid() for a, b in zip(from_input[:2], from_state[:2], strict=True))
    candidate = (from_input[2] + reset * from_state[2]).tanh()
    return [candidate + keep * (state[0] - candidate)]


def _plain(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda from_input, from_state, _: [activation(from_input[0] + from_state[0])]


_CELLS: dict[str, tuple[Cell, int]] = {
    "lstm": (_lstm, 4),
    "gru": (_gru, 3),
    "rnn_tanh": (_plain(torch.tanh), 1),
    "rnn_relu": (_plain(torch.relu), 1),
}


def _step(name: str, projected: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    cell, gates = _CELLS[name]
    return cell(list(projected.chunk(gates, -1)), list(F.linear(state[0], weight, bias).chunk(gates, -1)), state)


def _one_step(name: str, x: Tensor, state: Any, w_input: Tensor, w_state: Tensor, b_input: Any, b_state: Any) -> Any:
    new = _step(name, F.linear(x, w_input, b_input), list(state) if name == "lstm" else [state], w_state, b_state)
    return tuple(new) if name == "lstm" else new[0]


def _layers(name: str, x: Tensor, states: Any, parameters: list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    has_bias, layers, dropout, training, bidirectional, batch_first = options
    time, directions = int(batch_first), 1 + bidirectional
    if (steps := x.shape[time] * layers * directions) > MOST_STEPS:
        raise Unsupported(f"it unrolls to {steps} steps, over the limit of {MOST_STEPS}; stream it with its state")
    each, finals = len(parameters) // (layers * directions), []
    for layer in range(layers):
        sequences = []
        for index in range(layer * directions, (layer + 1) * directions):
            w_input, w_state, *rest = parameters[index * each : (index + 1) * each]
            b_input, b_state, *projection = rest if has_bias else [None, None, *rest]
            projected, results = F.linear(x, w_input, b_input), {}
            state = [part[index] for part in (states if name == "lstm" else [states])]
            for t in range(x.shape[time])[:: -1 if index % directions else 1]:
                state = _step(name, projected.select(time, t), state, w_state, b_state)
                state[0] = results[t] = F.linear(state[0], *projection) if projection else state[0]
            sequences.append(torch.stack([results[t] for t in sorted(results)], time))
            finals.append(state)
        x = torch.cat(sequences, -1)
        x = F.dropout(x, dropout) if dropout and training and layer < layers - 1 else x
    return (x, *(torch.stack(parts) for parts in zip(*finals, strict=True)))


for _name in _CELLS:
    decomposes(getattr(aten, _name).input, wide=True, always=True)(partial(_layers, _name))
    decomposes(getattr(aten, f"{_name}_cell").default, wide=True, always=True)(partial(_one_step, _name))

_FIRST_STATE = {getattr(aten, name).input: 1 for name in _CELLS}
_FIRST_STATE |= {getattr(aten, f"{name}_cell").default: 0 for name in _CELLS}


def mark_states(graph: fx.Graph) -> None:
    """Tie each input that is a layer's state to the output that is its next state."""
    outputs: Any = graph.output_node().args[0]
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    for node in graph.nodes:
        if node.target in _FIRST_STATE:
            states = node.args[1] if isinstance(node.args[1], list | tuple) else [node.args[1]]
            for place, state in enumerate(states, _FIRST_STATE[node.target]):
                several = isinstance(node.meta["val"], list | tuple)
                results = [user for user in node.users if user.args[1] == place] if several else [node]
                reached = [outputs.index(end) for result in results for end in _moved(result) if end in outputs]
                while _moves(state):
                    state = state.all_input_nodes[0]
                if state.op == "placeholder" and reached:
                    state.meta[STATE_OUTPUT] = reached[0]


def _moves(node: fx.Node) -> bool:
    call = read(node)
    regroups = node.target in (operator.getitem, aten.stack.default, aten.unbind.int, aten.contiguous.default)
    return regroups or bool(call and call.op.range is Range.SHARED)


def _moved(node: fx.Node) -> list[fx.Node]:
    return [node, *(end for user in node.users if _moves(user) for end in _moved(user))]
