"""Letting an exported graph run at another batch size than its example's."""

import operator
from typing import Any

import torch
from torch import fx

from edgequant._ops import arguments, is_constant, shape_of
from edgequant._torch import aten, pytree

from .edits import substitute

_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_EVERYTHING = [[start, stop, 1] for start in (None, 0) for stop in (None, 2**63 - 1)]


def free_batch(module: fx.GraphModule) -> None:
    """Export writes `x.view(x.size(0), -1)` with a number for the batch. Leave that axis open, and drop the guards."""
    graph = module.graph
    for node in graph.find_nodes(op="call_module", target="_guards_fn"):
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        if arguments(node)[2:] in _EVERYTHING:  # Export keeps `x[:]` only where the size is symbolic.
            substitute(node, node.args[0])
    reshapes = {node for node in graph.nodes if node.target in _RESHAPES and _has_closed_first_axis(node)}
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    shapes = [value.shape for value in inputs if isinstance(value, torch.Tensor) and value.ndim]
    if not (reshapes and shapes):
        return
    if all(isinstance(size, int) for shape in shapes for size in shape):
        reshapes = _DoubledRun(module, reshapes, shapes[0][0]).carrying_the_batch(inputs)
    else:
        reshapes = {node for node in reshapes if not isinstance(shape_of(node)[0], int)}
    for node in reshapes:
        node.update_arg(1, [-1, *shape_of(node)[1:]])


def _has_closed_first_axis(node: Any) -> bool:
    if is_constant(node) or "val" not in node.meta or not node.args[1] or node.args[1][0] == -1:
        return False
    return all(isinstance(size, int) and size for size in shape_of(node)[1:])


class _DoubledRun(fx.Interpreter):
    """Follows shapes alone, at twice the batch, to see where the batch is still the first axis."""

    def __init__(self, module: fx.GraphModule, reshapes: set[fx.Node], batch: int) -> None:
        super().__init__(module)
        self._reshapes, self._batch = reshapes, batch
        self._found: set[fx.Node] = set()

    def carrying_the_batch(self, inputs: list[Any]) -> set[fx.Node]:
        def doubled(x: torch.Tensor) -> torch.Tensor:
            shape = (2 * self._batch, *x.shape[1:]) if x.shape[:1] == (self._batch,) else x.shape
            return torch.empty(shape, dtype=x.dtype, device="meta")

        try:
            self.run(*pytree.tree_map_only(torch.Tensor, doubled, inputs), enable_io_processing=False)
        except (RuntimeError, AssertionError, ValueError, IndexError):
            return set()  # The batch is written into the graph in some other way too, so it runs at that size only.
        return self._found

    def run_node(self, node: Any) -> Any:
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(self.module)
            return value.detach().to("meta") if isinstance(value, torch.Tensor) else value
        if node in self._reshapes and shape_of(node)[0] % self._batch == 0:
            x: Any = self.env[node.args[0]]
            before = _exported_shape(node.args[0])
            if before and x.shape == (2 * before[0], *before[1:]):
                self._found.add(node)
                return x.reshape(-1, *shape_of(node)[1:])
        return super().run_node(node)


def _exported_shape(node: fx.Node) -> tuple[int, ...]:
    """convert_pt2e records no shape on its quantize and dequantize nodes."""
    return shape_of(node) if "val" in node.meta else _exported_shape(node.all_input_nodes[0])
