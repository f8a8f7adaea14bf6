"""The order of the work: a layer at a time, or neighbours row by row where that lowers the peak of memory."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from edgequant._ir import Graph, Node, Tensor

from .elementwise import elementwise
from .kernel_set import KernelSet
from .layer import Layer, Rows
from .movers import bilinear, gather, mover
from .reductions import pool, reduction, softmax
from .weighted import is_pointwise, row_products, weighted

_LONGEST_CHAIN = 16
_WORTH_FUSING = 0.9  # Rows cost a few more instructions than whole layers, so the peak must fall to this share,
_NEAR_ENOUGH = 1.03  # and no more layers are fused than bring it this near to the least.

# Any other kind is elementwise.
_LAYERS: dict[str, Callable[[Node, KernelSet, int | None], Layer]] = {
    **dict.fromkeys(("conv", "linear"), weighted),
    **dict.fromkeys(("avg_pool", "max_pool"), pool),
    **dict.fromkeys(("mean", "sum", "reduce_max", "reduce_min", "argmax"), reduction),
    **dict.fromkeys(("reshape", "transpose", "concat", "slice", "pad", "broadcast"), mover),
    "row_products": row_products,
    "gather": gather,
    "resize": bilinear,
    "softmax": softmax,
}


@dataclass(frozen=True, eq=False)
class Stage:
    """One layer, or a chain in which each makes a row when the next needs it. Only the last one's result is whole."""

    layers: tuple[Layer, ...]

    @property
    def output(self) -> Tensor:
        return self.layers[-1].node.output

    @cached_property
    def rings(self) -> dict[Tensor, int]:
        """The rows that are held of each result within the chain."""
        pairs = itertools.pairwise(self.layers)
        return {a.node.output: min(b.rows.span if b.rows else 1, a.node.output.shape[1]) for a, b in pairs}

    @cached_property
    def inputs(self) -> list[Tensor]:
        return [x for layer in self.layers for x in layer.inputs if x not in self.rings]

    @property
    def scratch_bytes(self) -> int:
        return max(layer.scratch_bytes for layer in self.layers)

    @cached_property
    def leads(self) -> Mapping[Tensor, int]:
        """As a layer's. While a row of the result is written, each layer has still to read from its next row on."""
        if len(self.layers) == 1:
            return self.layers[0].leads
        height = self.output.shape[1]
        written, next_rows, made = (
            (np.arange(height) + 1) * row_bytes(self.output),
            np.arange(height),
            np.arange(height) + 1,
        )
        leads: dict[Tensor, int] = {}
        for layer in reversed(self.layers):
            count = layer.node.output.shape[1]
            rows = layer.rows or Rows(np.arange(count), np.arange(count) + 1, 1)
            for x in (x for x in layer.inputs if x not in self.rings):
                first = np.append(rows.first, x.shape[1])[next_rows] * (x.shape[1] > 1)
                leads[x] = max(leads.get(x, 0), int((written - first * row_bytes(x)).max()))
            next_rows = made = np.append(0, rows.end)[made]
        return leads


def row_bytes(tensor: Tensor) -> int:
    return tensor.nbytes // tensor.shape[1]


def homes_of(graph: Graph) -> dict[Tensor, Tensor]:
    """For each tensor that is only another's bytes in a new shape, that other."""
    homes: dict[Tensor, Tensor] = {}
    # Carrying a state overwrites its input, so no output may be only that input's bytes.
    states = {graph.inputs[port.feeds].tensor for port in graph.outputs if port.feeds is not None}
    results = {port.tensor for port in graph.outputs}
    for node in graph.nodes:
        if node.kind == "reshape" and (x := node.inputs[0]).data is None:
            home = homes.get(x, x)
            homes |= {} if home in states and node.output in results else {node.output: home}
    return homes


def layer_for(node: Node, kernels: KernelSet, rows_held: int | None = None) -> Layer:
    return _LAYERS.get(node.kind, elementwise)(node, kernels, rows_held)


def row_layer(layer: Layer, kernels: KernelSet, rows_held: int | None) -> Layer:
    """The layer as a function that writes one row. Unless it has a window, it is handed the rows that it reads."""
    node = layer.node
    if layer.rows:
        return layer_for(node, kernels, rows_held or node.inputs[0].shape[1])
    rows = {x: replace(x, shape=(1, 1, *x.shape[2:])) for x in (*layer.inputs, node.output)}
    made = layer_for(node.but(*(rows.get(x, x) for x in node.inputs), output=rows[node.output]), kernels)
    wholes = {id(row): whole for whole, row in rows.items()}
    return replace(made, node=node, operands={name: wholes.get(id(x), x) for name, x in made.operands.items()})


def schedule(graph: Graph, kernels: KernelSet) -> list[Stage]:
    homes = homes_of(graph)
    layers = [layer_for(node, kernels) for node in graph.nodes if node.output not in homes]
    peaks = _peaks(graph, layers, homes)
    unfused = max((peaks[index, index + 1] for index in range(len(layers))), default=0)
    least = _best_cuts(peaks, len(layers), lambda before, span: max(before, peaks[span]))[0]
    limit = least * _NEAR_ENOUGH if least < unfused * _WORTH_FUSING else unfused
    within = {span: peak for span, peak in peaks.items() if peak <= limit}
    cuts = _best_cuts(within, len(layers), lambda before, span: before + (span[1] - span[0]) ** 2)[1]
    return [_stage(layers[start:end], kernels) for start, end in itertools.pairwise(cuts)]


def _stage(layers: Sequence[Layer], kernels: KernelSet) -> Stage:
    stage = Stage(tuple(layers))
    if len(layers) == 1:
        return stage
    return Stage(tuple(row_layer(layer, kernels, stage.rings.get(layer.node.inputs[0])) for layer in layers))


def _best_cuts(
    spans: Mapping[tuple[int, int], int], count: int, extended: Callable[[int, tuple[int, int]], int]
) -> tuple[int, list[int]]:
    """The cheapest way to cover the layers with spans, and its cost."""
    best = {0: (0, [0])}
    for start, end in sorted(spans):
        if start in best:
            found = extended(best[start][0], (start, end)), [*best[start][1], end]
            best[end] = min(best.get(end, found), found)
    return best[count]


def _peaks(graph: Graph, layers: Sequence[Layer], homes: Mapping[Tensor, Tensor]) -> dict[tuple[int, int], int]:
    """The least bytes that each run of layers needs as one stage, for every run that can be one."""
    born = {port.tensor: -1 for port in graph.inputs} | {layer.node.output: at for at, layer in enumerate(layers)}
    last = {homes.get(x, x): at for at, layer in enumerate(layers) for x in layer.inputs}
    last |= {homes.get(port.tensor, port.tensor): len(layers) for port in graph.outputs}
    readers, peaks = graph.readers(), {}
    for start in range(len(layers)):
        waiting = sum(x.nbytes for x, at in last.items() if born[x] < start <= at)
        for end in range(start + 1, min(start + _LONGEST_CHAIN, len(layers)) + 1):
            if end - start > 1 and not _can_chain(layers[end - 2], layers[end - 1], readers):
                break
            stage = Stage(tuple(layers[start:end]))
            size, rings = stage.output.nbytes, sum(held * row_bytes(x) for x, held in stage.rings.items())
            shared = (
                min(size - lead, x.nbytes) for x, lead in stage.leads.items() if last.get(homes.get(x, x), end) < end
            )
            peaks[start, end] = waiting + size + rings + stage.scratch_bytes - max([0, *shared])
    return peaks


def _can_chain(before: Layer, after: Layer, readers: Mapping[Tensor, Sequence[object]]) -> bool:
    between = before.node.output
    return (
        _goes_by_rows(before)
        and _goes_by_rows(after)
        and set(readers[between]) == {after.node}
        and (after.rows is not None or between.shape[1] == after.node.output.shape[1])
    )


def _goes_by_rows(layer: Layer) -> bool:
    node, y = layer.node, layer.node.output
    if y.rank != 4 or y.shape[0] != 1 or y.shape[1] == 1 or node.inputs[0].data is not None:
        return False
    if node.kind in _LAYERS:
        return layer.rows is not None or (node.kind == "conv" and is_pointwise(node))
    return all(x.data is None or x.shape[1] == 1 for x in node.inputs)
