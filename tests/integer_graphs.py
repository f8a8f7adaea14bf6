"""Integer graphs of a few nodes, and a check that a pass leaves their results as they were."""

import numpy as np
import torch

from edgequant._backends.executorch import cpu_kernels
from edgequant._ir import Builder, Graph, Port, Tensor, validate
from edgequant._numerics import QParams, integer_range

GRIDS = {"int8": QParams.of(1 / 32, -3, "int8"), "int16": QParams.of(1 / 8192, 0, "int16")}
UNPADDED = ((0, 0), (0, 0))


def value(*shape, dtype="int8", plain=False):
    return Tensor("value", shape, dtype, None if plain else GRIDS.get(dtype))


def drawn(x, seed=0):
    low, high = (0, 1) if x.dtype == "bool" else (-3, 3) if x.dtype == "float32" else integer_range(x.dtype)
    return np.random.default_rng(seed).integers(max(low, -30000), min(high, 30000) + 1, x.shape).astype(x.dtype)


def stored(*shape, **options):
    return value(*shape, **options).holding(drawn(value(*shape, **options)))


def weighted(b, kind, x, weight_shape, result_shape, **attrs):
    weight = b.constant(drawn(value(*weight_shape)), "int8", QParams.of(1 / 512, 0, "int8"))
    bias = b.constant(np.arange(weight_shape[0]) * 999, "int32", QParams.of(x.q.scale / 512, 0, "int32"))
    return b.add(kind, [x, weight, bias], x.like(result_shape), **attrs)


def conv(b, x, weight_shape, result_shape, stride=(1, 1), padding=UNPADDED, groups=1, **attrs):
    geometry = {"stride": stride, "dilation": (1, 1), "padding": padding, "groups": groups}
    return weighted(b, "conv", x, weight_shape, result_shape, **geometry, **attrs)


def graph_of(write, *inputs):
    """`write` takes a builder and the inputs, and gives the output."""

    def port(x):
        return Port(x.name, x, x.shape, tuple(range(x.rank)))

    builder = Builder()
    output = write(builder, *inputs)
    return Graph(tuple(map(port, inputs)), (port(output),), tuple(builder.nodes))


def kinds(graph):
    return " ".join(node.kind for node in graph.nodes)


def result(graph):
    """On random inputs. Images must be channels last."""
    validate(graph)
    values = {port.tensor: torch.from_numpy(drawn(port.tensor, seed)) for seed, port in enumerate(graph.inputs)}
    for node in graph.nodes:
        given = [values[x] if x.data is None else cpu_kernels.constant(x) for x in node.inputs]
        if node.kind == "convert" and not node.inputs[0].qparams:
            given = [given[0].float()]
        values[node.output] = cpu_kernels.compute(node, given)
        assert values[node.output].shape == node.output.shape, node
    return values[graph.outputs[0].tensor].double()


def assert_same(before, after, steps=1):
    """Rounding may differ by a step. What is not quantized must be equal."""
    torch.testing.assert_close(
        result(after), result(before), rtol=0, atol=steps if before.outputs[0].tensor.qparams else 1e-6
    )
