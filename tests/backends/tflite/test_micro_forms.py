"""Each limit of the kernels has a case that breaks it, and a form that gives torch's result within it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tosa_graphs import RELU, UNPADDED, Net

import edgequant as eq
from edgequant._backends.npu import foreseen
from edgequant._backends.tflite.legalize import legalize
from edgequant._backends.tflite.micro.kernels import kernel_warnings
from edgequant._backends.tflite.runtimes import open_litert
from edgequant._backends.tflite.writer import operator_counts, write
from edgequant._ir import validate
from edgequant._lower.placement import broken_limits
from edgequant._numerics import QParams
from edgequant._targets import load_target

MICRO = load_target("tflite-micro")
KERNELS = MICRO.kernels


def row(n, length, kernel, stride, padding=(0, 0), channels=4):
    return n.conv(n.x(1, 1, length, channels), 6, (1, kernel), (1, stride), ((0, 0), padding))


def transposed(n, *shape, order):
    return n.shared("transpose", [n.x(*shape)], lambda x: x.permute(order), permutation=order)


def extreme(n, a, b):
    return n.shared("maximum", [n.x(*a), n.x(*b)], torch.maximum)


def argmax(n):
    x = n.given(n.random.permutation(24).reshape(2, 3, 4), "int8", QParams.of(1, 0, "int8"))
    return n.node("argmax", [x], lambda x: x.argmax(1, keepdim=True), axes=(1,))


def coherent_sum(n):
    """Every product has one sign, so the sum takes more than 32 bits."""
    x = n.x(1, 1, 1, 1200, span=(2, 3))
    weight, bias = n.weights(x, (2, 1, 1, 1200))
    operands = [x, weight.holding(np.full(weight.shape, 127, "int8")), bias]
    window = {"stride": (1, 1), "dilation": (1, 1), "padding": UNPADDED, "groups": 1}
    return n.node("conv", operands, lambda x, w, b: F.linear(x, w.flatten(1), b), **window)


def clamped_transpose(n):
    x = n.x(1, 3, 4, 2)
    return n.node(
        "conv_transpose",
        [x, *n.weights(x, (3, 1, 1, 2))],
        lambda x, w, b: F.linear(x, w.flatten(1), b),
        span=(-4, 4),
        stride=(1, 1),
        padding=UNPADDED,
        clamp=RELU,
    )


def padded(n):
    widths = (1, 0), (0, 1), (1, 1), (0, 0), (2, 1)
    exact = lambda x: F.pad(x, [side for pair in widths[::-1] for side in pair], value=0.5)  # noqa: E731
    return n.shared("pad", [n.x(2, 2, 3, 2, 3)], exact, widths=widths, value=0.5)


# (limit, type, what writes the node)
BEYOND = [
    ("strided_row", "int8", lambda n: row(n, 16, 3, 2)),
    ("strided_row", "int8", lambda n: row(n, 18, 4, 4, channels=1)),
    ("strided_row", "int8", lambda n: row(n, 17, 5, 2, (2, 2))),
    ("wide_groups", "int16", lambda n: n.conv(n.x(1, 4, 4, 24), 24, (3, 3), groups=12)),
    ("wide_sum", "int16", coherent_sum),
    ("transposed_activation", "int8", clamped_transpose),
    ("transposed_activation", "int16", clamped_transpose),
    ("transposed_crop", "int8", lambda n: n.conv_transpose(n.x(1, 3, 4, 16), 3, (4, 4), (2, 2), ((1, 1), (1, 1)))),
    ("linear_rank", "int8", lambda n: n.linear(n.x(8), 3)),
    ("one_scale_linear", "int8", lambda n: n.linear(n.x(1, 5, 8), 1)),
    ("wide_linear", "int16", lambda n: n.linear(n.x(3, 8), 4, clamp=RELU)),
    ("wide_linear", "int16", lambda n: n.linear(n.x(1, 2, 3, 8), 4)),
    ("matmul_rank", "int8", lambda n: n.binary("matmul", n.x(2, 1, 2, 3, 4), n.x(1, 3, 1, 4, 5))),
    ("extreme_rank", "int16", lambda n: extreme(n, (2, 1, 2, 1, 3), (1, 3, 1, 2, 1))),
    ("extreme_of_column", "int8", lambda n: extreme(n, (1, 4, 5, 6), (1, 4, 1, 1))),
    ("transpose_rank", "int8", lambda n: transposed(n, 2, 3, 4, 2, 3, order=(3, 1, 4, 0, 2))),
    ("wide_transpose_rank", "int16", lambda n: transposed(n, 2, 3, 2, 2, 3, 2, order=(5, 3, 1, 4, 0, 2))),
    ("transposed_matrix", "int8", lambda n: transposed(n, 8, 9363, order=(1, 0))),
    ("pad_rank", "int8", padded),
    ("argmax_axis", "int8", argmax),
    ("certain_softmax", "int16", lambda n: n.softmax(n.x(3, 1), q=QParams.of(2**-15, 0, "int16"))),
    (
        "rescaled_relu6",
        "int8",
        lambda n: n.node("clamp", [n.x(40, span=(-9, 9))], lambda x: x, clamp=(0.0, 6.0), span=(-1, 9)),
    ),
    ("wide_bilinear", "int16", lambda n: n.resize(n.x(2, 3, 2, 3), (12, 4), "bilinear")),
    ("wide_bilinear", "int16", lambda n: n.resize(n.x(1, 3, 2, 3), (9, 3), "bilinear", True)),
]
WITHOUT_FORM = [
    ("conv_side", "int8", lambda n: row(n, 65536, 2, 1, channels=1)),
    ("depthwise_side", "int16", lambda n: n.conv(n.x(1, 1, 32800, 2), 2, (1, 2), groups=2)),
]
# (type, what writes the node, the file's operators)
FASTER = [
    ("int8", lambda n: n.reduce("mean", n.x(1, 5, 4, 8), (1, 2)), {"RESHAPE", "TRANSPOSE", "FULLY_CONNECTED"}),
    ("int16", lambda n: n.reduce("sum", n.x(2, 5, 8), (1,)), {"RESHAPE", "TRANSPOSE", "FULLY_CONNECTED"}),
    ("int16", lambda n: n.reduce("mean", n.x(1, 6, 16), (2,)), {"RESHAPE", "FULLY_CONNECTED"}),
    ("int8", lambda n: n.reduce("mean", n.x(3, 4, 5), (0, 2)), {"MEAN"}),
    ("int8", lambda n: n.reduce("mean", x := n.x(1, 5, 4, 8), (1, 2), q=x.q), {"AVERAGE_POOL_2D"}),
    ("int8", lambda n: n.reduce("reduce_max", n.x(1, 5, 4, 8), (2,)), {"MAX_POOL_2D"}),
    ("int8", lambda n: n.binary("mul", n.x(1, 5, 4, 8), n.x(1, 1, 1, 8)), {"BROADCAST_TO", "MUL"}),
    ("int8", lambda n: n.binary("add", n.x(1, 32, 32, 8), n.x(1, 1, 1, 8)), {"ADD"}),  # The copy would add memory.
    ("int8", lambda n: n.shared("clamp", [n.x(20)], lambda x: x, clamp=RELU), {"MAXIMUM"}),
]


def written(dtype, make):
    n = Net(dtype)
    return n, n.graph(make(n))


def broken(graph):
    limits = [limit for node in graph.nodes for limit, _ in broken_limits(node, KERNELS.limits)]
    return {name for name, limit in KERNELS.limits.items() if limit in limits}


def checked(n, graph):
    """The legal graph, once its file has given torch's result."""
    legal = legalize(graph, MICRO)
    validate(legal)
    (result,) = open_litert(write(legal), delegate=False)([n.stored[x] for x in n.inputs])
    expected = n.stored[graph.outputs[0].tensor]
    assert result.shape == expected.shape
    assert np.abs(result.astype(int) - expected).max() <= (expected.dtype != "int32")
    return legal


@pytest.mark.parametrize(("limit", "dtype", "make"), BEYOND, ids=[case[0] for case in BEYOND])
def test_a_form_keeps_within_the_limit(limit, dtype, make):
    n, graph = written(dtype, make)
    assert limit in broken(graph)
    assert not broken(checked(n, graph))


@pytest.mark.parametrize(("limit", "dtype", "make"), WITHOUT_FORM, ids=[case[0] for case in WITHOUT_FORM])
def test_a_limit_without_a_form_is_a_warning(limit, dtype, make):
    legal = legalize(written(dtype, make)[1], MICRO)
    (warning,), (place,) = kernel_warnings(legal.nodes, KERNELS), foreseen(legal, MICRO)
    assert place.reason.endswith(KERNELS.limits[limit].effect)
    assert "block.layer" in warning and KERNELS.limits[limit].source in warning


def test_every_limit_has_a_case():
    assert {case[0] for case in (*BEYOND, *WITHOUT_FORM)} == set(KERNELS.limits)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: row(n, 17, 3, 2, (1, 1)),
        lambda n: row(n, 16, 3, 2, channels=3),
        lambda n: row(n, 16, 5, 1, (2, 2)),
        lambda n: n.conv(n.x(1, 4, 4, 4), 4, (3, 3), groups=2),
        lambda n: n.conv_transpose(n.x(1, 3, 4, 17), 3, (4, 4), (2, 2), ((1, 1), (1, 1))),
        lambda n: n.linear(n.x(1, 5, 8), 2),
        lambda n: extreme(n, (1, 4, 5, 6), (1, 1, 1, 6)),
        lambda n: transposed(n, 8, 9362, order=(1, 0)),
    ],
)
def test_what_the_kernels_get_right_is_left_alone(make):
    _, graph = written("int8", make)
    assert legalize(graph, MICRO).nodes == graph.nodes


def test_a_padded_strided_row_is_copied_once():
    legal = checked(*written("int8", lambda n: row(n, 16, 3, 2, (1, 1))))
    assert [(node.kind, node.output.shape[2]) for node in legal.nodes] == [("pad", 17), ("conv", 8)]


@pytest.mark.parametrize(("dtype", "make", "operators"), FASTER)
def test_forms_that_reach_a_tuned_kernel(dtype, make, operators):
    assert set(operator_counts(write(checked(*written(dtype, make))))) == operators


def test_a_mean_of_the_largest_tensor_is_taken_in_parts():
    legal = checked(*written("int8", lambda n: n.reduce("mean", n.x(1, 16, 16, 20), (1, 2))))
    assert max(node.output.nbytes for node in legal.nodes) <= 16 * 16 * 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('kernels.limits.strided_row.form = "exact_rows"', "Did you mean 'exact_row'"),
        ("kernels.limits.pad_rank.most.rnak = 5", "Did you mean 'rank'"),
        ('kernels.slow.sum.operators = ["maen"]', "Did you mean 'mean'"),
        ('kernels.buffers.windows.builds = ["helum"]', "Did you mean 'helium'"),
        ("kernels.buffers.windows.size.multiple = 0", "multiple of 1 or more"),
        ('cpu = "tflite_micro"', "Did you mean 'tflite-micro'"),
    ],
)
def test_a_mistake_in_a_target_file(tmp_path, line, message):
    (tmp_path / "mine.toml").write_text(f'extends = "tflite-micro"\n{line}')
    with pytest.raises(eq.Error, match=message):
        eq.compile(torch.nn.Linear(2, 2), torch.randn(4, 2), tmp_path / "mine.toml")
