"""A root or a logarithm of a sum of squares, as one function of the values before they are squared.

A signal that spans 70 dB has a power that spans 140, which no integer holds. But every step from the squares to the
root has a twin on amplitudes: a sum becomes the length of a vector, and a factor becomes its own root.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._capture.edits import constant_value, replace_with
from edgequant._capture.marks import WIDE, widen
from edgequant._ops import Call, Layout, Range, Weighted, is_constant, is_float, read, shape_of
from edgequant._torch import aten

FRONT_END = "a signal's front end spans more than 8 bits"
_WIDEST_BAND = 1 / 2  # Of all bins. Wider sums are a layer's, and gathering their terms would cost too much.
_LOGARITHMS = {aten.log.default: math.e, aten.log2.default: 2, aten.log10.default: 10, aten.log1p.default: math.e}

Given = Callable[[fx.Node], Tensor]
Amplitude = Callable[[Given], Tensor]  # Its square is the power. It takes the values of the nodes that were squared.


def take_roots(graph: fx.Graph, *, rewrites: bool) -> bool:
    """Mark each front end as wide. With `rewrites`, also compute it on amplitudes, and say if any was."""
    is_rewritten = False
    for node in list(graph.nodes):
        is_root = node.target is aten.sqrt.default or (node.target is aten.pow.Tensor_Scalar and 0 < node.args[1] < 1)
        if not (is_root or node.target in _LOGARITHMS) or WIDE in node.meta:
            continue
        reader = _Reader(sums_axes=not is_root)
        amplitude = reader.amplitude(node.args[0])
        is_after_one = not is_root and any(x.meta.get(WIDE, [""])[0] == FRONT_END for x in _before(node))
        if (amplitude and reader.squared) or is_after_one:
            widen([*_before(node), node, *(_after(node) if is_root else ())], FRONT_END, weighted=True, ports="inputs")
        if amplitude and reader.squared and rewrites:
            _rewrite(node, amplitude, reader.squared)
            is_rewritten = True
        elif is_after_one and rewrites and node.target in (aten.log2.default, aten.log10.default):
            gain = 1 / math.log(_LOGARITHMS[node.target])  # NPUs have only the natural logarithm.
            replace_with(node, lambda x, gain=gain: x.log() * gain, node.args[0])
            is_rewritten = True
    return is_rewritten


def _rewrite(node: Any, amplitude: Amplitude, squared: list[fx.Node]) -> None:
    def function(*values: Tensor) -> Tensor:
        size = amplitude(dict(zip(squared, values, strict=True)).__getitem__)
        size = torch.hypot(size, torch.tensor(1.0)) if node.target is aten.log1p.default else size
        size = size.abs() if any(size is value for value in values) else size
        if node.target in _LOGARITHMS:
            return size.log() * (2 / math.log(_LOGARITHMS[node.target]))
        return size if node.target is aten.sqrt.default or node.args[1] == 0.5 else size ** (2 * node.args[1])

    replace_with(node, function, *squared)


class _Reader:
    """A root of a sum along an axis is a norm or a deviation, whose range is small: only `sums_axes` takes those."""

    def __init__(self, *, sums_axes: bool) -> None:
        self.sums_axes, self.squared = sums_axes, list[fx.Node]()

    def amplitude(self, node: Any) -> Amplitude | None:
        """None unless the node is a power. Only that of a bare square can be negative."""
        if is_constant(node):
            value = constant_value(node)
            return _stored(value.sqrt()) if is_float(node) and (value >= 0).all() else None
        if not (call := read(node)):
            return None
        if call.op.multiplies and node.args[0] is node.args[1]:
            self.squared += [node.args[0]] * (node.args[0] not in self.squared)
            return lambda given: given(node.args[0])
        if isinstance(call, Weighted) or call.op.layout is Layout.MATRIX:
            return self._bands(call)
        parts: list[Any] = [self.amplitude(x) for x in call.inputs] if _has_twin(call) else [None]
        return self._twin(call, parts) if all(parts) else None

    def _twin(self, call: Call, parts: list[Amplitude]) -> Amplitude | None:
        node: Any = call.node
        if call.op.signs:
            return lambda given: torch.hypot(*(part(given) for part in parts))
        if call.op.clamps:
            low, high = (math.sqrt(max(bound, 0)) for bound in call.attrs["clamp"])
            return lambda given: parts[0](given).abs().clamp(low, high if high < math.inf else None)
        if call.op.range is Range.OWN and "axes" in call.attrs:
            axes, shape = call.attrs["axes"], shape_of(call.inputs[0])
            count = math.prod(shape[axis] for axis in axes)
            gain = count**-0.5 if call.op.divides else 1

            def summed(given: Given) -> Tensor:
                terms = parts[0](given).movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
                return _length(terms * gain, -1).reshape(shape_of(node))

            return summed if self.sums_axes or count == 2 else None

        def same(given: Given) -> Tensor:
            values = {
                x: part(given).abs() if x in _bare(call) else part(given)
                for x, part in zip(call.inputs, parts, strict=True)
            }
            return node.target(*fx.map_arg(node.args, values.__getitem__), **node.kwargs)

        return same

    def _bands(self, call: Call) -> Amplitude | None:
        """A product with a filter bank: each band is the length of its few bins, weighted."""
        if isinstance(call, Weighted):
            if call.axis != -1 or call.bias:
                return None
            stored, power, axis, is_turned = call.weight, call.inputs[0], -1, call.roles.channel_axis == 1
        else:
            (stored, power), axis, is_turned = call.inputs, -2, False
        if not (is_constant(stored) and len(shape_of(stored)) == 2 and (bins := self.amplitude(power))):
            return None
        bank = constant_value(stored).T if is_turned else constant_value(stored)
        firsts, lasts = (each.ne(0).int().argmax(1) for each in (bank, bank.flip(1)))
        width = int((bank.shape[1] - lasts - firsts).masked_fill(bank.eq(0).all(1), 1).max())
        if (bank < 0).any() or width > _WIDEST_BAND * bank.shape[1]:
            return None
        places = firsts.clamp(max=bank.shape[1] - width)[:, None] + torch.arange(width)
        gains = bank.gather(1, places).sqrt().reshape(*places.shape, *[1] * (-1 - axis))
        indices, factors = _stored(places.flatten()), _stored(gains)

        def banded(given: Given) -> Tensor:
            terms = bins(given).index_select(axis, indices(given)).unflatten(axis, places.shape)
            return _length(terms * factors(given), axis).squeeze(axis)

        return banded


def _bare(call: Call) -> list[fx.Node]:
    """Those of its operands that are plain squares."""
    return [x for x in call.inputs if x.args[:1] == x.args[1:2] != ()]


def _has_twin(call: Call) -> bool:
    is_linear_reduction = call.op.commutes and call.op.range is Range.OWN and "axes" in call.attrs
    is_mover = call.op.moves or call.op.joins
    return call.op.signs == (1, 1) or call.op.multiplies or call.op.clamps or is_linear_reduction or is_mover


def _length(terms: Tensor, axis: int) -> Tensor:
    """Along an axis, by halves."""
    if terms.shape[axis] == 1:
        return terms.abs()
    while (count := terms.shape[axis]) > 1:
        terms = F.pad(terms, [0, 0] * (-1 - axis) + [0, 1]) if count % 2 else terms
        terms = torch.hypot(*terms.chunk(2, axis))
    return terms


def _stored(value: Tensor) -> Amplitude:
    """A real tensor, as a constant of the function that is being traced."""
    numbers = value.tolist()
    return lambda _: torch.tensor(numbers, dtype=value.dtype)


def _before(node: fx.Node) -> Iterator[fx.Node]:
    """All that it is computed from, back to the inputs or to a function such as an activation."""
    pending, seen = list(node.all_input_nodes), set()
    while pending:
        if (x := pending.pop()) not in seen and is_float(x) and not is_constant(x) and (call := read(x)):
            seen.add(x)
            is_front = x.meta.get(WIDE, [""])[0] == FRONT_END
            if is_front or not ("function" in call.attrs or (call.op.clamps and call.op.commutes)):
                yield x
                pending += call.inputs


def _after(node: fx.Node) -> Iterator[fx.Node]:
    """A magnitude is as wide as its signal, so it reaches the first weights whole."""
    for user in node.users:
        if (call := read(user)) and (call.op.heavy or call.op.range is Range.SHARED):
            yield user
            yield from () if call.op.heavy else _after(user)
