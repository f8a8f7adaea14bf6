"""The arena that a file needs in TFLite Micro on a 32-bit core, with any build of the kernels."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgequant._ir import Node
from edgequant._lower.placement import buffers_of
from edgequant._targets.schema import KERNEL_BUILDS, Kernels

_ALIGNMENT = 16
# Bounds on what the interpreter keeps: in all, and for each tensor or buffer, operator, and input or output.
_INTERPRETER_BYTES, _TENSOR_BYTES, _OPERATOR_BYTES, _PORT_BYTES = 512, 16, 160, 96
# And on what it borrows from the tensors' space while it loads: for a tensor or buffer, and for a channel of one layer.
_PLANNING_BYTES, _LOADING_BYTES, _CHANNEL_BYTES = 88, 2048, 16


class _Buffer(NamedTuple):
    size: int
    first: int  # The operator, counted from 1, that first needs it.
    last: int
    offset: int = -1  # If the file fixes it.


def arena_bytes(data: bytes, nodes: Mapping[str, Node], kernels: Kernels) -> int:
    """`nodes` are those that run on the CPU, by the name of their result in the file."""
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    graph, tensors = model.subgraphs[0], _tensors(model)
    operators = graph.operators or ()
    records = _INTERPRETER_BYTES + _OPERATOR_BYTES * len(operators)
    records += _PORT_BYTES * (len(graph.inputs) + len(graph.outputs))
    channels = max((len(x.scales) for node in nodes.values() for x in node.inputs if x.qparams), default=0)
    needs = []
    for build in KERNEL_BUILDS:
        scratch, kept = [], 0
        for time, operator in enumerate(operators, 1):
            names = (graph.tensors[index].name.decode(errors="replace") for index in operator.outputs)
            if node := nodes.get(next(names, "")):
                sizes = buffers_of(node, kernels, build)
            else:  # The Ethos-U operator lists the address and the size of each of its tensors.
                sizes = [(each * (len(operator.inputs) + len(operator.outputs)), False) for each in (8, 4)]
            scratch += [_Buffer(_aligned(size), time, time) for size, is_kept in sizes if not is_kept]
            kept += sum(_aligned(size) for size, is_kept in sizes if is_kept)
        count = len(graph.tensors) + len(scratch)
        loading = max(_PLANNING_BYTES * count, _LOADING_BYTES + _CHANNEL_BYTES * channels + _TENSOR_BYTES * count)
        needs.append(records + kept + _TENSOR_BYTES * count + max(_planned([*tensors, *scratch]), loading))
    return _aligned(max(needs))


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _tensors(model: Any) -> list[_Buffer]:
    graph, offsets = model.subgraphs[0], arena_offsets(model)
    operators = list(enumerate(graph.operators or (), 1))
    first = dict.fromkeys(graph.inputs, 0) | {index: time for time, each in operators for index in each.outputs}
    last = first | {index: time for time, each in operators for index in each.inputs}
    last |= dict.fromkeys(graph.outputs, len(operators))
    return [
        _Buffer(_aligned(_bytes(tensor)), first.get(index, -1), last.get(index, -1), offsets.get(index, -1))
        for index, tensor in enumerate(graph.tensors)
        if (content := model.buffers[tensor.buffer].data) is None or not len(content)
    ]


def _planned(buffers: list[_Buffer]) -> int:
    """As the interpreter places them: the largest first, of equals the latest, each in the lowest gap that holds it."""
    ordered = sorted(buffers, key=lambda buffer: (buffer.offset >= 0, buffer.size))[::-1]
    sizes, first, last, offsets = np.array(ordered, "int64").reshape(-1, 4).T
    for at in np.flatnonzero(offsets < 0):
        others = np.flatnonzero((first[:at] <= last[at]) & (last[:at] >= first[at]))
        others = others[np.argsort(offsets[others])]
        starts = np.maximum.accumulate([0, *(offsets[others] + sizes[others])])
        offsets[at] = starts[np.argmax([*(offsets[others] - starts[:-1] >= sizes[at]), True])]
    return int((offsets + sizes).max(initial=0))


def _bytes(tensor: Any) -> int:
    return math.prod(map(int, () if tensor.shape is None else tensor.shape)) * element_bytes(tensor)


def arena_offsets(model: Any) -> dict[int, int]:
    """Where a vendor's compiler placed each tensor of a parsed file in the arena, by index. Constants have no place."""
    for entry in model.metadata or ():
        if entry.name == b"OfflineMemoryAllocation":
            # After a version, a subgraph's index and a count.
            offsets = np.frombuffer(bytes(model.buffers[entry.buffer].data), "<i4")[3:]
            return {index: int(offset) for index, offset in enumerate(offsets) if offset >= 0}
    return {}


def element_bytes(tensor: Any) -> int:
    types = vars(schema.TensorType)
    return next(np.dtype(name.lower()).itemsize for name, code in types.items() if code == tensor.type)
