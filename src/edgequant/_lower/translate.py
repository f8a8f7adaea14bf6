"""Reading a Q/DQ graph, ours or anyone's, into the integer graph. Axes keep the model's order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx

from edgequant._capture import FLOAT, constant_value
from edgequant._capture.marks import CARRIED, PEAK, STATE_OUTPUT
from edgequant._errors import Error
from edgequant._ir import Builder, Graph, Origin, Port, Probe, Tensor, kind_of
from edgequant._numerics import QParams, qparams_for_range
from edgequant._ops import (
    Call,
    Range,
    Weighted,
    dtype_of,
    is_constant,
    is_float,
    module_of,
    read,
    shape_of,
    source_line,
)
from edgequant._quantize.qdq import QDQ, parse

from .operators import emit
from .weights import weight_and_bias

# At 8 bits, the range that is left for the input of a fused sigmoid or tanh keeps its result within two steps,
# or within one if the input was seen to need only the narrower share.
_FUSED_SHARES_OF_FLAT = (0.35, 0.57)


def translate(module: fx.GraphModule, input_names: Sequence[str], output_names: Sequence[str], io: str) -> Graph:
    translator, graph = _Translator(), module.graph
    placeholders = graph.find_nodes(op="placeholder")
    feeds = {node.meta[STATE_OUTPUT]: index for index, node in enumerate(placeholders) if CARRIED in node.meta}
    inputs = [
        translator.input(node, name, "integer" if CARRIED in node.meta else io)
        for node, name in zip(placeholders, input_names, strict=True)
    ]
    for node in graph.nodes:
        if node.op == "call_function" and node not in translator.values and not is_constant(node):
            translator.add(node)
    results: Any = graph.output_node().args[0]
    outputs = [
        replace(translator.output(node, name, "integer" if index in feeds else io), feeds=feeds.get(index))
        for index, (node, name) in enumerate(zip(results, output_names, strict=True))
    ]
    return Graph(tuple(inputs), tuple(outputs), tuple(translator.builder.nodes)).pruned()


def origin_of(node: fx.Node) -> Origin:
    return Origin(module_of(node), source_line(node), node.name)


def _dtype(node: fx.Node) -> str:
    """Runtimes index and count in 32 bits."""
    name = str(dtype_of(node)).removeprefix("torch.")
    return "float32" if is_float(node) else "int32" if name == "int64" else name


def _qparams(qdq: QDQ, node: fx.Node) -> QParams:
    if (q := qdq.parameters) is None:
        raise Error(
            f"{origin_of(node)} has dynamic or per-{qdq.granularity} activation scales, and this target needs one "
            "static scale a tensor. Quantize it statically, or use target 'xnnpack'."
        )
    return q


def _unsigned(q: QParams, name: str) -> QParams:
    if q.dtype != "int8":
        raise Error(f"io='uint8' needs 8-bit activations, but {name!r} is {q.dtype}. Use io='integer'.")
    return q.unsigned


def _rounding(node: fx.Node) -> tuple[QParams, fx.Node | None] | None:
    """The parameters that a value is given next, and the quantize node that holds it in them, if one does."""
    users = [(parse(user), user) for user in node.users]
    if users and all(qdq and qdq.quantizes for qdq, _ in users):
        choices = [(_qparams(qdq, user).signed, user) for qdq, user in users if qdq]
        return max(choices, key=lambda choice: (choice[0].qmax - choice[0].qmin, choice[0].scale))
    call = read(users[0][1]) if len(users) == 1 and FLOAT not in users[0][1].meta else None
    if call is None or not (later := _rounding(call.node)):
        return None
    q = later[0]
    if call.op.monotone or call.op.clamps:
        return q, None
    if call.op.flat_beyond and np.isfinite(call.op.flat_beyond).all():
        edge = call.op.flat_beyond[1]
        if q.dtype == "int8":
            edge *= float(np.clip(call.node.meta.get(PEAK, np.inf) / edge, *_FUSED_SHARES_OF_FLAT))
        return qparams_for_range(-edge, edge, q.dtype, q.qmin, q.qmax, symmetric=True), None
    return None


class _Translator:
    def __init__(self) -> None:
        self.builder = Builder()
        self.values: dict[fx.Node, Tensor] = {}
        self._converted: dict[tuple[Tensor, QParams | None], Tensor] = {}

    def input(self, node: fx.Node, name: str, io: str) -> Port:
        self.builder.origin = Origin(node=name)
        tensor = inner = Tensor(name, shape_of(node), _dtype(node))
        if not is_float(node) and (q := _dequantized_with(node)):
            tensor = inner = replace(tensor, qparams=q)
        elif tensor.dtype in ("uint8", "int8", "int16") and (q := _cast_with(node, tensor.dtype)):
            tensor = replace(tensor, qparams=q)
            inner = self.builder.convert(tensor, q.signed)
        elif is_float(node) and io != "float" and (rounding := _rounding(node) or _unused(node)):
            tensor = inner = self._tensor(node, *rounding, name=name)
            if io == "uint8":
                tensor = tensor.like(qparams=_unsigned(inner.q, name))
                self.builder.add("convert", [tensor], inner)
        self.values[node] = inner
        return Port(name, tensor, tensor.shape, tuple(range(tensor.rank)))

    def output(self, node: fx.Node, name: str, io: str) -> Port:
        self.builder.origin = origin_of(node)
        tensor = self._value(node)
        if is_float(node) and tensor.qparams and io != "integer":
            tensor = self._convert(tensor, None if io == "float" else _unsigned(tensor.q, name))
        elif (qdq := parse(node)) and qdq.quantizes:
            tensor = self._convert(tensor, _qparams(qdq, node))
        return Port(name, tensor, tensor.shape, tuple(range(tensor.rank)))

    def add(self, node: fx.Node) -> None:
        self.builder.origin = origin_of(node)
        if qdq := parse(node):
            self.values[node] = self._quantization(node, qdq)
        elif call := read(node):
            self._operator(call)
        else:
            raise Error(f"{node.target} in {origin_of(node)} cannot be lowered for this target.")

    def _quantization(self, node: fx.Node, qdq: QDQ) -> Tensor:
        x, given = self._value(qdq.input), _qparams(qdq, node)
        if not qdq.quantizes and x.qparams not in (given, given.signed):
            x = self.builder.add("cast", [x], x.like(qparams=given))
        return self._convert(x, given.signed, node if qdq.quantizes else None)

    def _value(self, node: fx.Node) -> Tensor:
        if node not in self.values:
            self.values[node] = _constant(node)
        return self.values[node]

    def _tensor(self, node: fx.Node, q: QParams | None, held_by: fx.Node | None, name: str = "") -> Tensor:
        shape, origin = shape_of(node), origin_of(node)
        is_signed = held_by is not None and dtype_of(held_by) != torch.uint8
        probe = Probe(held_by.name, shape, tuple(range(len(shape)))) if held_by and is_signed else None
        name = name or (f"{origin.module}/{node.name}" if origin.module else node.name)
        return Tensor(name, shape, q.dtype if q else _dtype(node), q, None, probe)

    def _convert(self, x: Tensor, q: QParams | None, held_by: fx.Node | None = None) -> Tensor:
        """The same real values with other parameters, or as floats."""
        if x.qparams == q:
            return x
        if x.data is not None:
            real = x.q.dequantize(x.data) if x.qparams else x.data
            data = q.quantize(real) if q else np.asarray(real, "float32")
            return replace(x, data=data, dtype=str(data.dtype), qparams=q)
        if (x, q) not in self._converted:
            result = (
                self._tensor(held_by, q, held_by)
                if held_by
                else Tensor(x.name, x.shape, q.dtype if q else "float32", q)
            )
            self._converted[x, q] = self.builder.add("convert", [x], result)
        return self._converted[x, q]

    def _operator(self, call: Call) -> None:
        node, kind, attrs = call.node, call.op.kind or call.op.name, dict(call.attrs)
        last = node
        follower = read(next(iter(node.users))) if len(node.users) == 1 else None
        if follower and follower.op.clamps and kind_of(kind).clamps and not call.op.clamps:
            alike = (FLOAT in node.meta) == (FLOAT in follower.node.meta)
            if alike and call.op.range is Range.OWN:
                last, attrs["clamp"] = follower.node, follower.attrs["clamp"]
        inputs = [self._value(operand) for operand in call.inputs]
        floats = [index for index, operand in enumerate(call.inputs) if is_float(operand)]
        rounding = _rounding(last) if is_float(node) else None
        q = self._parameters(call, [inputs[index] for index in floats], rounding)
        for index in floats:
            x = inputs[index]
            if q is None or call.op.range is Range.SHARED:
                inputs[index] = self._convert(x, q)
            elif x.dtype != q.dtype:
                low, high = x.q.real_range if x.qparams else (x.values.min(), x.values.max())
                inputs[index] = self._convert(
                    x, qparams_for_range(low, high, q.dtype, q.qmin, q.qmax, symmetric=q.dtype != "int8")
                )
        if isinstance(call, Weighted):
            inputs += weight_and_bias(call, inputs[0], self.builder.origin)
        if is_float(node):
            result = self._tensor(last, q, rounding[1] if rounding and rounding[0] == q else None)
        elif floats or not any(x.qparams for x in inputs):
            result = self._tensor(node, None, node)
        else:  # Integers that a later node dequantizes are moved with their parameters.
            result = self._tensor(node, inputs[0].q, None)
        if call.op.slack and result.probe:
            result = replace(result, probe=replace(result.probe, slack=call.op.slack))
        self.values[node] = self.values[last] = emit(self.builder, kind, inputs, result, attrs)

    def _parameters(self, call: Call, floats: list[Tensor], rounding: Any) -> QParams | None:
        """The parameters that an operator computes in, or None if it stays float."""
        varying = [x for x in floats if x.data is None]
        has_float_weight = call.weight is not None and parse(call.weight) is None
        if FLOAT in call.node.meta or has_float_weight or not all(x.qparams for x in varying):
            return None
        given = {x.q for x in varying or floats if x.qparams}
        if call.op.range is Range.SHARED or not is_float(call.node):
            if len(given) == 1 and (len(floats) == 1 or not rounding):
                return given.pop()
            return rounding[0] if rounding else max(given, key=lambda q: q.scale, default=None)
        if rounding is None and call.op.clamps and call.attrs["clamp"][0] <= 0 <= call.attrs["clamp"][1]:
            return given.pop()
        return rounding[0] if rounding else None


def _unused(node: fx.Node) -> tuple[QParams, None] | None:
    return None if node.users else (QParams.of(1.0, 0, "int8"), None)


def _dequantized_with(node: fx.Node) -> QParams | None:
    """The parameters of an input that the model itself takes as integers."""
    for user in node.users:
        if (qdq := parse(user)) and not qdq.quantizes:
            return _qparams(qdq, user)
        if (call := read(user)) and call.op.monotone and len(call.inputs) == 1 and (q := _dequantized_with(user)):
            return q
    return None


def _cast_with(node: fx.Node, dtype: str) -> QParams | None:
    """The parameters of integers that are only ever turned into floats. With them, an NPU can take them as they are."""
    found: set[QParams | None] = set()
    for call in map(read, node.users):
        if call and call.op.casts and is_float(call.node):
            found.add(call.attrs.get("grid", QParams.of(1.0, 0, dtype)))
        else:
            found.add(_cast_with(call.node, dtype) if call and call.op.moves and call.inputs[0] is node else None)
    return found.pop() if len(found) == 1 else None


def _constant(node: fx.Node) -> Tensor:
    qdq = parse(node)
    if qdq and not qdq.quantizes and qdq.granularity == "tensor":
        given = _qparams(qdq, node)
        q = given.signed
        data = (constant_value(qdq.input).numpy().astype("int64") + q.zero_point - given.zero_point).astype(q.dtype)
        return Tensor(node.name, data.shape, q.dtype, q, data)
    data = constant_value(node).numpy()
    data = np.clip(data, -(2**31), 2**31 - 1) if data.dtype == np.int64 else data
    return Tensor(node.name, data.shape, _dtype(node), None, np.asarray(data, _dtype(node)))
