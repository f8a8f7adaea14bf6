"""Each kind of node, written as TOSA, run in Arm's reference model and compared with torch in float64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tosa_reference_model as reference
from hypothesis import given, settings, strategies as st
from tosa_graphs import RELU, Net, qparams, spec

from edgequant._backends.tosa.writer import write
from edgequant._ir.kinds import KINDS
from edgequant._numerics import QParams

SAME = ((1, 1), (1, 1))
# The least that each type needs, so that the writer's own check shows that it used no more.
SPECS = {"int8": "TOSA-1.0+INT+int4+8k", "int16": "TOSA-1.0+INT+int16+int4+8k", "float32": "TOSA-1.0+INT+FP+8k"}


def image(n):
    return n.x(2, 8, 11, 6)


def pad(n, x, widths, value):
    flat = [width for pair in reversed(widths) for width in pair]
    return n.shared("pad", [x], lambda x: F.pad(x, flat, value=value), widths=widths, value=value)


def concat(n, parts, axis):
    return n.shared("concat", parts, lambda *parts: torch.cat(parts, axis), axis=axis)


def transpose(n, x, order):
    return n.shared("transpose", [x], lambda x: x.permute(order), permutation=order)


def prelu(n, x, slope):
    return n.node("prelu", [x, slope], lambda x, slope: torch.where(x > 0, x, x * slope))


def argmax(n, x, axis):
    return n.node("argmax", [x], lambda x: x.argmax(axis, keepdim=True), axes=(axis,))


def compare(n, a, b):
    for relation in ("eq", "ne", "lt", "le", "gt", "ge"):
        n.node("compare", [a, b], getattr(torch, relation), relation=relation)


def select(n, yes, no):
    return n.node("select", [n.mask(3, 1), yes, no], torch.where, q=yes.qparams)


def convert(n, x, dtype, span=(-1.5, 4)):
    return n.node("convert", [x], lambda x: x, dtype=dtype, span=span)


def cast(n, x, dtype):
    return n.node("cast", [x], lambda _: torch.from_numpy(n.stored[x].astype(dtype)), dtype=dtype)


def one_high_score(n, length):
    """The others are each too small to show in the result, but not all together."""
    scores = np.full((1, length), -11.0)
    scores[0, 0] = 3
    return n.given(scores, n.dtype, qparams(n.dtype, -11, 3))


EVERY_TYPE = {
    "conv": lambda n: n.conv(image(n), 5, (3, 2), padding=((1, 2), (0, 1))),
    "conv_relu": lambda n: n.conv(image(n), 5, (3, 3), clamp=RELU),
    "conv_clamped_inside_its_range": lambda n: n.conv(image(n), 5, (1, 1), clamp=(-0.5, 1.0), span=(-3, 3)),
    "conv_stride_leaves_padding": lambda n: n.conv(image(n), 4, (3, 3), (2, 2), SAME),
    "conv_stride_leaves_pixels": lambda n: n.conv(image(n), 4, (1, 3), (2, 3)),
    "conv_stride_leaves_both": lambda n: n.conv(image(n), 4, (3, 2), (4, 7), SAME),
    "conv_sees_only_padding": lambda n: n.conv(n.x(1, 1, 4, 2), 3, (1, 1), (5, 1), ((2, 2), (0, 0))),
    "conv_dilated": lambda n: n.conv(image(n), 4, (3, 2), (2, 1), SAME, (2, 3)),
    "conv_4_bits": lambda n: n.conv(image(n), 5, (3, 3), top=7),
    "conv_one_channel": lambda n: n.conv(n.x(1, 5, 4, 1), 1, (3, 3)),
    "conv_grouped": lambda n: n.conv(image(n), 9, (3, 2), (2, 2), groups=3, clamp=RELU),
    "depthwise": lambda n: n.conv(image(n), 6, (3, 2), (2, 1), SAME, groups=6),
    "depthwise_multiplier_2_bits": lambda n: n.conv(image(n), 18, (2, 3), groups=6, top=1),
    "conv_transpose": lambda n: n.conv_transpose(n.x(2, 3, 4, 5), 2, (3, 4), (2, 3), ((1, 0), (2, 1))),
    "conv_transpose_extended": lambda n: n.conv_transpose(n.x(1, 3, 4, 5), 2, (2, 1), (3, 2), ((0, -2), (0, -1))),
    "conv_transpose_deep_crop": lambda n: n.conv_transpose(n.x(1, 5, 4, 3), 2, (2, 1), (2, 3), ((3, 2), (1, 0))),
    "linear": lambda n: n.linear(n.x(3, 7), 5, clamp=RELU),
    "linear_rank_1": lambda n: n.linear(n.x(7), 5, per_channel=False),
    "linear_rank_4": lambda n: n.linear(n.x(2, 3, 4, 7), 5),
    "matmul": lambda n: n.binary("matmul", n.x(2, 3, 5), n.x(2, 5, 4, span=(-7, 1))),
    "matmul_rank_2": lambda n: n.binary("matmul", n.x(3, 5), n.x(5, 4, constant=True)),
    "matmul_broadcast": lambda n: n.binary("matmul", n.x(2, 1, 3, 5), n.x(1, 6, 5, 4)),
    "matmul_one_right": lambda n: n.binary("matmul", n.x(2, 6, 3, 5), n.x(1, 1, 5, 4)),
    "add": lambda n: n.binary("add", n.x(3, 1, 50), n.x(1, 4, 50, span=(-9, 1))),
    "add_relu_constant": lambda n: n.binary("add", image(n), n.x(1, 1, 1, 6, constant=True), clamp=RELU),
    "add_scalars": lambda n: n.binary("add", n.x(), n.x()),
    "add_unlike_scales": lambda n: n.binary("add", n.x(90, span=(0, 1e-9)), n.x(90, span=(-1e6, 1e6))),
    "sub": lambda n: n.binary("sub", n.x(3, 1, 50, span=(0, 0.3)), n.x(3, 4, 1), clamp=(-1.0, 1.0), span=(-2, 2)),
    "sub_far_out_of_range": lambda n: n.binary("sub", n.x(90), n.x(90), span=(-1e-5, 1e-5)),
    "mul": lambda n: n.binary("mul", image(n), n.x(2, 1, 1, 6, span=(0, 1)), clamp=RELU),
    "mul_far_out_of_range": lambda n: n.binary("mul", n.x(90), n.x(90), span=(-1e-11, 1e-11)),
    "mul_far_below_a_step": lambda n: n.binary("mul", n.x(90), n.x(90), span=(-1e15, 1e15)),
    "maximum": lambda n: n.shared("maximum", [n.x(3, 5), n.x(1, 5)], torch.maximum),
    "minimum": lambda n: n.shared("minimum", [n.x(3, 1), n.x(1, 5, constant=True)], torch.minimum),
    "prelu": lambda n: prelu(n, image(n), n.x(1, 1, 1, 6, span=(-0.5, 2), constant=True)),
    "clamp": lambda n: n.shared("clamp", [image(n)], lambda x: x, clamp=(-1.0, 0.7)),
    "clamp_rescaled": lambda n: n.node("clamp", [image(n)], lambda x: x, clamp=RELU),
    "clamp_far_out_of_range": lambda n: n.node("clamp", [image(n)], lambda x: x, clamp=(0.0, 1e-9)),
    "softmax": lambda n: n.softmax(n.x(40, 3, 7, span=(-6, 4)), span=(0, 1)),
    "softmax_of_one": lambda n: n.softmax(n.x(3, 1)),
    "softmax_flat": lambda n: n.softmax(n.x(3, 1024, span=(-0.1, 0.1))),
    "softmax_masked": lambda n: n.softmax(n.x(40, 9, span=(-1e6, 10))),
    "softmax_steep": lambda n: n.softmax(n.x(40, 90, span=(-200, 100))),
    "softmax_long_tail": lambda n: n.softmax(one_high_score(n, 30000)),
    "avg_pool": lambda n: n.pool("avg_pool", image(n), (3, 2), (2, 2), ((1, 1), (0, 1))),
    "avg_pool_leaves_pixels": lambda n: n.pool("avg_pool", image(n), (3, 4), (3, 4), clamp=RELU),
    "avg_pool_global": lambda n: n.pool("avg_pool", image(n), (8, 11), (8, 11)),
    "max_pool": lambda n: n.pool("max_pool", image(n), (3, 3), (2, 3), SAME, clamp=(-1.0, 2.8)),
    "max_pool_leaves_pixels": lambda n: n.pool("max_pool", image(n), (2, 3), (5, 3)),
    **{
        f"resize_{mode}_{corners}_{size}": lambda n, how=(size, mode, corners): n.resize(n.x(2, 4, 35, 3), *how)
        for mode, corners in (("nearest", False), ("bilinear", False), ("bilinear", True))
        for size in ((8, 105), (7, 20), (2, 35), (1, 7), (3, 2), (5, 1031))
    },
    "resize_one_pixel": lambda n: n.resize(n.x(1, 1, 1, 3), (4, 5), "bilinear", True),
    "mean_of_image": lambda n: n.reduce("mean", image(n), (1, 2)),
    "mean_of_image_same_scale": lambda n: n.reduce("mean", x := image(n), (1, 2), q=x.qparams),
    "mean_of_channels": lambda n: n.reduce("mean", image(n), (0, 3)),
    "mean_that_overflows_int32": lambda n: n.reduce("mean", n.x(2, 300, 300, span=(2.9, 3)), (1, 2)),
    "sum_of_rows": lambda n: n.reduce("sum", image(n), (2,)),
    "sum": lambda n: n.reduce("sum", n.x(3, 4, 5), (1,)),
    "reduce_max": lambda n: n.reduce("reduce_max", image(n), (1, 3)),
    "reduce_min": lambda n: n.reduce("reduce_min", image(n), (2,)),
    "argmax": lambda n: argmax(n, image(n), 2),
    "argmax_rank_1": lambda n: argmax(n, n.x(9), 0),
    "reshape": lambda n: n.shared("reshape", [image(n)], lambda x: x.reshape(4, -1)),
    "reshape_to_scalar": lambda n: n.shared("reshape", [n.x(1, 1)], lambda x: x.reshape(())),
    "reshape_to_itself": lambda n: n.shared("reshape", [n.x(2, 3)], lambda x: x),
    "transpose": lambda n: transpose(n, n.x(2, 3, 4, 5, 2, 3), (5, 0, 2, 1, 4, 3)),
    "transpose_of_unit_axes": lambda n: transpose(n, n.x(1, 3, 1, 5), (2, 1, 3, 0)),
    "concat": lambda n: concat(n, [x := n.x(2, 3, 4), n.x(2, 1, 4, constant=True), x], 1),
    "concat_of_many": lambda n: concat(n, [n.x(2, 1) for _ in range(129)], 1),
    "slice": lambda n: n.slice(image(n), range(1, 2), range(2, 7), range(11), range(3, 4, 5)),
    "slice_with_steps": lambda n: n.slice(image(n), range(2), range(1, 8, 2), range(0, 11, 5), range(2, 6, 3)),
    "pad": lambda n: pad(n, image(n), ((0, 0), (1, 2), (3, 0), (0, 1)), 1.5),
    "pad_with_infinity": lambda n: pad(n, n.x(3, 4), ((1, 0), (0, 2)), -math.inf),
    "broadcast": lambda n: n.shared("broadcast", [n.x(1, 3, 1)], lambda x: x.expand(2, 3, 4)),
    "gather": lambda n: n.gather(image(n), n.integers(3, 4, span=(-11, 11)), 2),
    "gather_embedding": lambda n: n.gather(n.x(9, 4, constant=True), n.integers(2, 3, span=(0, 9)), 0),
    "gather_constant_scalar": lambda n: n.gather(image(n), n.integers(span=(-2, -1), constant=True), 3),
    "compare": lambda n: compare(n, n.x(40, 1), n.x(1, 50)),
    "select": lambda n: select(n, n.x(3, 4), n.x(1, 1, constant=True)),
    **{
        f"{name}{more}": lambda n, name=name, more=more: n.function(name, n.x(4000, span=(-7, 9)), *more)
        for name, *more in (
            *((name,) for name in ("abs", "erf", "exp", "expm1", "sigmoid", "tanh", "sin", "cos", "silu", "mish")),
            *((name,) for name in ("hardswish", "hardsigmoid", "selu", "log_sigmoid", "floor")),
            *(("gelu", "none"), ("gelu", "tanh"), ("leaky_relu", 0.2), ("elu", 0.5, 2, 3), ("celu", 0.5)),
            *(("softplus", 2, 3), ("pow", 3), ("pow", 0)),
        )
    },
    **{
        f"{name}{more}": lambda n, name=name, more=more: n.function(name, n.x(4000, span=(0.1, 9)), *more)
        for name, *more in (
            *((name,) for name in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal")),
            *(("pow", 1.5), ("pow", -2)),
        )
    },
}

OTHERS = {
    **{
        f"convert_{source}_to_{result}": lambda n, types=(source, result): convert(
            n, n.x(900, dtype=types[0]), types[1]
        )
        for source in ("int8", "uint8", "int16", "float32")
        for result in ("int8", "uint8", "int16", "float32")
    },
    "convert_to_narrow_range": lambda n: n.node("convert", [n.x(90)], lambda x: x, q=QParams(0.1, 1, "int8", -8, 7)),
    **{
        f"cast_{source}_to_{result}": lambda n, types=(source, result): cast(
            n, n.given([0, 1.7, 2.5, 100, 200 if types[0] == "uint8" else -3.6], types[0]), types[1]
        )
        for source in ("bool", "int8", "uint8", "int16", "int32", "float32")
        for result in ("bool", "int8", "uint8", "int16", "int32", "float32")
        if (source, result) != ("float32", "uint8")
    },
    **{
        f"{kind}_of_integers": lambda n, kind=kind: n.binary(kind, n.integers(3, 4), n.integers(1, 4))
        for kind in ("add", "sub", "mul", "maximum", "minimum")
    },
    "quotient": lambda n: n.node(
        "quotient", [n.integers(3, 4), n.integers(1, 4, span=(1, 9))], lambda a, b: a.div(b, rounding_mode="trunc")
    ),
    "reverse": lambda n: n.node("reverse", [n.integers(3, 4)], lambda x: x.flip(1), axes=(1,)),
    "clamp_of_integers": lambda n: n.node("clamp", [n.integers(30)], lambda x: x, clamp=(-7, math.inf)),
    "sum_of_integers": lambda n: n.reduce("sum", n.integers(3, 4), (1,)),
    "compare_integers": lambda n: compare(n, n.integers(40, 1), n.integers(1, 50)),
    "logical_and": lambda n: n.binary("logical_and", n.mask(5, 1), n.mask(1, 6)),
    "logical_or": lambda n: n.binary("logical_or", n.mask(5, 6), n.mask(1, 6)),
    "logical_not": lambda n: n.node("logical_not", [n.mask(5, 6)], torch.logical_not),
    "any": lambda n: n.reduce("reduce_max", n.mask(9, 2), (1,)),
    "select_masks": lambda n: select(n, n.mask(3, 4), n.mask(1, 4)),
    "gather_masks": lambda n: n.gather(n.mask(5, 6), n.integers(4, span=(0, 6)), 1),
    "step_through_masks": lambda n: n.slice(n.mask(5, 6), range(0, 5, 2), range(6)),
    "pad_masks": lambda n: pad(n, n.mask(2, 3), ((1, 0), (0, 2)), 1.0),
    "pad_uint8": lambda n: pad(n, n.x(2, 3, dtype="uint8"), ((1, 0), (0, 2)), 2.5),
    "softmax_very_long_tail": lambda n: n.softmax(one_high_score(n, 70000)),
    "conv_far_out_of_range": lambda n: n.conv(image(n), 5, (3, 3), span=(-1e-6, 1e-6)),
}


def run(n, spec_string):
    """In this process, for speed. test_tosa_files.py covers the runner."""
    graph = n.graph()
    outputs, status = reference.run(
        write(graph, spec(spec_string)), [n.stored[x] for x in n.inputs], tosa_level="EIGHTK"
    )
    assert status == reference.GraphStatus.TOSA_VALID
    return [(port.tensor, got.view(port.tensor.dtype)) for port, got in zip(graph.outputs, outputs, strict=True)]


def check(n, spec_string):
    for tensor, got in run(n, spec_string):
        wanted = n.stored[tensor]
        assert got.shape == wanted.shape
        if tensor.dtype == "float32":
            np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=1e-5)
        elif tensor.qparams:
            np.testing.assert_allclose(got.astype(int), wanted.astype(int), rtol=0, atol=1)
        else:
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("dtype", SPECS)
@pytest.mark.parametrize("name", EVERY_TYPE)
def test_node_is_within_a_step_of_torch(name, dtype):
    EVERY_TYPE[name](n := Net(dtype))
    check(n, SPECS[dtype])


@pytest.mark.parametrize("name", OTHERS)
def test_conversions_masks_and_plain_integers(name):
    OTHERS[name](n := Net())
    check(n, "TOSA-1.0+INT+FP+int16+8k")


def test_the_tables_above_cover_every_kind():
    kinds = set()
    for build in (EVERY_TYPE | OTHERS).values():
        build(n := Net())
        kinds |= {node.kind for node in n.builder.nodes}
    assert kinds >= set(KINDS) - {"mirror_pad"}  # Only TFLite's legalization makes that.


@pytest.mark.parametrize(
    ("name", "reach", "span"),
    [
        ("rsqrt", 10, (0, 30)),
        ("rsqrt", 1000, (0, 2)),
        ("reciprocal", 10, (-100, 100)),
        ("reciprocal", 1, (-3000, 3000)),
        ("log", 50, (-7, 4)),
        ("sqrt", 50, (0, 7)),
        ("exp", 30, (0, 1)),
        ("tanh", 100, (-1, 1)),
        ("hardswish", 40, (-1, 20)),
        ("sign", 1, (-1, 1)),
    ],
)
def test_a_16_bit_table_is_within_a_step_for_every_input(name, reach, span):
    n, q = Net("int16"), qparams("int16", -reach, reach)
    n.function(name, n.given(np.arange(-32767, 32768) * q.scale, "int16", q), span=span)
    check(n, SPECS["int16"])


@pytest.mark.parametrize("words", ["", "+u55"])
@pytest.mark.parametrize("reach", [100, 50000])
def test_a_16_bit_function_that_needs_many_tables(reach, words):
    n = Net("int16")
    n.function("sin", n.x(2000, span=(-reach, reach)))
    check(n, SPECS["int16"] + words)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(list(SPECS)), pairs(1, 12), pairs(1, 4), pairs(1, 5), pairs(1, 2), pairs(0, 3), pairs(0, 3))
def test_any_geometry(dtype, size, kernel, stride, dilation, rows, columns):
    n, padding = Net(dtype), (rows, columns)
    x, room = n.x(1, *size, 3), np.add(size, np.sum(padding, axis=1))
    if all(room > np.multiply(np.subtract(kernel, 1), dilation)):
        n.conv(x, 2, kernel, stride, padding, dilation)
    if all(room >= kernel) and all(np.max(padding, axis=1) < kernel):
        n.pool("avg_pool", x, kernel, stride, padding)
        n.pool("max_pool", x, kernel, stride, padding)
    if all(np.multiply(np.subtract(size, 1), stride) + kernel > np.sum(padding, axis=1)):
        n.conv_transpose(x, 2, kernel, stride, padding)
    for mode, corners in (("nearest", False), ("bilinear", False), ("bilinear", True)):
        n.resize(x, tuple(np.multiply(kernel, stride).tolist()), mode, corners)
    n.slice(
        x, range(1), *(range(p[0] % s, s, step) for p, s, step in zip(padding, size, stride, strict=True)), range(3)
    )
    check(n, SPECS[dtype])
