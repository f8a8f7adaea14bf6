"""Integer graphs built by hand, with what torch makes of each node."""

import math

import flatbuffers
import numpy as np
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema

from edgequant import TosaSpecification
from edgequant._ir import Builder, Graph, Origin, Port, Tensor, validate
from edgequant._numerics import ChannelQParams, QParams, qparams_for_range

spec = TosaSpecification.create_from_string
UNPADDED = ((0, 0), (0, 0))
RELU = (0.0, math.inf)
U55 = {"accelerator": "ethos-u55-128", "system_config": "Ethos_U55_High_End_Embedded", "memory_mode": "Shared_Sram"}
U85 = {"accelerator": "ethos-u85-256", "system_config": "Ethos_U85_SYS_DRAM_Mid", "memory_mode": "Sram_Only"}


def qparams(dtype, low, high):
    if dtype == "float32":
        return None
    limits = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32767, 32767)}[dtype]
    return qparams_for_range(float(low), float(high), dtype, *limits, symmetric=dtype == "int16")


def channels_first(function, x):
    return function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def padded(x, padding, value=0.0):
    return F.pad(x, (*padding[1], *padding[0]), value=value)


class Net:
    """Every node is an output. `stored` holds each tensor's integers, a result's being torch's, rounded."""

    def __init__(self, dtype="int8"):
        self.dtype = dtype
        self.random = np.random.default_rng(0)
        self.builder = Builder(Origin("block.layer"))
        self.inputs, self.stored = [], {}

    def graph(self, *outputs):
        def ports(stem, tensors):
            return tuple(Port(f"{stem}{i}", t, t.shape, tuple(range(t.rank))) for i, t in enumerate(tensors))

        outputs = outputs or [node.output for node in self.builder.nodes]
        graph = Graph(ports("x", self.inputs), ports("y", outputs), tuple(self.builder.nodes))
        validate(graph)
        return graph

    def real(self, tensor):
        values = self.stored[tensor] if tensor.data is None else tensor.data
        if isinstance(tensor.qparams, ChannelQParams):
            values = (values.T * tensor.scales.astype(np.float64)).T
        elif tensor.qparams:
            values = tensor.q.dequantize(values)
        return torch.tensor(values, dtype=torch.float64 if values.dtype.kind == "f" else None)

    def given(self, values, dtype, q=None, constant=False):
        values = q.quantize(values) if q else np.asarray(values).astype(dtype)
        tensor = Tensor("given", values.shape, dtype, q, values if constant else None)
        if not constant:
            self.inputs.append(tensor)
        self.stored[tensor] = values
        return tensor

    def x(self, *shape, span=(-2, 3), dtype=None, constant=False):
        dtype = dtype or self.dtype
        return self.given(self.random.uniform(*span, shape), dtype, qparams(dtype, *span), constant)

    def mask(self, *shape):
        return self.given(self.random.integers(0, 2, shape), "bool")

    def integers(self, *shape, span=(-50, 50), constant=False):
        return self.given(self.random.integers(*span, shape), "int32", constant=constant)

    def node(self, kind, inputs, exact, *, q=None, span=None, dtype=None, **attrs):
        """`exact` computes the result from the dequantized inputs. Its range is that of the result, unless given."""
        real = exact(*map(self.real, inputs))
        real = real.clamp(*attrs["clamp"]).to(real.dtype) if "clamp" in attrs else real
        dtype = dtype or (self.dtype if real.is_floating_point() else "bool" if real.dtype == torch.bool else "int32")
        if real.is_floating_point():
            q = q or qparams(dtype, *(span or (real.min(), real.max())))
        result = Tensor(kind, tuple(real.shape), dtype, q)
        self.stored[result] = q.quantize(real.numpy()) if q else real.numpy().astype(dtype)
        return self.builder.add(kind, inputs, result, **attrs)

    def shared(self, kind, inputs, exact, **attrs):
        return self.node(kind, inputs, exact, q=inputs[0].qparams, dtype=inputs[0].dtype, **attrs)

    def weights(self, x, shape, top=127, per_channel=True):
        values = self.random.integers(-top, top + 1, shape)
        scales = np.float32(self.random.uniform(0.2, 1, shape[0] if per_channel else 1) / top)
        bias = self.random.normal(size=shape[0])
        if not x.qparams:
            return [self.given(data, "float32", constant=True) for data in (values / top, bias)]
        q = ChannelQParams(scales, 0, "int8", -top, top) if per_channel else QParams(scales[0], 0, "int8", -top, top)
        wide, bias_scales = "int32" if x.dtype == "int8" else "int64", scales.astype(np.float64) * x.q.scale
        bias_q = ChannelQParams(np.resize(bias_scales, shape[0]), 0, wide, 0, 0)
        return [
            Tensor("weight", shape, "int8", q, values.astype("int8")),
            Tensor("bias", shape[:1], wide, bias_q, np.rint(bias / bias_scales).astype(wide)),
        ]

    def conv(self, x, outputs, kernel, stride=(1, 1), padding=UNPADDED, dilation=(1, 1), groups=1, top=127, **more):
        def exact(x, w, b):
            w = w.permute(0, 3, 1, 2)
            return channels_first(lambda x: F.conv2d(padded(x, padding), w, b, stride, 0, dilation, groups), x)

        operands = [x, *self.weights(x, (outputs, *kernel, x.shape[3] // groups), top)]
        return self.node(
            "conv", operands, exact, stride=stride, padding=padding, dilation=dilation, groups=groups, **more
        )

    def conv_transpose(self, x, outputs, kernel, stride, padding):
        def exact(x, w, b):
            w, crop = w.permute(3, 0, 1, 2), (-np.array(padding)).tolist()
            return channels_first(lambda x: padded(F.conv_transpose2d(x, w, None, stride), crop), x) + b

        operands = [x, *self.weights(x, (outputs, *kernel, x.shape[3]))]
        return self.node("conv_transpose", operands, exact, stride=stride, padding=padding)

    def linear(self, x, outputs, per_channel=True, **more):
        return self.node("linear", [x, *self.weights(x, (outputs, x.shape[-1]), 127, per_channel)], F.linear, **more)

    def pool(self, kind, x, kernel, stride, padding=UNPADDED, **more):
        def exact(x):
            if kind == "max_pool":
                return F.max_pool2d(padded(x, padding, -math.inf), kernel, stride)
            total, count = (F.avg_pool2d(padded(v, padding), kernel, stride) for v in (x, torch.ones_like(x)))
            return total / count

        window = {"kernel": kernel, "stride": stride, "padding": padding}
        return self.shared(kind, [x], lambda x: channels_first(exact, x), **window, **more)

    def resize(self, x, size, mode, align_corners=False):
        def exact(x):
            if mode == "bilinear":
                return channels_first(lambda x: F.interpolate(x, size, mode=mode, align_corners=align_corners), x)
            rows, columns = (torch.arange(new) * old // new for new, old in zip(size, x.shape[1:3], strict=True))
            return x[:, rows][:, :, columns]

        return self.shared("resize", [x], exact, mode=mode, align_corners=align_corners)

    def reduce(self, kind, x, axes, **more):
        exact = {"mean": torch.mean, "sum": torch.sum, "reduce_max": torch.amax, "reduce_min": torch.amin}[kind]
        more |= {"q": x.qparams} if kind.startswith("reduce") else {}
        return self.node(kind, [x], lambda x: exact(x, axes, keepdim=True), axes=axes, **more)

    def binary(self, kind, a, b, **more):
        return self.node(kind, [a, b], getattr(torch, kind), **more)

    def softmax(self, x, **more):
        return self.node("softmax", [x], lambda x: x.softmax(-1), axis=x.rank - 1, **more)

    def function(self, name, x, *settings, **more):
        def exact(x):
            aten = getattr(torch.ops.aten, name)
            return aten(x, approximate=settings[0]) if name == "gelu" else aten(x, *settings)

        function = {"function": lambda values: exact(torch.from_numpy(values)).numpy(), "settings": settings}
        return self.node(name, [x], lambda x: exact(x).nan_to_num(0.0, 1e30, -1e30), **function, **more)

    def slice(self, x, *ranges):
        return self.shared(
            "slice", [x], lambda x: x[tuple(slice(r.start, r.stop, r.step) for r in ranges)], ranges=ranges
        )

    def gather(self, x, indices, axis):
        return self.shared("gather", [x, indices], lambda x, i: x[(slice(None),) * axis + (i.long(),)], axis=axis)


def conv_as_tflite(node):
    """The same int8 convolution, unpadded, as a TFLite file: for comparing Vela's two routes."""

    def tensor(index, name, t):
        zero_points = [t.q.zero_point] if isinstance(t.qparams, QParams) else [0] * len(t.scales)
        q = schema.QuantizationParametersT(scale=t.scales.tolist(), zeroPoint=zero_points)
        dtype = getattr(schema.TensorType, t.dtype.upper())
        return schema.TensorT(shape=list(t.shape), type=dtype, buffer=index + 1, name=name, quantization=q)

    tensors = dict(zip(("x", "weight", "bias", "conv, relu"), (*node.inputs, node.output), strict=True))
    options = schema.Conv2DOptionsT(schema.Padding.VALID, *node.attrs["stride"][::-1], int("clamp" in node.attrs))
    operator = schema.OperatorT(0, [0, 1, 2], [3], schema.BuiltinOptions.Conv2DOptions, options)
    graph = schema.SubGraphT([tensor(i, *item) for i, item in enumerate(tensors.items())], [0], [3], [operator])
    buffers = [schema.BufferT(None if t.data is None else list(t.data.tobytes())) for t in tensors.values()]
    code = schema.OperatorCodeT(schema.BuiltinOperator.CONV_2D, None, 3, schema.BuiltinOperator.CONV_2D)
    builder = flatbuffers.Builder()
    builder.Finish(schema.ModelT(3, [code], [graph], None, [schema.BufferT(), *buffers]).Pack(builder), b"TFL3")
    return bytes(builder.Output())
