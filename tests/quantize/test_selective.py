"""Choosing the precision of each part of a model."""

from collections import Counter, OrderedDict
from itertools import permutations

import pytest
import torch
from models import Net
from qdq_graphs import as_compiled, aten, operators, ours, rounding, steps_apart, stock, structure
from torch import nn

import edgequant as eq
from edgequant._ops import module_stack
from edgequant._quantize.qdq import parse

A8, A16 = eq.get_symmetric_quantization_config(), eq.get_symmetric_a16w8_quantization_config()
X = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))


class Block(nn.Sequential):
    pass


class SpecialLinear(nn.Linear):
    pass


def nested():
    torch.manual_seed(0)
    body = Block(OrderedDict(a=nn.Linear(8, 8), b=SpecialLinear(8, 8), act=nn.Tanh()))
    return nn.Sequential(OrderedDict(stem=nn.Linear(8, 8), body=body, head=nn.Linear(8, 3))).eval()


def tosa():
    return eq.TOSAQuantizer("TOSA-1.0+INT").set_global(A8)


def read_as(node):
    """The type in which an operator reads its input, looking past a layer that it is fused with."""
    source = node.args[0]
    return parse(source).dtype if parse(source) else read_as(source) if source.target is aten.conv2d.default else None


def test_the_most_specific_wins_in_any_order():
    calls = [
        ("set_global", None),
        ("set_module_type", Block, A16),
        ("set_module_type", nn.Linear, A8),
        ("set_module_name", "body.b", None),
    ]
    program = eq.trace(nested(), (X,))
    for order in permutations(calls):
        quantizer = eq.TOSAQuantizer("TOSA-1.0+INT")
        for setter, *given in order:
            assert getattr(quantizer, setter)(*given) is quantizer
        assert {step.module: (str(step.precision), step.reason) for step in quantizer.plan(program)} == {
            "stem": ("a8w8", "type Linear"),
            "body.a": ("a8w8", "type Linear"),
            "body.b": ("None", "name 'body.b'"),
            "body.act": ("a16w8", "type Block"),
            "head": ("a8w8", "type Linear"),
        }


def test_the_plan_is_printed_and_queried():
    quantizer = tosa().set_module_name("body.a", A8).set_module_name("body", A16).set_module_type(nn.Linear, None)
    plan = quantizer.plan(eq.trace(nested(), (X,)))
    assert [(step.operator, str(step.precision)) for step in plan["body"]] == [
        ("linear", "a8w8"),
        ("linear", "a16w8"),
        ("tanh", "a16w8"),
    ]
    assert "head linear float type Linear" in " ".join(str(plan).split())


def test_boundaries_get_explicit_conversions_as_with_overrides():
    model, quantizer = nested(), tosa().set_module_name("body", A16).set_module_name("body.b", None)
    converted = stock(model, (X,), quantizer)
    stem, a, b, act, head = operators(converted)
    assert [rounding(stem).dtype, read_as(a), rounding(a).dtype] == [torch.int8, torch.int16, torch.int16]
    assert parse(b.args[1]) is None and [rounding(act).dtype, read_as(head)] == [torch.int16, torch.int8]
    overrides = {"body": "a16w8", "body.b": None}
    assert structure(converted) == structure(as_compiled(model, (X,), quantizer.target, overrides))
    build = eq.lower(converted, X, "litert")
    assert steps_apart(build, converted, X) <= 2
    assert ["body.b" in text for text in build.report.float_operators] == [True]


def test_a_float_pool_between_quantized_layers_stays_float_when_lowered():
    model, x = nn.Sequential(nn.Conv2d(2, 3, 1), nn.MaxPool2d(2), nn.Conv2d(3, 2, 1)), torch.randn(1, 2, 4, 6)
    build = eq.lower(ours(model, (x,), tosa().set_module_name("1", None)), x)
    assert [text.split()[0] for text in build.report.float_operators] == ["max_pool"]


def test_only_inputs_and_outputs():
    converted = stock(nested(), (X,), tosa().set_module_type(nn.Module, None).set_io(A8))
    first, last = [node for node in converted.graph.nodes if eq.is_quant(node)]
    assert first.args[0].op == "placeholder"
    assert [user.op for dequantize in last.users for user in dequantize.users] == ["output"]
    assert sum(map(eq.is_dequant, converted.graph.nodes)) == 2


def test_io_outranks_the_layers_next_to_it():
    converted = stock(nn.Linear(8, 3), (X,), tosa().set_io(A16))
    types = [parse(node).dtype for node in converted.graph.nodes if eq.is_quant(node)]
    assert types == [torch.int16, torch.int8, torch.int8, torch.int16]


def test_without_set_global_only_the_chosen_modules_are_quantized():
    program = eq.trace(nested(), (X,))

    def quantized(quantizer):
        return [step.module for step in quantizer.plan(program) if step.precision]

    assert quantized(eq.XNNPACKQuantizer().set_module_name("head", A8)) == ["head"]
    assert quantized(eq.XNNPACKQuantizer().set_module_name("body", None)) == ["stem", "head"]
    assert len(quantized(eq.NeutronQuantizer().set_module_name("head", A8))) == 5


def test_float_operators_are_left_as_written():
    converted = stock(Net(lambda _, x: -x.sigmoid()), (X,), tosa().set_global(None))
    assert [node.target for node in converted.graph.nodes if node.op == "call_function"] == [
        aten.sigmoid.default,
        aten.neg.default,
    ]


def test_a_name_that_matches_nothing_is_an_error():
    with pytest.raises(eq.Error, match="Did you mean 'head'"):
        stock(nested(), (X,), tosa().set_module_name("haed", None))


@pytest.fixture(scope="module")
def mobilenet():
    torch.manual_seed(0)
    model, x = pytest.importorskip("torchvision").models.mobilenet_v3_small(), torch.randn(2, 3, 64, 64)
    return eq.trace(model, (x,)), x


def converted_mobilenet(mobilenet, quantizer):
    prepared = eq.prepare(mobilenet[0], quantizer)
    prepared(mobilenet[1])
    return eq.convert(prepared)


@pytest.mark.exhaustive
def test_mobilenet_by_type(mobilenet):
    from torchvision.ops.misc import Conv2dNormActivation

    converted = converted_mobilenet(mobilenet, tosa().set_module_type(Conv2dNormActivation, A16))
    nodes = operators(converted, aten.conv2d.default, aten.hardswish.default, aten.relu.default)
    assert Counter((node.target, read_as(node)) for node in nodes) == {
        (aten.conv2d.default, torch.int16): 34,
        (aten.hardswish.default, torch.int16): 18,
        (aten.relu.default, torch.int16): 5,
        (aten.conv2d.default, torch.int8): 18,
        (aten.hardswish.default, torch.int8): 1,
        (aten.relu.default, torch.int8): 9,
    }


def test_mobilenet_by_name(mobilenet):
    name = "features.11.block.2.avgpool"
    quantizer = tosa().set_module_name(name, None)
    assert [step.module for step in quantizer.plan(mobilenet[0]) if not step.precision] == [name]
    nodes = operators(converted_mobilenet(mobilenet, quantizer))
    assert [
        module_stack(node)[-1][0]
        for node in nodes
        if not node.meta["quantization_annotation"].input_qspec_map and parse(node.args[0])
    ] == [name]
