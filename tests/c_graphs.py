"""Integer graphs written directly, and what each node should give, for testing the C kernels without a model."""

import numpy as np

from edgequant._backends.c.host import HostProgram
from edgequant._backends.c.kernel_set import KERNEL_SETS
from edgequant._backends.c.source import write_program
from edgequant._build.manifest import PortSpec
from edgequant._ir import Graph, Node, Origin, Port, Tensor
from edgequant._ir.kinds import kind_of
from edgequant._numerics import ChannelQParams, integer_range, qparams_for_range

CORES = {"portable": "cortex-m3", "dsp": "cortex-m4", "helium": "cortex-m55"}
NO_PADDING = ((0, 0), (0, 0))


def real(tensor, stored):
    if not tensor.qparams:
        return stored.astype(float) if tensor.dtype == "float32" else stored
    if isinstance(tensor.qparams, ChannelQParams):
        return stored * tensor.scales.astype(float).reshape(-1, *[1] * (stored.ndim - 1))
    return tensor.q.dequantize(stored)


def stored(node, value):
    y = node.output
    if not y.qparams:
        return np.asarray(np.clip(value, *node.attrs["clamp"]) if "clamp" in node.attrs else value).astype(y.dtype)
    return np.clip(np.rint(np.nan_to_num(value / y.q.scale)) + y.q.zero_point, *node.integer_bounds).astype(y.dtype)


def windows(x, kernel, attrs, fill):
    """[image, row, column, channel, kernel row, kernel column]"""
    (down, across), dilation = attrs["stride"], attrs.get("dilation", (1, 1))
    padded = np.pad(x, ((0, 0), *attrs["padding"], (0, 0)), constant_values=fill)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))
    return view[:, ::down, ::across, :, :: dilation[0], :: dilation[1]]


def _conv(attrs, x, weight, bias):
    seen, groups = windows(x, weight.shape[1:3], attrs, 0), attrs["groups"]
    seen = seen.reshape(*seen.shape[:3], groups, -1, *seen.shape[4:])
    sums = np.einsum("nhwgcij,goijc->nhwgo", seen, weight.reshape(groups, -1, *weight.shape[1:]), optimize=True)
    return sums.reshape(*sums.shape[:3], -1) + bias


def _conv_transpose(attrs, x, weight, bias):
    (down, across), ((top, bottom), (left, right)) = attrs["stride"], attrs["padding"]
    height, width = (x.shape[1] - 1) * down + weight.shape[1], (x.shape[2] - 1) * across + weight.shape[2]
    y = np.zeros((len(x), height + max(-bottom, 0), width + max(-right, 0), len(weight)))
    for i, j in np.ndindex(weight.shape[1:3]):
        y[:, i::down, j::across][:, : x.shape[1], : x.shape[2]] += x @ weight[:, i, j].T
    return y[:, top : height - bottom, left : width - right] + bias


def _resize(attrs, x):
    for axis, after in enumerate(attrs["size"], 1):
        before, places = x.shape[axis], np.arange(after)
        if attrs["mode"] == "nearest":
            places = places * before // after
        else:
            places = (
                np.linspace(0, before - 1, after) if attrs["align_corners"] else (places + 0.5) * before / after - 0.5
            )
        x = np.apply_along_axis(lambda line, at=places: np.interp(at, np.arange(len(line)), line), axis, x)
    return x


def _softmax(attrs, x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _reduced(function):
    return lambda attrs, x: function(x, attrs["axes"], keepdims=True)


def _plain(function):
    return lambda attrs, *inputs: function(*inputs)


DEFINITIONS = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "linear": lambda attrs, x, weight, bias: x @ weight.T + bias,
    **{name: _plain(getattr(np, name)) for name in ("matmul", "add", "maximum", "minimum")},
    **{name: _plain(getattr(np, name)) for name in ("logical_and", "logical_or", "logical_not")},
    **dict.fromkeys(("clamp", "convert", "cast"), _plain(np.asarray)),
    "sub": _plain(np.subtract),
    "mul": _plain(np.multiply),
    "select": _plain(np.where),
    "prelu": lambda attrs, x, slope: np.where(x < 0, x * slope, x),
    "compare": lambda attrs, a, b: getattr(a, f"__{attrs['relation']}__")(b),
    "softmax": _softmax,
    "avg_pool": lambda attrs, x: np.nanmean(windows(x, attrs["kernel"], attrs, np.nan), (4, 5)),
    "max_pool": lambda attrs, x: windows(x, attrs["kernel"], attrs, -np.inf).max((4, 5)),
    "resize": _resize,
    "mean": _reduced(np.mean),
    "sum": _reduced(np.sum),
    "reduce_max": _reduced(np.max),
    "reduce_min": _reduced(np.min),
    "argmax": lambda attrs, x: x.argmax(attrs["axes"][0], keepdims=True),
    "reshape": lambda attrs, x: x.reshape(attrs["shape"]),
    "broadcast": lambda attrs, x: np.broadcast_to(x, attrs["shape"]),
    "transpose": lambda attrs, x: x.transpose(attrs["permutation"]),
    "concat": lambda attrs, *parts: np.concatenate(parts, attrs["axis"]),
    "slice": lambda attrs, x: x[np.ix_(*attrs["ranges"])],
    "pad": lambda attrs, x: np.pad(x, attrs["widths"], constant_values=attrs["value"]),
    "gather": lambda attrs, x, indices: x.take(indices, attrs["axis"]),
}


def exact(kind, attrs, inputs, values):
    """In real numbers, from the inputs' stored values."""
    arrays = [values.get(x, x.data) for x in inputs]
    arrays = arrays if kind == "cast" else [real(x, array) for x, array in zip(inputs, arrays, strict=True)]
    return attrs["function"](*arrays) if "function" in attrs else DEFINITIONS[kind](attrs, *arrays)


class Sketch:
    """Builds a graph node by node, and gives each result the range that it has on the sample inputs."""

    def __init__(self, seed=0):
        self.random, self.values, self.inputs, self.nodes = np.random.default_rng(seed), {}, [], []

    def input(self, *shape, dtype="int8", low=-1.0, high=2.0, quantized=True):
        value = self.random.uniform(low, high, shape)
        q = self._range(low, high, dtype) if quantized else None
        self.inputs.append(x := Tensor(f"x{len(self.inputs)}", shape, dtype, q))
        self.values[x] = q.quantize(value) if q else value.astype(dtype)
        return x

    def constant(self, *shape, like):
        value = self.random.uniform(-1, 1, shape)
        q = self._range(-1, 1, like.dtype) if like.qparams else None
        return Tensor("constant", shape, like.dtype, q, q.quantize(value) if q else value.astype(like.dtype))

    def op(self, kind, *inputs, dtype=None, q=None, **attrs):
        value, x = exact(kind, attrs, inputs, self.values), inputs[kind == "select"]
        dtype = dtype or {"compare": "bool", "argmax": "int32"}.get(kind, x.dtype)
        if kind_of(kind).keeps_qparams:
            q = x.qparams
        elif not q and (x.qparams or kind == "convert") and kind != "cast":
            seen = np.clip(value, *attrs.get("clamp", (-np.inf, np.inf)))
            q = self._range(0.9 * seen.min(), 0.9 * seen.max(), dtype)  # So that some results saturate.
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(node := Node(kind, inputs, Tensor(name, value.shape, dtype, q), attrs, Origin(name)))
        self.values[node.output] = stored(node, value)
        return node.output

    def weighted(self, kind, x, shape, bits=8, gains=1.0, biases=1.0, **attrs):
        """`gains` and `biases` scale each channel's weights and its bias."""
        top, count = 2 ** (bits - 1) - 1, shape[0]
        weight, bias = self.random.integers(-top, top + 1, shape), self.random.uniform(-1, 1, count) * biases
        scales = (self.random.uniform(0.5, 1, count) * gains / top / np.sqrt(weight[0].size)).astype("float32")
        if not x.qparams:
            data = (weight.T * scales).T.astype("float32"), bias.astype("float32")
            return self.op(kind, x, *(Tensor("constant", a.shape, "float32", None, a) for a in data), **attrs)
        wide, units = "int32" if x.dtype == "int8" else "int64", scales * np.float32(x.q.scale)
        weights = Tensor("weight", shape, "int8", ChannelQParams(scales, 0, "int8", -top, top), weight.astype("int8"))
        bias = np.rint(bias / units).clip(1 - 2**31, 2**31 - 1).astype(wide)
        return self.op(
            kind, x, weights, Tensor("bias", (count,), wide, ChannelQParams(units, 0, wide, 0, 0), bias), **attrs
        )

    def conv(self, x, count, kernel=(3, 3), stride=(1, 1), padding=None, dilation=(1, 1), groups=1, **more):
        padding = padding or tuple(((size - 1) * step // 2,) * 2 for size, step in zip(kernel, dilation, strict=True))
        attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return self.weighted("conv", x, (count, *kernel, x.shape[3] // groups), **attrs, **more)

    def depthwise(self, x, *window, **more):
        return self.conv(x, x.shape[3], *window, groups=x.shape[3], **more)

    def linear(self, x, count, **more):
        return self.weighted("linear", x, (count, x.shape[-1]), **more)

    def graph(self):
        """Its outputs are the results that nothing reads."""
        read = {x for node in self.nodes for x in node.inputs}
        sides = self.inputs, [node.output for node in self.nodes if node.output not in read]
        ports = (tuple(Port(x.name, x, x.shape, tuple(range(x.rank))) for x in side) for side in sides)
        return Graph(*ports, tuple(self.nodes))

    def samples(self):
        return [self.values[x] for x in self.inputs]

    def _range(self, low, high, dtype):
        if dtype == "int16":
            return qparams_for_range(low, high, dtype, -32767, 32767, symmetric=True)
        return qparams_for_range(low, high, dtype, *integer_range(dtype), symmetric=False) if "int8" in dtype else None


def written(graph, kernels, name="model"):
    """The program, and its files."""
    program = write_program(graph, KERNEL_SETS[kernels], name)
    sides = ([_spec(port) for port in side] for side in (graph.inputs, graph.outputs))
    return program, program.model(*sides)


def _spec(port):
    x = port.tensor
    return PortSpec(
        name=port.name,
        dtype=x.dtype,
        shape=x.shape,
        model_shape=port.model_shape,
        permutation=port.permutation,
        scale=None,
        zero_point=None,
    )


def check_on_host(graph, program, model, inputs):
    """Every node is within a step of its definition, given the inputs that it had. Returns the outputs."""
    host = HostProgram(model, traced=True, little_work=True)
    outputs = host(inputs)
    values = program.values(inputs, host.trace())
    for node in graph.nodes:
        y = node.output
        if y not in values:  # A transposition that a matrix product had no need of.
            values[y] = values[node.inputs[0]].transpose(node.attrs["permutation"])
        want = stored(
            node, exact(node.kind, {"shape": y.shape, "size": y.shape[1:3]} | node.attrs, node.inputs, values)
        )
        gaps = np.abs(values[y].astype(float) - want)
        allowed = 1e-5 * max(np.abs(want).max(), 1) if y.dtype == "float32" else int(bool(y.qparams))
        assert gaps.max() <= allowed, f"{node} is off by {gaps.max()}"
        # Only ties, and the interpolation of a 16-bit function, may often be off.
        may_differ = node.kind in ("avg_pool", "mean", "resize") or y.dtype != "int8" or y.size < 200
        assert may_differ or gaps.mean() < 0.03, f"{node} rounds {gaps.mean():.0%} of its results the wrong way"
    for port, output in zip(graph.outputs, outputs, strict=True):
        np.testing.assert_array_equal(output, values[port.tensor])
    return outputs
