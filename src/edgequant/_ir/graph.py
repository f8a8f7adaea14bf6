"""Tensors, nodes and graphs. Passes leave the graph that they are given as it was, and return a new one."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgequant._numerics import ChannelQParams, QParams, integer_range


@dataclass(frozen=True)
class Origin:
    """Where in the user's model an operator came from."""

    module: str = ""
    source: str = ""
    node: str = ""

    def __str__(self) -> str:
        return (self.module or "the model's own forward") + (f" ({self.source})" if self.source else "")


@dataclass(frozen=True)
class Probe:
    """Ties a tensor to the simulation: it holds the value of the Q/DQ graph's `node`.

    That value is reshaped to `shape`, permuted, and reshaped again to the tensor's own shape. Where several nodes
    approximate one operator, `slack` is the share of the value by which they may miss it.
    """

    node: str
    shape: tuple[int, ...]
    permutation: tuple[int, ...]
    slack: float = 0.0


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value, or a constant if it has `data`. Without `qparams` it is float, boolean or a plain integer."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    qparams: QParams | ChannelQParams | None = None
    data: np.ndarray | None = None
    probe: Probe | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def q(self) -> QParams:
        """The parameters of a tensor that is known to have one scale."""
        assert isinstance(self.qparams, QParams), f"{self.name} is not quantized per tensor"
        return self.qparams

    @property
    def scales(self) -> np.ndarray:
        """Each channel's scale, or the one scale as an array."""
        if isinstance(self.qparams, ChannelQParams):
            return self.qparams.scales
        return np.array([self.q.scale], np.float32)

    @property
    def values(self) -> np.ndarray:
        """The data of a tensor that is known to be constant."""
        assert self.data is not None, f"{self.name} is not constant"
        return self.data

    def like(self, shape: tuple[int, ...] | None = None, qparams: QParams | None = None) -> "Tensor":
        """A new intermediate value with this one's name and, unless given, its shape and parameters."""
        shape = self.shape if shape is None else tuple(shape)
        return Tensor(self.name, shape, qparams.dtype if qparams else self.dtype, qparams or self.qparams)

    def holding(self, data: np.ndarray, **changes: Any) -> "Tensor":
        """This constant with other data."""
        return replace(self, data=data, shape=data.shape, **changes)

    def permuted(self, order: tuple[int, ...]) -> "Tensor":
        """The same value with its axes stored in another order."""
        qparams, probe = self.qparams, self.probe
        if isinstance(qparams, ChannelQParams):
            qparams = replace(qparams, axis=order.index(qparams.axis))
        if probe:
            probe = replace(probe, shape=self.shape, permutation=order)
        data = None if self.data is None else self.data.transpose(order)
        return Tensor(self.name, tuple(self.shape[axis] for axis in order), self.dtype, qparams, data, probe)

    def __repr__(self) -> str:
        about = f" {self.qparams.scale:.3g} {self.qparams.zero_point:+}" if isinstance(self.qparams, QParams) else ""
        return f"{self.name}<{self.dtype}{list(self.shape)}{about}>"


@dataclass(frozen=True, eq=False)
class Node:
    """One operator with one result. `kinds.py` lists the kinds with their inputs and attributes."""

    kind: str
    inputs: tuple[Tensor, ...]
    output: Tensor
    attrs: dict[str, Any] = field(default_factory=dict)
    origin: Origin = Origin()

    def but(self, *inputs: Tensor, output: Tensor | None = None, **attrs: Any) -> "Node":
        """This node with other inputs, output or attributes."""
        return Node(self.kind, inputs or self.inputs, output or self.output, self.attrs | attrs, self.origin)

    @property
    def integer_bounds(self) -> tuple[int, int]:
        """What the `clamp` attribute leaves of a quantized result's type."""
        q, (low, high) = self.output.q, integer_range(self.output.dtype)
        bounds = np.rint(np.array(self.attrs.get("clamp", (-math.inf, math.inf))) / q.scale) + q.zero_point
        # A symmetric range leaves out its type's lowest value: that one step is not worth an operator.
        bounds = np.clip(bounds, low if q.qmin <= low + 1 else q.qmin, min(high, q.qmax))
        return int(bounds[0]), int(bounds[1])

    def __repr__(self) -> str:
        attrs = [f"{name}={value}" for name, value in self.attrs.items() if not callable(value)]
        return f"{self.output} = {self.kind}({', '.join([*map(repr, self.inputs), *attrs])})"


@dataclass(frozen=True)
class Port:
    """An input or output. Its tensor is the model's, permuted and then reshaped."""

    name: str
    tensor: Tensor
    model_shape: tuple[int, ...]
    permutation: tuple[int, ...]
    feeds: int | None = None  # Of an output: the input that takes its bytes on the next call.


@dataclass(frozen=True)
class Graph:
    """Nodes in the order that they run."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]

    def producers(self) -> dict[Tensor, Node]:
        return {node.output: node for node in self.nodes}

    def readers(self) -> dict[Tensor, list[Node | Port]]:
        """Who reads each tensor, the outputs included."""
        readers: dict[Tensor, list[Node | Port]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                readers[tensor].append(node)
        for port in self.outputs:
            readers[port.tensor].append(port)
        return readers

    def pruned(self) -> "Graph":
        """Without the nodes that no output needs."""
        needed, kept = {port.tensor for port in self.outputs}, []
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=tuple(reversed(kept)))

    def __str__(self) -> str:
        lines = [f"input {port.name}: {port.tensor}" for port in self.inputs]
        return "\n".join([*lines, *map(repr, self.nodes), *(f"output {p.name}: {p.tensor}" for p in self.outputs)])
