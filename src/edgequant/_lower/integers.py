"""Plain integers narrower than 32 bits, which kernels would take for quantized ones."""

from edgequant._ir import Builder, Node, Tensor, kind_of

_NARROW = ("uint8", "int8", "int16")


def compute_in_int32(builder: Builder, node: Node) -> Tensor | None:
    x = node.inputs[-1]
    if not kind_of(node.kind).computes_integers or x.qparams or x.dtype not in _NARROW:
        return None
    return through(builder, node, x.dtype, "int32")


def through(builder: Builder, node: Node, dtype: str, other: str) -> Tensor:
    """The node with its plain tensors of one type in another. The cast back wraps around, as torch does."""
    y = node.output
    inputs = [cast(builder, x, other) if x.dtype == dtype else x for x in node.inputs]
    if y.dtype != dtype:
        return builder.put(node.but(*inputs))
    return builder.add("cast", [builder.put(node.but(*inputs, output=Tensor(y.name, y.shape, other)))], y)


def cast(builder: Builder, x: Tensor, dtype: str) -> Tensor:
    if x.data is not None:
        return builder.constant(x.data, dtype)
    return x if x.dtype == dtype else builder.add("cast", [x], Tensor(x.name, x.shape, dtype))
