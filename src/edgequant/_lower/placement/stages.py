"""Cutting a graph into stages that run in turn, each wholly on the NPU or wholly on the CPU."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from edgequant._ir import Graph, Node, Port, Tensor


@dataclass(frozen=True)
class Stage:
    """`graph` shares its tensors with the whole, so they say how the stages are joined."""

    on_npu: bool
    graph: Graph

    def giving(self, tensors: Collection[Tensor]) -> "Stage":
        """With those of the tensors that it computes as further outputs."""
        given = {port.tensor for port in self.graph.outputs}
        more = [_port(n.output) for n in self.graph.nodes if n.output in tensors and n.output not in given]
        return replace(self, graph=replace(self.graph, outputs=(*self.graph.outputs, *more)))


def partition(graph: Graph, on_cpu: Collection[Node]) -> list[Stage]:
    """As few stages as the order of the nodes allows. Reshapes alone are no work for an NPU, and go to the CPU."""
    on_cpu = set(on_cpu)
    while True:
        groups = min((_groups(graph, on_cpu, first) for first in (True, False)), key=lambda g: _cost(g, on_cpu))
        idle = [node for nodes in groups if all(node.kind == "reshape" for node in nodes) for node in nodes]
        if on_cpu.issuperset(idle):
            return [
                Stage(nodes[0] not in on_cpu, stage) for nodes, stage in zip(groups, _cut(graph, groups), strict=True)
            ]
        on_cpu.update(idle)


def _groups(graph: Graph, on_cpu: set[Node], cpu_first: bool) -> list[list[Node]]:
    """The two sides take turns, and each node runs in its side's first turn at which its inputs are ready."""
    turn_of: dict[Tensor, int] = {}
    turns = defaultdict(list)
    for node in graph.nodes:
        turn = max((turn_of.get(x, 0) for x in node.inputs), default=0)
        turn += (turn % 2 == 0) != ((node in on_cpu) == cpu_first)
        turn_of[node.output] = turn
        turns[turn].append(node)
    return [turns[turn] for turn in sorted(turns)]


def _cost(groups: list[list[Node]], on_cpu: set[Node]) -> tuple[int, int]:
    return sum(nodes[0] not in on_cpu for nodes in groups), len(groups)


def _cut(graph: Graph, groups: Sequence[Sequence[Node]]) -> Iterable[Graph]:
    """The model's own inputs and outputs keep their ports and their order, and other tensors get unused names."""
    ports = {port.tensor: port for port in (*graph.inputs, *graph.outputs)}
    names = {port.name for port in ports.values()}
    reads = [dict.fromkeys(x for n in nodes for x in n.inputs if x.data is None) for nodes in groups]
    writes = [{node.output for node in nodes} for nodes in groups]
    taken = [[x for x in read if x not in written] for read, written in zip(reads, writes, strict=True)]
    for tensor in (x for inputs in taken for x in inputs if x not in ports):
        port = _port(tensor)
        while port.name in names:
            port = replace(port, name=f"{port.name}_")
        names.add(port.name)
        ports[tensor] = port
    for nodes, inputs, written in zip(groups, taken, writes, strict=True):
        sides = (tuple(port for tensor, port in ports.items() if tensor in side) for side in (set(inputs), written))
        yield Graph(next(sides), next(sides), tuple(nodes))


def _port(tensor: Tensor) -> Port:
    return Port(tensor.name, tensor, tensor.shape, tuple(range(tensor.rank)))
