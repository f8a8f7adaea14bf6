"""A graph as it will be deployed, seen through the nodes that only training or calibration needs."""

from dataclasses import dataclass

from torch import fx

from edgequant._transform.folds import has_statistics
from edgequant._transform.modes import is_dropout


@dataclass(frozen=True)
class View:
    """`graph` has no dropout, batch norm or observer. `seen` gives each node's value in it, `source` the way back."""

    graph: fx.Graph
    seen: dict[fx.Node, fx.Node]
    source: dict[fx.Node, fx.Node]

    @classmethod
    def of(cls, module: fx.GraphModule) -> "View":
        view = cls(fx.Graph(owning_module=module), {}, {})
        for node in module.graph.nodes:
            if not (node.op == "call_module" or is_dropout(node) or has_statistics(node)):
                view.seen[node] = view.graph.node_copy(node, view.seen.__getitem__)
                view.source[view.seen[node]] = node
            elif node.all_input_nodes:
                view.seen[node] = view.seen[node.all_input_nodes[0]]
        return view

    def result(self, node: fx.Node) -> fx.Node:
        """The node whose result is rounded: the batch norm after a layer, or else the node itself."""
        return next(filter(has_statistics, self.source[node].users), self.source[node])

    def operands(self, producer: fx.Node, consumer: fx.Node) -> list[fx.Node]:
        """What the consumer really reads, where the view shows it reading the producer."""
        return [operand for operand in self.source[consumer].all_input_nodes if self.seen.get(operand) is producer]
