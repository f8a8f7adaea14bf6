"""Each rule that makes a graph legal for TFLite Micro or TOSA: the nodes that it leaves, and their result."""

import numpy as np
import pytest
from integer_graphs import assert_same, conv, graph_of, kinds, stored, value, weighted

from edgequant._backends.tflite.legalize import legalize as for_tflite
from edgequant._backends.tosa.legalize import legalize as for_tosa
from edgequant._numerics import QParams
from edgequant._targets import load_target

IMAGE, ROWS, WIDE = value(1, 6, 6, 4), value(4, 6), value(4, 6, dtype="int16")
MASK, COUNTS = value(4, 6, dtype="bool"), value(4, 6, dtype="int32")


def one(kind, result=None, *more, **attrs):
    """A node that reads the input and `more`. Its result is like the input, unless it is given."""
    return lambda b, x: b.add(kind, [x, *more], result or x.like(), **attrs)


def transposed(padding, size):
    shapes = (2, 2, 2, 4), (1, size, size, 2)
    return lambda b, x: weighted(b, "conv_transpose", x, *shapes, stride=(2, 2), padding=(padding, padding))


def gather(b, x):
    return b.add("gather", [x, b.constant([4, 0, 1], "int32")], x.like((4, 3)), axis=1)


BY_BYTES = "gather gather convert convert add"
TFLITE = {
    "padding": (lambda b, x: conv(b, x, (2, 3, 3, 4), (1, 3, 3, 2), (2, 2), ((1, 1), (1, 1))), IMAGE, "pad conv"),
    "cropping": (transposed((1, 2), 9), IMAGE, "conv_transpose slice"),
    "uneven average": (
        one("avg_pool", value(1, 2, 6, 4), kernel=(3, 1), stride=(3, 1), padding=((1, 0), (0, 0))),
        IMAGE,
        "slice avg_pool slice avg_pool concat",
    ),
    "wide prelu": (one("prelu", None, stored(1, 6, dtype="int16")), WIDE, "maximum minimum broadcast mul add"),
    "wide argmax": (
        one("argmax", value(4, 1, dtype="int32"), axes=(1,)),
        WIDE,
        "reshape max_pool reshape reshape sub convert argmax reshape",
    ),
    "wide comparison": (one("compare", MASK, stored(4, 6, dtype="int16"), relation="lt"), WIDE, "cast compare"),
    "lone clamp": (one("clamp", clamp=(-1.0, 2.0)), ROWS, "maximum minimum"),
    "unfused clamp": (one("add", None, stored(1, 6), clamp=(-1.0, 2.0)), ROWS, "broadcast add maximum minimum"),
    "fixed result": (one("tanh", function=np.tanh), ROWS, "tanh convert"),
    "table": (one("sin", function=np.sin), ROWS, "cast sub gather"),
    "wide table": (one("sin", function=np.sin), WIDE, f"convert cast sub {BY_BYTES} {BY_BYTES} sub mul add"),
    "float function": (one("hardsigmoid", function=None), value(9, dtype="float32"), "add mul"),
    "wide minimum": (one("reduce_min", WIDE.like((4, 1)), axes=(1,)), WIDE, "sub reshape max_pool reshape sub"),
    "wide gather": (gather, WIDE, "slice slice concat"),
    "long join": (lambda b, x: b.concat([x] * 12, 0), ROWS, "concat concat concat"),
    "unsigned": (one("cast", COUNTS), value(4, 6, dtype="uint8"), "convert convert cast"),
    "plain select": (one("select", COUNTS, *(stored(n, 6, dtype="int32") for n in (4, 1))), MASK, "cast sub mul add"),
}
TOSA = {
    "linear": (lambda b, x: weighted(b, "linear", x, (3, 6), (4, 3)), ROWS, "reshape conv reshape"),
    "sum": (one("mean", IMAGE.like((1, 1, 1, 4)), axes=(1, 2)), IMAGE, "reshape mean reshape"),
    "argmax": (one("argmax", value(1, 6, dtype="int32"), axes=(0,)), ROWS, "transpose reshape argmax reshape"),
    "one pixel": (one("resize", IMAGE, mode="nearest", align_corners=False), value(1, 1, 1, 4), "broadcast"),
    "groups": (lambda b, x: conv(b, x, (4, 1, 1, 2), x.shape, groups=2), IMAGE, "slice conv slice conv concat"),
    "unread pixels": (lambda b, x: conv(b, x, (2, 3, 3, 4), (1, 2, 2, 2), (2, 2)), IMAGE, "slice conv"),
    "cropping": (transposed((2, 3), 7), IMAGE, "conv_transpose slice"),
    "matmul": (one("matmul", value(4, 2), stored(6, 2)), ROWS, "reshape matmul reshape"),
    "steps": (lambda b, x: b.slice(x, {1: range(1, 6, 2)}), ROWS, "reshape slice reshape slice"),
    "long join": (lambda b, x: b.concat([x] * 66, 0), ROWS, "concat concat concat"),
    "unsigned": (one("convert", WIDE), ROWS.like(qparams=QParams.of(1 / 32, 120, "uint8")), "convert convert"),
}


@pytest.mark.parametrize("name", TFLITE)
def test_for_tflite_micro(name):
    write, x, expected = TFLITE[name]
    before = graph_of(write, x)
    after = for_tflite(before, load_target("tflite-micro"))
    assert kinds(after) == expected
    assert_same(before, after, steps=3 if name == "wide table" else 1)


@pytest.mark.parametrize("name", TOSA)
def test_for_tosa(name):
    write, x, expected = TOSA[name]
    before = graph_of(write, x)
    after = for_tosa(before)
    assert kinds(after) == expected
    assert_same(before, after)
