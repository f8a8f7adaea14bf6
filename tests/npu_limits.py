"""Nodes on both sides of each limit of an Ethos-U. They have shapes and types, but no meaningful values."""

import numpy as np

from edgequant._ir import Graph, Node, Origin, Port, Tensor
from edgequant._numerics import QParams

UNPADDED = ((0, 0), (0, 0))


def x(*shape, dtype="int8"):
    return Tensor("x", shape, dtype, QParams.of(2**-8, 0, dtype) if dtype in ("int8", "int16") else None)


def node(kind, inputs, shape=None, dtype=None, **attrs):
    return Node(kind, tuple(inputs), x(*(shape or inputs[0].shape), dtype=dtype or inputs[0].dtype), attrs)


def weights(source, shape, value=1):
    wide = "int32" if source.dtype == "int8" else "int64"
    weight = Tensor("w", shape, "int8", QParams(2**-7, 0, "int8", -127, 127), np.full(shape, value, "int8"))
    return source, weight, Tensor("b", shape[:1], wide, QParams.of(2**-15, 0, wide), np.zeros(shape[0], wide))


def windows(source, kernel, stride, same, dilation=(1, 1)):
    """The result's height and width, and TFLite's SAME or VALID padding."""
    sizes, padding = [], []
    for size, taps, step, gap in zip(source.shape[1:3], kernel, stride, dilation, strict=True):
        span = (taps - 1) * gap + 1
        sizes.append(-(-size // step) if same else (size - span) // step + 1)
        total = max((sizes[-1] - 1) * step + span - size, 0)
        padding.append((total // 2, total - total // 2))
    return sizes, {"stride": stride, "padding": tuple(padding)}


def conv(source, kernel=(3, 3), stride=(1, 1), same=False, dilation=(1, 1), groups=1, outputs=4, value=1):
    sizes, attrs = windows(source, kernel, stride, same, dilation)
    operands = weights(source, (outputs, *kernel, source.shape[3] // groups), value)
    return node("conv", operands, (source.shape[0], *sizes, outputs), **attrs, dilation=dilation, groups=groups)


def conv_transpose(source, kernel, stride, value=1):
    sizes = [(size - 1) * step + taps for size, step, taps in zip(source.shape[1:3], stride, kernel, strict=True)]
    operands = weights(source, (1, *kernel, source.shape[3]), value)
    return node("conv_transpose", operands, (1, *sizes, 1), stride=stride, padding=UNPADDED)


def linear(source, value=1):
    return node("linear", weights(source, (1, source.shape[-1]), value), (*source.shape[:-1], 1))


def pool(kind, source, kernel, stride=(1, 1), same=False):
    sizes, attrs = windows(source, kernel, stride, same)
    return node(kind, [source], (1, *sizes, source.shape[3]), kernel=kernel, **attrs)


def resize(mode, old, new, corners=False):
    return node("resize", [x(1, *old, 2)], (1, *new, 2), mode=mode, align_corners=corners)


def reduce(kind, source, *axes, dtype=None):
    return node(kind, [source], [1 if a in axes else size for a, size in enumerate(source.shape)], dtype, axes=axes)


def transpose(source, *order):
    return node("transpose", [source], [source.shape[axis] for axis in order], permutation=order)


def stepped(*steps):
    ranges = tuple(range(0, 4, step) for step in steps)
    return node("slice", [x(*[4] * len(steps))], tuple(map(len, ranges)), ranges=ranges)


def cases():
    image, wide = x(1, 17, 17, 4), x(1, 17, 17, 4, dtype="int16")
    for step in (3, 4):
        for same in (False, True):
            yield conv(image, stride=(1, step), same=same)
            yield conv(image, stride=(step, 1), same=same, groups=1 if step > 3 and not same else 2)  # Split by then.
            yield conv(image, stride=(step, step), same=same, groups=4)
            yield from (pool(kind, image, (3, 3), (step, step), same) for kind in ("avg_pool", "max_pool"))
        yield conv(image, stride=(step, step), dilation=(2, 2))
    yield from (conv(wide), conv(image, dilation=(3, 5)), conv(x(3, 8, 8, 4)), conv(x(1, 70, 4, 4), (65, 1)))
    yield from (conv(image, groups=4, outputs=8), conv(x(1, 8, 8, 1)), conv(x(1, 1, 66000, 1), (1, 3)))
    for dtype in ("int8", "int16"):
        for depth in (16384, 16385):
            yield conv(x(1, 2, 2, depth, dtype=dtype), (2, 2), outputs=1, value=127)
            yield conv(x(1, 2, 2, 2 * depth, dtype=dtype), (2, 2), outputs=2, groups=2, value=127)
            yield conv_transpose(x(1, 1, 1, depth, dtype=dtype), (2, 2), (1, 1), 127)
        yield from (conv(x(1, 256, n, 2, dtype=dtype), (256, n), groups=2, outputs=2, value=127) for n in (256, 257))
        yield node("matmul", [x(1, 3, 4, dtype=dtype), x(1, 4, 5, dtype=dtype)], (1, 3, 5))
    yield from (linear(x(1, 65536, dtype="int16"), 127), linear(x(1, 65536), 127), linear(x(1, 65537), 127))
    yield from (node("matmul", [x(1, 1, n), x(1, n, 1)], (1, 1, 1)) for n in (65536, 65537))
    for stride in ((1, 1), (2, 2), (3, 3), (1, 2), (2, 1)):
        yield conv_transpose(x(1, 4, 4, 2), (3, 3), stride)
    yield from (conv_transpose(x(1, 1, 4, 2), (1, 3), (1, step)) for step in (2, 3))
    for kind in ("avg_pool", "max_pool"):
        yield from (pool(kind, image, (2, n), same=True) for n in (8, 9))
        yield from (pool(kind, x(1, h + 1, w + 1, 1), (h, w)) for h, w in ((256, 2), (257, 2), (256, 256), (256, 257)))
        yield from (pool(kind, x(1, h, w, 2), (h, w)) for h, w in ((257, 2), (256, 257)))
    for mode in ("nearest", "bilinear"):
        yield from (resize(mode, (2, 2), (2 * n, 2 * n)) for n in (2, 3, 4, 8, 16))
        yield from (resize(mode, (1, 2), (1, 2 * n)) for n in (2, 4, 1024, 2048))
        yield from (resize(mode, (2, 2), (4, 8)), resize(mode, (1, 1), (3, 5)), resize(mode, (4, 4), (2, 2)))
    yield from (resize("bilinear", (3, 3), (2 * n + 1, 2 * n + 1), True) for n in (2, 3, 8, 16))
    yield from (reduce("mean", x(n, 3, 4, 5), 1, 2) for n in (1, 2))
    yield from (reduce("mean", x(1, 1, n, 2), 2) for n in (4096, 4097))
    yield from (reduce("mean", x(1, 256, n, 1, dtype="int16"), 1, 2) for n in (256, 257))
    yield from (reduce("mean", x(1, n, 4, 5), 3) for n in (1, 2))
    yield from (reduce(kind, x(2, 3, 4, 5), *axes) for kind in ("sum", "reduce_max") for axes in ((1,), (3,), (1, 2)))
    yield from (node("softmax", [x(1, 256, n, 2)], axis=3) for n in (256, 257))
    yield from (reduce("argmax", x(1, 2, 3, n), 3, dtype="int32") for n in (127, 128))
    yield reduce("argmax", image, 1, dtype="int32")
    yield from (transpose(x(2, 256, n, 2), 3, 2, 0, 1) for n in (256, 257))
    yield from (transpose(x(1, 256, 257, 2), 0, 3, 1, 2), transpose(x(2, 3, 4, 5, 6), 4, 2, 0, 1, 3))
    yield from (stepped(1, 2, 2, 1), stepped(1, 1, 1, 2), stepped(2, 1, 1, 1), stepped(2, 1))
    for kind in ("add", "sub", "mul", "maximum", "minimum"):
        yield from (node(kind, [x(1, 4, n), x(1, 1, 5)], (1, 4, 5)) for n in (5, 1))
        yield node(kind, [x(4, dtype="int32"), x(4, dtype="int32")])
    yield from (node("gather", [x(4, 4), x(4, dtype="int32")], axis=axis) for axis in (0, 1))
    yield node("compare", [x(4), x(4)], dtype="bool", relation="lt")
    yield node("select", [x(4, dtype="bool"), x(4), x(4)], dtype="int8")
    yield node("logical_and", [x(4, dtype="bool"), x(4, dtype="bool")])
    yield node("reshape", [x(4, dtype="bool")], (2, 2))
    yield Node("reshape", (x(1),), x())
    yield node("broadcast", [x(1, 4)], (3, 4))
    yield node("cast", [x(4)], dtype="int32")
    yield node("convert", [x(4)], dtype="float32")
    yield node("add", [x(4, dtype="float32"), x(4, dtype="float32")])


def side_by_side(nodes):
    """One graph in which each node has inputs, an output and a module of its own."""
    nodes = tuple(
        Node(n.kind, tuple(t if t.data is not None else t.like() for t in n.inputs), n.output, n.attrs, Origin(str(i)))
        for i, n in enumerate(nodes)
    )
    inputs = [tensor for n in nodes for tensor in n.inputs if tensor.data is None]
    sides = (
        tuple(Port(f"{stem}{i}.", t, t.shape, tuple(range(t.rank))) for i, t in enumerate(tensors))
        for stem, tensors in (("x", inputs), ("y", [n.output for n in nodes]))
    )
    return Graph(*sides, nodes)
