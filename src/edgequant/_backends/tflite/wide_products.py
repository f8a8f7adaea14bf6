"""16-bit sums of products in the forms that LiteRT has fast kernels for.

Its layers run 16 times as fast when they sum in 32 bits as in 64, and its 16-bit BATCH_MATMUL and MEAN are as slow.
"""

import math
from dataclasses import replace

import numpy as np

from edgequant._ir import Builder, Node, Tensor, matches
from edgequant._ir.builder import Rule
from edgequant._numerics import QParams

from .gathers import as_bytes

_LARGEST_SUM, _LARGEST_INPUT = 2**31 - 1, 2**15
_FEWEST_OUTPUTS = 8  # With fewer, the plain kernel is faster.
_MOST_PARTS = 8
_LEAST_PRODUCTS, _MOST_MATRICES = 2**16, 64  # Each matrix takes operators of its own.


def row_sums(builder: Builder, x: Tensor, factor: float, y: Tensor) -> Tensor:
    weight = builder.constant(np.ones((1, x.shape[-1])), "int8", QParams.of(factor, 0, "int8"))
    return builder.add("linear", [x, weight, _no_bias(builder, x, weight, "int64")], y)


def _no_bias(builder: Builder, x: Tensor, weight: Tensor, dtype: str) -> Tensor:
    return builder.constant(np.zeros(weight.shape[0]), dtype, QParams.of(x.q.scale * weight.q.scale, 0, "int32"))


@matches("mean", "sum")
def _sum_as_layer(builder: Builder, node: Node) -> Tensor | None:
    x = node.inputs[0]
    if x.dtype != "int16" or node.attrs["axes"] != (x.rank - 1,) or x.rank < 2:
        return None
    return row_sums(builder, x, 1 / x.shape[-1] if node.kind == "mean" else 1, node.output)


@matches("linear", "conv")
def _in_32_bits(builder: Builder, node: Node) -> Tensor | None:
    """Only where no input can overflow them. A linear layer that is too wide for that is summed in parts."""
    (x, weight, bias), y = node.inputs, node.output
    if bias.dtype != "int64" or node.attrs.get("groups", 1) > 1 or weight.shape[0] < _FEWEST_OUTPUTS:
        return None
    sizes = np.abs(weight.values.reshape(weight.shape[0], -1).astype(np.int16))
    reach = sizes.sum(1, np.int64) * _LARGEST_INPUT + np.abs(bias.values)
    if reach.max() <= _LARGEST_SUM:
        return builder.put(node.but(x, weight, replace(bias, dtype="int32", data=bias.values.astype("int32"))))
    halves = range(x.shape[-1] // 2), range(x.shape[-1] // 2, x.shape[-1])
    if node.kind != "linear" or reach.max() > _MOST_PARTS * _LARGEST_SUM or np.abs(bias.values).max() > 2**30:
        return None
    parts = [
        builder.add(
            "linear",
            [builder.slice(x, {x.rank - 1: half}), weight.holding(weight.values[:, half.start : half.stop]), terms],
            _roomier(y),
        )
        for half, terms in zip(halves, (bias, bias.holding(0 * bias.values)), strict=True)
    ]
    return builder.add("add", parts, y, **node.attrs)


@matches("matmul")
def _matmul_as_layers(builder: Builder, node: Node) -> Tensor | None:
    """The second operand's high and low bytes serve as weights, a matrix at a time."""
    (a, b), y = node.inputs, node.output
    count, (rows, inner), columns = math.prod(y.shape[:-2]), a.shape[-2:], y.shape[-1]
    if a.dtype != "int16" or a.shape[:-2] != b.shape[:-2] or a.data is not None or b.data is not None:
        return None
    if count > _MOST_MATRICES or rows * inner * columns < _LEAST_PRODUCTS:
        return None
    if 128 * _LARGEST_INPUT * (2 if _are_weights(builder, a) else inner) > _LARGEST_SUM:
        return None
    turned = builder.transpose(builder.reshape(b, (count, inner, columns)), (0, 2, 1))
    a, (high, low) = builder.reshape(a, (count, rows, inner)), as_bytes(builder, turned)
    results, part = [], _roomier(y).like((1, rows, columns))
    for index in range(count):
        x, *weights = (builder.slice(each, {0: range(index, index + 1)}) for each in (a, high, low))
        weights = [builder.reshape(weight, (columns, inner)) for weight in weights]
        terms = [builder.add("linear", [x, w, _no_bias(builder, x, w, "int32")], part.like()) for w in weights]
        results.append(builder.add("add", terms, y.like(part.shape)))
    return builder.reshape(builder.concat(results, 0), y.shape, y)


def _are_weights(builder: Builder, x: Tensor) -> bool:
    """Whether each row sums to about the greatest integer, as a softmax's does."""
    moved = builder.source(x, "reshape")
    if moved and moved.inputs[0].shape[-1] == x.shape[-1]:
        return _are_weights(builder, moved.inputs[0])
    product = builder.source(x, "mul")  # The last step of a long softmax.
    return bool(builder.source(x, "softmax") or (product and product.attrs.get("normalizes")))


def _roomier(y: Tensor) -> Tensor:
    """For a term of a sum, which may be larger than that."""
    return y.like(qparams=QParams.of(4 * y.q.scale, 0, "int16"))


WIDE_PRODUCTS: tuple[Rule, ...] = _sum_as_layer, _in_32_bits, _matmul_as_layers
