from dataclasses import asdict

import npu_limits as n
import pytest

import edgequant as eq
from edgequant._backends.ethos_u.backend import refusals
from edgequant._backends.ethos_u.vela import compile_with_vela
from edgequant._backends.tflite.writer import write
from edgequant._ir import Graph, Port, validate
from edgequant._lower.placement import MEASURES, check_limits, operator_name, partition, why_on_cpu
from edgequant._targets import builtin_targets, load_target

ETHOS_U = ("ethos-u55-128", pytest.param("ethos-u65-256", marks=pytest.mark.exhaustive), "ethos-u85-256")


@pytest.fixture(scope="module")
def cases():
    return n.side_by_side(n.cases())


@pytest.mark.parametrize("name", ETHOS_U)
def test_the_prediction_is_what_vela_does(cases, name):
    target, source = load_target(name), write(cases)
    refused = refusals(cases, source, compile_with_vela(source, ".tflite", **asdict(target.vela)))
    wrong = [
        (node, refused.get(node), reason)
        for node in cases.nodes
        if bool(reason := why_on_cpu(node, target.npu)) != (node in refused)
    ]
    assert not wrong


@pytest.mark.parametrize("name", ETHOS_U)
def test_the_cases_lie_on_both_sides_of_every_limit(cases, name):
    for operator, limits in load_target(name).npu.operators.items():
        for key in (*limits.most, *limits.among):
            values = {MEASURES[key].of(node) for node in cases.nodes if operator_name(node) == operator} - {None}
            holds = {
                value <= limits.most[key] if key in limits.most else value in limits.among[key] for value in values
            }
            assert holds == {True, False}, (operator, key)


@pytest.mark.parametrize(
    ("inside", "outside", "reason"),
    [
        (n.conv(n.x(1, 1, 1, 65528), (1, 1)), n.conv(n.x(1, 1, 1, 65529), (1, 1)), "65,536, and the limit is 65,535"),
        (n.conv(n.x(1, 1, 4096, 1), (1, 4096)), n.conv(n.x(1, 1, 4097, 1), (1, 4097)), "side is 4,097"),
        (n.conv(n.x(1, 4, 4, 4), groups=4), n.conv(n.x(1, 4, 4, 4), groups=4, outputs=8), "multiplier is 2"),
        (n.conv(n.x(1, 4, 4, 4)), n.conv(n.x(1, 4, 4, 4), groups=2), "no grouped_conv"),
        (n.conv(n.x(1, 4, 4, 4)), n.conv(n.x(1, 4, 4, 4, dtype="int16")), "of int16"),
        (*(n.conv_transpose(n.x(1, 2, 2, 1), (3, 3), (s, s)) for s in (2, 3)), "stride is 3, and the limit is 2"),
        (*(n.node("softmax", [n.x(1, c)], axis=1) for c in (2040, 2041)), "2,041, and the limit is 2,040"),
        (*(n.node("softmax", [n.x(r, 2)], axis=1) for r in (4096, 4097)), "4,097, and the limit is 4,096"),
        (*(n.node("softmax", [n.x(r, 1024)], axis=1) for r in (512, 513)), "limit is 524,288"),
        (*(n.resize("nearest", (2, 2), (4, w)) for w in (16, 6)), "is 3, and must be 1, 2, 4 or 8"),
        (*(n.node("add", [n.x(4, w), n.x(1, 5)], (4, 5)) for w in (5, 1)), "broadcast is 2"),
        (n.stepped(1, 1), n.stepped(1, 2), "step is 2"),
    ],
)
def test_neutrons_limits(inside, outside, reason):
    npu = load_target("neutron").npu
    assert why_on_cpu(inside, npu) is None
    assert reason in why_on_cpu(outside, npu)


def graph_of(source, *nodes):
    ports = [Port(name, t, t.shape, tuple(range(t.rank))) for name, t in (("x", source), ("y", nodes[-1].output))]
    return Graph(tuple(ports[:1]), tuple(ports[1:]), nodes)


def test_parallel_branches_share_their_stages():
    source = n.x(4)
    first = n.node("add", [source, source])
    left = n.node("cast", [first.output])
    after_left = n.node("mul", [left.output, first.output])
    right = n.node("cast", [first.output])
    last = n.node("add", [after_left.output, right.output])
    stages = partition(graph_of(source, first, left, after_left, right, last), {left, right})
    assert [stage.graph.nodes for stage in stages] == [(first,), (left, right), (after_left, last)]
    assert [stage.on_npu for stage in stages] == [True, False, True]
    assert len({port.name for port in stages[2].graph.inputs}) == 3
    for stage in stages:
        validate(stage.graph)


def test_a_reshape_alone_is_no_partition():
    source = n.x(4)
    before = n.node("cast", [source])
    reshape = n.node("reshape", [before.output], (2, 2))
    after = n.node("cast", [reshape.output])
    assert [stage.on_npu for stage in partition(graph_of(source, before, reshape, after), {before, after})] == [False]


def test_a_target_file_can_change_a_limit(tmp_path):
    def target(line):
        (tmp_path / "mine.toml").write_text(f'extends = "neutron"\n[npu.operators]\n{line}')
        return load_target(tmp_path / "mine.toml")

    conv = n.conv(n.x(1, 4, 4, 4))
    assert "limit is 2" in why_on_cpu(conv, target("conv.most.kernel = 2").npu)
    with pytest.raises(eq.Error, match="Did you mean 'kernel'"):
        check_limits(target("conv.most.kernal = 2"))
    with pytest.raises(eq.Error, match="Did you mean 'conv'"):
        check_limits(target("cnov = {}"))
    with pytest.raises(eq.Error, match="which has none"):
        why_on_cpu(conv, target("conv.most.step = 2").npu)
    for builtin in builtin_targets():
        check_limits(builtin)
