"""Layout, assigned once: the order of every tensor's axes, chosen so that transposes move the fewest bytes.

A beam search goes through the nodes, keeping the cheapest ways to hold the tensors that are still to be read.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Any

from edgequant._ir import Builder, Graph, Node, Port, Tensor

from .orders import Option, Order, in_memory, options, plain

_BEAM = 24
# In bytes moved: what any transpose costs on top, a reshape, and a port in an order other than the model's.
_TRANSPOSE, _RESHAPE, _SURPRISE = 256.0, 1.0, 0.01

Held = dict[Tensor, tuple[Order, ...]]  # The orders that a tensor is at hand in. Empty for an input not yet read.


@dataclass(frozen=True)
class _Path:
    cost: float
    held: Held
    option: Option | None = None
    before: "_Path | None" = None


def assign_layout(graph: Graph, *, free_ports: bool) -> Graph:
    """With `free_ports`, inputs and outputs take whichever order saves a transpose."""
    emitter = _Emitter(graph, free_ports)
    for node, option in zip(graph.nodes, _search(graph, free_ports), strict=True):
        emitter.add(node, option)
    inputs = tuple(emitter.port(port, emitter.first_order(port)) for port in graph.inputs)

    def order_of(port: Port) -> Order:
        if port.feeds is not None:
            return inputs[port.feeds].permutation
        return emitter.first_order(port) if free_ports else plain(port.tensor.rank)

    outputs = tuple(emitter.port(port, order_of(port)) for port in graph.outputs)
    return Graph(inputs, outputs, tuple(emitter.builder.nodes)).pruned()


def _price(tensor: Tensor, order: Order, held: tuple[Order, ...]) -> float:
    if not held:
        return _SURPRISE * (order != plain(tensor.rank))
    if order in held:
        return 0.0
    same_bytes = in_memory(tensor.shape, order) in (in_memory(tensor.shape, other) for other in held)
    return _RESHAPE if same_bytes else _TRANSPOSE + tensor.nbytes


def _any_order(tensor: Tensor) -> tuple[Order, ...]:
    rank = tensor.rank
    return tuple((0, *rest) for rest in itertools.permutations(range(1, rank))) if 0 < rank <= 4 else ()


def _search(graph: Graph, free_ports: bool) -> list[Option]:
    last_read: dict[Tensor, Node | None] = {x: node for node in graph.nodes for x in node.inputs}
    last_read |= {port.tensor: None for port in graph.outputs}
    paths = [_Path(0.0, {port.tensor: () if free_ports else (plain(port.tensor.rank),) for port in graph.inputs})]
    for node in graph.nodes:
        extended: dict[Any, _Path] = {}
        for path in paths:
            for option in options(node, lambda x, held=path.held: held[x] or _any_order(x)):  # type: ignore[misc]
                cost, held = path.cost, dict(path.held)
                for x, order in zip(node.inputs, option[0], strict=True):
                    if x.data is None and order not in held[x]:
                        cost += _price(x, order, held[x])
                        held[x] += (order,)
                for x in node.inputs:
                    if last_read[x] is node:
                        held.pop(x, None)
                held[node.output] = (option[1],)
                key = tuple(held.values())
                if key not in extended or cost < extended[key].cost:
                    extended[key] = _Path(cost, held, option, path)
        paths = _promising(sorted(extended.values(), key=lambda path: path.cost))

    def total(path: _Path) -> float:
        tensors = [port.tensor for port in graph.outputs if port.tensor.data is None]
        prices = [_price(x, plain(x.rank), path.held[x]) for x in tensors]
        return path.cost + sum(min(price, _SURPRISE) if free_ports else price for price in prices)

    chosen, end = [], min(paths, key=total)
    while end.option and end.before:
        chosen.append(end.option)
        end = end.before
    return chosen[::-1]


def _promising(paths: list[_Path]) -> list[_Path]:
    """A path is dropped if the best one could transpose its way to the same tensors for no more."""
    best = paths[0]

    def catch_up(path: _Path) -> float:
        different = (x for x, orders in path.held.items() if orders is not best.held[x])
        return sum(_price(x, order, best.held[x]) for x in different for order in path.held[x])

    return [best, *(path for path in paths[1:] if path.cost < best.cost + catch_up(path))][:_BEAM]


class _Emitter:
    def __init__(self, graph: Graph, free_ports: bool) -> None:
        self.builder = Builder()
        self.stored: dict[Tensor, dict[Order, Tensor]] = {
            port.tensor: {} if free_ports else {plain(port.tensor.rank): port.tensor} for port in graph.inputs
        }

    def add(self, node: Node, option: Option) -> None:
        self.builder.origin, order = node.origin, option[1]
        inputs = [self._in_order(x, wanted) for x, wanted in zip(node.inputs, option[0], strict=True)]
        if node.kind == "transpose":
            self.stored[node.output] = {order: inputs[0]}
            return
        output = node.output.permuted(order)
        if node.kind == "linear":
            x, weight, bias = inputs
            flat = weight.holding(weight.values.reshape(weight.shape[0], -1))
            inputs = [self.builder.reshape(x, (*output.shape[:-1], flat.shape[1])), flat, bias]
        self.stored[node.output] = {order: self.builder.add(node.kind, inputs, output, **_reordered(node.attrs, order))}

    def first_order(self, port: Port) -> Order:
        return next(iter(self.stored.get(port.tensor, ())), plain(port.tensor.rank))

    def port(self, port: Port, order: Order) -> Port:
        return replace(port, tensor=self._in_order(port.tensor, order), permutation=order)

    def _in_order(self, tensor: Tensor, order: Order) -> Tensor:
        if tensor.data is not None:
            return tensor.permuted(order)
        held = self.stored[tensor]
        if not held:
            held[order] = tensor.permuted(order)
        if order not in held:
            source = min(held, key=lambda other: _price(tensor, order, (other,)))
            moved = replace(tensor.permuted(order), probe=None)
            if _price(tensor, order, (source,)) == _RESHAPE:
                held[order] = self.builder.reshape(held[source], moved.shape, moved)
            else:
                held[order] = self.builder.transpose(held[source], [source.index(axis) for axis in order], moved)
        return held[order]


def _reordered(attrs: dict[str, Any], order: Order) -> dict[str, Any]:
    changes: dict[str, Any] = {
        name: tuple(attrs[name][axis] for axis in order) for name in ("ranges", "widths") if name in attrs
    }
    if "axes" in attrs:
        changes["axes"] = tuple(sorted(map(order.index, attrs["axes"])))
    return attrs | changes | ({"axis": order.index(attrs["axis"])} if "axis" in attrs else {})
