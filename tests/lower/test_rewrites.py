"""Each rewrite of lowering: the nodes that it leaves, and that they give the same result."""

import numpy as np
import pytest
from integer_graphs import UNPADDED, assert_same, conv, graph_of, kinds, stored, value, weighted
from models import Net
from qdq_graphs import as_compiled
from torch import nn, randint, randn, uint8

from edgequant._ir import rewrite
from edgequant._lower import integer_graph
from edgequant._lower.integers import compute_in_int32
from edgequant._lower.layout import assign_layout
from edgequant._lower.rank import reduce_rank
from edgequant._lower.rewrites import REWRITES
from edgequant._lower.simplify import simplify, tidy_moves
from edgequant._numerics import QParams
from edgequant._targets import load_target

IMAGE, ROWS, MASK = value(1, 8, 8, 4), value(4, 6), value(4, 6, dtype="bool")


def masked(b, x):
    return b.add("select", [stored(4, 6, dtype="bool"), b.constant([[-128]], "int8", x.q), x], x.like())


SIMPLIFIED = {
    "reshapes": (lambda b, x: b.reshape(b.reshape(x, (24,)), (3, 8)), ROWS, "reshape"),
    "padding": (lambda b, x: conv(b, b.pad(x, {2: (1, 0), 3: (0, 1)}), (2, 8, 2, 2), (1, 2, 8, 4)), IMAGE, "conv"),
    "idle clamp": (lambda b, x: b.add("add", [b.add("clamp", [x], x.like(), clamp=(-9, 9)), x], x.like()), ROWS, "add"),
    "clamp": (lambda b, x: b.add("clamp", [x], x.like(), clamp=(-1, 9)), ROWS, "clamp"),
    "gather": (
        lambda b, x: b.add("gather", [x, b.constant([1, 3, 5], "int32")], x.like((4, 3)), axis=1),
        ROWS,
        "slice",
    ),
    "and": (lambda b, x: b.add("logical_and", [b.constant([[1]], "bool"), x], x.like()), MASK, ""),
    "broadcast": (
        lambda b, x: b.add("mul", [b.add("broadcast", [x], ROWS.like()), stored(4, 6)], ROWS.like()),
        value(1, 6),
        "mul",
    ),
    "mask": (masked, ROWS, "minimum"),
    "flatten": (lambda b, x: weighted(b, "linear", b.reshape(x, (1, 256)), (3, 256), (1, 3)), IMAGE, "linear"),
}


@pytest.mark.parametrize("name", SIMPLIFIED)
def test_idle_work_is_removed(name):
    write, x, expected = SIMPLIFIED[name]
    before = graph_of(write, x)
    after = simplify(before)
    assert kinds(after) == expected
    assert_same(*(assign_layout(graph, free_ports=False) for graph in (before, after)), steps=0)


def test_slices_merge():
    before = graph_of(lambda b, x: b.slice(b.slice(x, {1: range(1, 6, 2)}), {0: range(1, 3), 1: range(1, 3)}), ROWS)
    after = tidy_moves(before)
    assert kinds(after) == "slice"
    assert_same(before, after, steps=0)


def test_an_output_that_is_an_input_gets_a_node():
    assert kinds(tidy_moves(graph_of(lambda _, x: x, ROWS))) == "reshape"


RULES = REWRITES | {"compute_in_int32": compute_in_int32, "reduce_rank": reduce_rank}
REWRITTEN = [
    ("mean_as_pool", lambda b, x: b.add("mean", [x], x.like((1, 1, 1, 4)), axes=(1, 2)), IMAGE, "avg_pool"),
    (
        "mean_in_one_row",
        lambda b, x: b.add("mean", [x], x.like((1, 8, 8, 1)), axes=(3,)),
        IMAGE,
        "reshape mean reshape",
    ),
    (
        "abs_as_sum",
        lambda b, x: b.add("abs", [x], x.like(qparams=QParams.of(0.6 * x.q.scale, -128, "int8")), function=np.abs),
        ROWS,
        "mul mul add",
    ),
    (
        "large_depthwise_as_groups",
        lambda b, x: conv(b, x, (12, 7, 7, 1), (1, 2, 2, 12), groups=12),
        value(1, 8, 8, 12),
        "conv",
    ),
    (
        "pool_as_conv",
        lambda b, x: b.add("avg_pool", [x], x.like((1, 4, 2, 4)), kernel=(2, 3), stride=(2, 3), padding=UNPADDED),
        IMAGE,
        "conv",
    ),
    (
        "fold_pixels",
        lambda b, x: conv(b, x, (9, 3, 3, 4), (1, 4, 4, 9), (2, 2), ((1, 1), (1, 1))),
        IMAGE,
        "reshape conv",
    ),
    (
        "pair_pixels",
        lambda b, x: conv(b, x, (40, 1, 1, 24), (1, 15, 16, 40)),
        value(1, 15, 16, 24),
        "reshape conv reshape",
    ),
    (
        "split_few_groups",
        lambda b, x: conv(b, x, (6, 1, 1, 2), (1, 8, 8, 6), groups=2),
        IMAGE,
        "slice conv " * 2 + "concat",
    ),
    (
        "split_strided_groups",
        lambda b, x: conv(b, x, (6, 1, 1, 2), (1, 2, 2, 6), (4, 4), groups=2),
        IMAGE,
        "slice conv " * 2 + "concat",
    ),
    (
        "interleave_in_two",
        lambda b, x: b.transpose(x, (0, 2, 1)),
        value(16, 2, 20),
        "transpose reshape transpose reshape",
    ),
    ("concat_in_tens", lambda b, x: b.concat([x, *[stored(4, 1)] * 11], 1), ROWS, "concat concat concat"),
    ("concat_in_fives", lambda b, x: b.concat([x] * 6, 1), ROWS, "concat concat"),
    (
        "resize_batch_as_channels",
        lambda b, x: b.add("resize", [x], x.like((2, 6, 8, 5)), mode="nearest", align_corners=False),
        value(2, 3, 4, 5),
        "reshape transpose reshape resize reshape transpose reshape",
    ),
    ("compute_in_int32", lambda b, x: b.add("mul", [x, x], x.like()), value(9, dtype="uint8"), "cast cast mul cast"),
    (
        "reduce_rank",
        lambda b, x: b.add("add", [x, stored(2, 3, 1, 1, 4)], x.like()),
        value(2, 3, 2, 2, 4),
        "reshape add reshape",
    ),
    ("reduce_rank", lambda b, x: b.transpose(x, (3, 4, 0, 1, 2)), value(2, 3, 2, 2, 4), "reshape transpose reshape"),
]


@pytest.mark.parametrize(("rule", "write", "x", "expected"), REWRITTEN, ids=[row[0] for row in REWRITTEN])
def test_a_rule_keeps_the_result(rule, write, x, expected):
    before = graph_of(write, x)
    after = rewrite(before, RULES[rule])
    assert kinds(after) == expected
    assert_same(before, after)


def test_every_rule_that_a_target_can_name_is_tried():
    assert {row[0] for row in REWRITTEN} == set(RULES)


@pytest.mark.parametrize(
    ("free_ports", "expected"), [(True, "conv add conv"), (False, "transpose conv add conv transpose")]
)
def test_layout_transposes_at_the_edges_alone(free_ports, expected):
    def write(b, x):
        y = conv(b, x, (8, 8, 1, 1), x.shape)
        return conv(b, b.add("add", [y, stored(*x.shape)], x.like()), (8, 8, 1, 1), x.shape)

    assert kinds(assign_layout(graph_of(write, IMAGE), free_ports=free_ports)) == expected


def test_lowering_runs_its_passes_and_the_targets():
    def run(m, x, counts):
        y = m.conv(nn.functional.pad(x, (1, 1))).relu().mean((2, 3), keepdim=True)
        return y, (counts * counts)[1:][1:]

    target, inputs = load_target("ethos-u55-128"), (randn(1, 3, 4, 4), randint(9, (4, 2, 2, 2, 2), dtype=uint8))
    module = as_compiled(Net(run, conv=nn.Conv2d(3, 4, 3)), inputs, target)
    graph = integer_graph(module, ["x", "counts"], ["y", "z"], target, "integer", "auto")
    working = [node for node in graph.nodes if node.kind != "reshape"]
    assert [node.kind for node in working] == ["conv", "avg_pool", "cast", "cast", "mul", "cast", "slice"]
    assert all(node.output.rank <= 4 for node in working)
