"""Graphs that between them take every path through the C kernels. Each is compiled once, so each holds many nodes."""

import numpy as np
from c_graphs import NO_PADDING, Sketch

from edgequant._ir import Tensor
from edgequant._numerics import QParams

RELU = (0.0, np.inf)


def products(s):
    """Depths on both sides of each way of unrolling, and every remainder of pixels and of channels."""
    sizes = (1, 3, 1, 8), (2, 16, 6, 4), (3, 23, 7, 2), (5, 64, 133, 8), (6, 70, 5, 3), (7, 129, 9, 4), (4, 203, 4, 2)
    for pixels, depth, channels, bits in (*sizes, (9, 300, 3, 6), (4, 5, 1400, 8)):
        s.linear(s.input(pixels, depth), channels, bits=bits)
    x = s.input(5, 20)
    s.linear(x, 6, clamp=(0.2, 0.9))
    s.linear(x, 6, gains=np.array([1, 1e-4, 1e-8, 1e-12, 1, 1]))  # Channels that are all but only a bias.
    s.linear(x, 6, gains=np.array([1, 1, 1, 1, 1, 30]), q=QParams.of(0.01, 3, "int8"))  # Far beyond saturation.
    s.linear(x, 6, q=QParams.of(1e-5, 3, "int8"))  # A step of the sum is several of the result.
    s.op("matmul", s.input(2, 1, 3, 21), s.input(1, 3, 21, 5))


def windows(s):
    image = s.input(1, 7, 9, 3)
    s.conv(s.conv(image, 17, stride=(2, 2), padding=((0, 1), (0, 1)), clamp=RELU), 5, (2, 3), dilation=(2, 2), bits=4)
    s.conv(image, 4, (1, 1), (3, 2), ((2, 2), (3, 3)))
    s.conv(s.input(2, 6, 5, 1), 8, (5, 4), (2, 1))
    s.conv(s.input(1, 1, 150, 12), 6, (1, 5))
    s.depthwise(s.input(1, 5, 21, 48), (3, 3), (1, 2))
    s.depthwise(s.input(1, 4, 3, 133), (5, 4), bits=3)
    s.depthwise(s.input(1, 1, 30, 6), (1, 2), dilation=(1, 4))
    s.conv(s.input(1, 3, 4, 4), 6, groups=2)
    s.conv(image, 6, groups=3)
    s.weighted("conv_transpose", image, (4, 3, 2, 3), stride=(2, 3), padding=((1, 0), (0, -2)))
    for kind in ("max_pool", "avg_pool"):
        s.op(kind, s.input(1, 5, 6, 19), kernel=(2, 3), stride=(2, 1), padding=NO_PADDING)
        s.op(kind, image, kernel=(3, 3), stride=(2, 2), padding=((1, 1), (1, 1)))
    for kind in ("mean", "reduce_max"):
        s.op(kind, s.input(2, 20, 15, 6), axes=(1, 2))


def arithmetic(s, dtype="int8"):
    quantized = dtype != "float32"
    a, b, row, column = (
        s.input(*shape, dtype=dtype, quantized=quantized) for shape in [(3, 2, 41)] * 2 + [(1, 1, 41), (3, 2, 1)]
    )
    s.op("sub", s.op("mul", s.op("add", a, b, clamp=RELU), row), column)
    s.op("mul", s.op("add", a, s.constant(1, 1, 1, like=a)), column, clamp=(-0.5, 0.7))
    s.op("prelu", s.op("clamp", a, clamp=(-0.3, 0.6)), s.constant(1, 1, 41, like=a))
    s.op(
        "select",
        s.op("logical_not", s.op("compare", a, row, relation="le")),
        s.op("maximum", a, b),
        s.op("minimum", a, row),
    )
    s.op("softmax", s.op("sigmoid", a, function=lambda x: 1 / (1 + np.exp(-x))), axis=2)
    s.op("softmax", s.input(2, 9, dtype=dtype, low=-40, high=40, quantized=quantized), axis=1)
    for kind, axes in (("sum", (0, 2)), ("mean", (1,)), ("reduce_min", (0,)), ("argmax", (1,))):
        s.op(kind, b, axes=axes)
    moved = s.op("pad", s.op("transpose", a, permutation=(2, 0, 1)), widths=((1, 0), (0, 2), (0, 0)), value=0.5)
    part = s.op("slice", moved, ranges=(range(1, 40, 3), range(5), range(1, 2)))
    joined = s.op("concat", part, s.op("broadcast", part, shape=(13, 5, 9)), axis=2)
    s.op("gather", joined, s.input(4, dtype="int32", low=0, high=5, quantized=False), axis=1)
    image = s.op("reshape", b, shape=(2, 3, 41, 1))
    s.op("resize", image, mode="bilinear", align_corners=False, size=(6, 50))
    s.op("resize", image, mode="nearest", align_corners=False, size=(5, 82))


def wide(s, dtype="int16"):
    arithmetic(s, dtype)
    x = s.input(1, 5, 6, 7, dtype=dtype, quantized=dtype != "float32")
    s.op("matmul", x, s.op("transpose", x, permutation=(0, 1, 3, 2)))
    for kind in ("max_pool", "avg_pool"):
        s.op(kind, x, kernel=(3, 2), stride=(2, 2), padding=((1, 1), (0, 0)))
    if x.qparams:
        positive = s.input(4000, dtype=dtype, low=1e-3)
        s.op("rsqrt", positive, function=lambda x: np.abs(x).clip(1e-3) ** -0.5)
        s.op("convert", s.op("convert", x, dtype="int8"), dtype="int16")


def wide_weighted(s):
    for pixels, depth, channels, bits in (1, 3, 1, 8), (3, 13, 7, 2), (6, 41, 70, 4), (5, 75, 5, 8), (4, 2500, 2, 8):
        s.linear(s.input(pixels, depth, dtype="int16"), channels, bits=bits, **({"clamp": RELU} if pixels % 2 else {}))
    x = s.input(1, 5, 6, 7, dtype="int16")
    s.linear(s.depthwise(s.conv(x, 70, stride=(1, 2), bits=4, clamp=(-0.3, 0.4)), bits=2, clamp=RELU), 3)
    s.depthwise(x, (1, 2))
    s.linear(s.depthwise(x, bits=4, q=QParams.of(1e-9, 0, "int16")), 3, bits=2, q=QParams.of(1e-13, 0, "int16"))
    s.conv(s.op("convert", x, q=QParams.of(x.q.scale * 2, 700, "int16")), 2)


def floats(s):
    wide(s, "float32")
    x = s.input(300, dtype="float32", low=-9, high=9, quantized=False)
    s.op("convert", s.op("convert", s.op("convert", x, dtype="int8"), dtype="uint8"), dtype="float32")
    s.op("tanh", x, function=np.tanh)
    s.linear(s.depthwise(s.conv(s.input(1, 5, 6, 7, dtype="float32", quantized=False), 5, clamp=RELU)), 3)
    s.op("exp", x, function=np.exp)
    ids = s.input(6, dtype="int32", low=-9, high=9, quantized=False)
    s.op("cast", s.op("mul", ids, Tensor("constant", (1,), "int32", None, np.array([-3], "int32"))), dtype="bool")


def chain(s):
    """Wide tensors between narrow ones, which are then never whole. The strided pool leaves a last row unread."""
    x = s.conv(s.input(1, 19, 10, 3), 6, clamp=RELU)
    x = s.op("add", s.conv(s.depthwise(s.conv(x, 40, (1, 1), clamp=RELU), dilation=(2, 1)), 6, (1, 1)), x)
    x = s.op("tanh", s.op("mul", s.conv(x, 36), s.constant(1, 1, 1, 36, like=x)), function=np.tanh)
    s.conv(s.op("max_pool", x, kernel=(2, 2), stride=(2, 2), padding=NO_PADDING), 2)


def one_of_each(s):
    """Every tuned kernel once, for trying other compilers."""
    x = s.depthwise(s.conv(s.input(1, 6, 12, 3), 18, bits=4))
    x = s.op("max_pool", s.op("mul", s.op("add", x, x), x), kernel=(2, 2), stride=(2, 2), padding=NO_PADDING)
    s.op("softmax", s.op("abs", s.op("mean", x, axes=(1, 2)), function=abs), axis=3)
    y = s.depthwise(s.conv(s.input(1, 2, 5, 9, dtype="int16"), 5, (1, 1), clamp=RELU))
    s.op("matmul", s.op("tanh", y, function=np.tanh), y)
    s.op("matmul", x, s.op("transpose", x, permutation=(0, 1, 3, 2)))
    s.linear(y, 3, bits=2, q=QParams.of(1e-13, 0, "int16"))


def sketched(draw):
    draw(sketch := Sketch())
    return sketch


GRAPHS = {draw.__name__: draw for draw in (products, windows, arithmetic, wide, wide_weighted, floats, chain)}
