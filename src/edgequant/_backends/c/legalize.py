"""Rewrites after which every node has a kernel, and the common ones a tuned kernel."""

from dataclasses import replace

import numpy as np

from edgequant._ir import Builder, Graph, Node, Tensor, kind_of, matches, rewrite
from edgequant._lower.groups import split_groups
from edgequant._numerics import ChannelQParams, QParams

from .scaling import ending_of, zero_of
from .tables import byte_table


def legalize(graph: Graph) -> Graph:
    convolutions = _transposed_by_phases, split_groups, _channel_multiplier, _wide_padding
    return rewrite(graph, *convolutions, _own_clamp, _whole_image_pool, _nearest_by_gathers, _rows_by_rows)


@matches("conv_transpose")
def _transposed_by_phases(builder: Builder, node: Node) -> Tensor | None:
    """Each place within a stride is an ordinary convolution of its own taps. They run as one, and are interleaved."""
    (x, weight, bias), y = node.inputs, node.output
    (images, *given, _), channels = x.shape, y.shape[3]
    down, across = stride = node.attrs["stride"]
    phases = _phases(weight.values, down, across)
    kept = [range(before, before + size) for (before, _), size in zip(node.attrs["padding"], y.shape[1:3], strict=True)]
    height, width = (max(-(-part.stop // step), size) for part, step, size in zip(kept, stride, given, strict=True))
    padding = (phases.shape[1] - 1, height - given[0]), (phases.shape[2] - 1, width - given[1])
    inputs = [x, _repeated(weight, phases), _repeated(bias, np.tile(bias.values, down * across))]
    attrs = node.attrs | {"stride": (1, 1), "dilation": (1, 1), "padding": padding, "groups": 1}
    result = builder.add("conv", inputs, y.like((images, height, width, len(phases))), **attrs)
    if down > 1:
        apart = builder.reshape(result, (images * height, width, down, across * channels))
        result = builder.transpose(apart, (0, 2, 1, 3))
    whole = builder.reshape(result, (images, height * down, width * across, channels))
    return builder.reshape(builder.slice(whole, dict(enumerate(kept, 1))), y.shape, y)


def _phases(weight: np.ndarray, down: int, across: int) -> np.ndarray:
    """The mirrored taps of each place within a stride, as further output channels."""
    count, height, width, depth = weight.shape
    padded = np.pad(weight, ((0, 0), (0, -height % down), (0, -width % across), (0, 0)))
    apart = padded.reshape(count, -1, down, padded.shape[2] // across, across, depth)[:, ::-1, :, ::-1]
    return apart.transpose(2, 4, 0, 1, 3, 5).reshape(-1, apart.shape[1], apart.shape[3], depth)


def _repeated(constant: Tensor, data: np.ndarray) -> Tensor:
    q = constant.qparams
    if isinstance(q, ChannelQParams):
        q = replace(q, scales=np.resize(q.scales, len(data)))
    return constant.holding(data, qparams=q)


@matches("conv")
def _channel_multiplier(builder: Builder, node: Node) -> Tensor | None:
    x, channels = node.inputs[0], node.output.shape[3]
    if node.attrs["groups"] in (1, channels):
        return None
    repeated = builder.add("broadcast", [builder.reshape(x, (x.size, 1))], x.like((x.size, channels // x.shape[3])))
    return builder.put(node.but(builder.reshape(repeated, (*x.shape[:3], channels)), *node.inputs[1:], groups=channels))


@matches("conv")
def _wide_padding(builder: Builder, node: Node) -> Tensor | None:
    """A window is padded with one byte, which cannot spell a 16-bit zero point."""
    x = node.inputs[0]
    if x.dtype != "int16" or not zero_of(x) or not np.any(node.attrs["padding"]):
        return None
    padded = builder.pad(x, dict(enumerate(node.attrs["padding"], 1)))
    return builder.put(node.but(padded, *node.inputs[1:], padding=((0, 0), (0, 0))))


@matches("conv", "linear", "add", "sub", "mul")
def _own_clamp(builder: Builder, node: Node) -> Tensor | None:
    """Saturation is nearly always the whole of a fused ReLU. Any other clamp follows a tuned kernel, in place."""
    y = node.output
    is_tuned = y.qparams and (kind_of(node.kind).weighted or (y.dtype == "int8" and not byte_table(node)))
    if not is_tuned or ending_of(node):
        return None
    whole = y.like(qparams=QParams.of(y.q.scale, y.q.zero_point, y.dtype))
    attrs = {name: value for name, value in node.attrs.items() if name != "clamp"}
    clamp = node.attrs.get("clamp", (-np.inf, np.inf))
    return builder.add("clamp", [builder.add(node.kind, node.inputs, whole, **attrs)], y, clamp=clamp)


@matches("avg_pool", "max_pool")
def _whole_image_pool(builder: Builder, node: Node) -> Tensor | None:
    """As a reduction, it needs no window."""
    attrs = node.attrs
    if tuple(attrs["kernel"]) != node.inputs[0].shape[1:3] or np.any(attrs["padding"]) or "clamp" in attrs:
        return None
    return builder.add("mean" if node.kind == "avg_pool" else "reduce_max", node.inputs, node.output, axes=(1, 2))


@matches("resize")
def _nearest_by_gathers(builder: Builder, node: Node) -> Tensor | None:
    if node.attrs["mode"] != "nearest":
        return None
    x, y = node.inputs[0], node.output
    for axis, result in ((2, x.like((*x.shape[:2], *y.shape[2:]))), (1, y)):
        indices = builder.constant(np.arange(y.shape[axis]) * x.shape[axis] // y.shape[axis], "int32")
        x = builder.add("gather", [x, indices], result, axis=axis)
    return x


@matches("matmul")
def _rows_by_rows(builder: Builder, node: Node) -> Tensor | None:
    """Both sides of a matrix product are read along their rows, so the second is transposed, or no longer is."""
    a, b = node.inputs
    order = (*range(b.rank - 2), b.rank - 1, b.rank - 2)
    if b.data is not None:
        b = b.permuted(order)
    elif (source := builder.source(b, "transpose")) and source.attrs["permutation"] == order and not b.probe:
        b = source.inputs[0]
    else:
        b = builder.transpose(b, order)
    return builder.add("row_products", [a, b], node.output)
