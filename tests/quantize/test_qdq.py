import operator
import re
import subprocess
import sys

import pytest
import torch
from torch import fx, nn

import edgequant as eq
from edgequant._quantize.qdq import parse

D, AO = torch.ops.quantized_decomposed, torch.ops.torchao
INT8 = (-128, 127, torch.int8)
QUESTIONS = ("quant", "dequant", "qparam", "per_tensor", "per_channel", "per_channel_group", "per_token")
QUESTIONS += ("affine_qdq", "dynamic_qdq")


def answers(node):
    return {question for question in QUESTIONS if getattr(eq.qdq, f"is_{question}")(node)}


class Traced(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, shape, dialect="aten", dynamic=()):
    shapes = {"x": dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)} if dynamic else None
    program = torch.export.export(Traced(function), (torch.randn(shape),), dynamic_shapes=shapes)
    if dialect == "edge":
        exir = pytest.importorskip("executorch.exir")
        program = exir.to_edge(program, compile_config=exir.EdgeCompileConfig(_check_ir_validity=False))
        program = program.exported_program()
    return program.graph


def pair(graph):
    (quantize,) = filter(eq.qdq.is_quant, graph.nodes)
    (dequantize,) = filter(eq.qdq.is_dequant, graph.nodes)
    return quantize, dequantize


def round_trip(name, *args, tail=()):
    return lambda x: getattr(D, f"dequantize_{name}")(getattr(D, f"quantize_{name}")(x, *args), *args, *tail)


def chosen_per_tensor(x):
    return round_trip("per_tensor", *D.choose_qparams.tensor(x, -128, 127, 1e-6, torch.int8), *INT8)(x)


def chosen_per_token(x):
    qparams = D.choose_qparams_per_token_asymmetric(x, torch.int8)
    return round_trip("per_token", *qparams, *INT8, tail=(torch.float32,))(x)


def affine(block, scales, dtype=torch.int8, limits=()):
    args = (block, torch.rand(scales) + 0.1, torch.zeros(scales, dtype=torch.int32), dtype, *limits)
    return lambda x: AO.dequantize_affine(AO.quantize_affine(x, *args), *args)


def chosen_affine(x):
    block = [1] * (x.dim() - 1) + [x.shape[-1]]
    args = (block, *AO.choose_qparams_affine(x, "ASYMMETRIC", block, torch.int8), torch.int8)
    return AO.dequantize_affine(AO.quantize_affine(x, *args), *args)


def qparams(*shape):
    return torch.rand(shape) + 0.1, torch.zeros(shape, dtype=torch.int64)


GROUPED = {"per_channel", "per_channel_group"}
FORMS = {
    "tensor": (round_trip("per_tensor", 0.1, 3, *INT8), (4, 8), {"per_tensor"}),
    "dynamic": (chosen_per_tensor, (4, 8), {"per_tensor", "dynamic_qdq"}),
    "channel": (round_trip("per_channel", *qparams(8), 1, *INT8), (4, 8), {"per_channel"}),
    "group": (round_trip("per_channel_group", *qparams(4, 2), *INT8, 4, tail=(torch.float32,)), (4, 8), GROUPED),
    "token": (chosen_per_token, (4, 8), {"per_token", "dynamic_qdq"}),
    "affine tensor": (affine([4, 8], ()), (4, 8), {"affine_qdq", "per_tensor"}),
    "affine filters": (affine([1, 3, 2, 2], (4,)), (4, 3, 2, 2), {"affine_qdq", "per_channel"}),
    "affine group": (affine([1, 4], (4, 2)), (4, 8), {"affine_qdq", *GROUPED}),
    "affine rows": (affine([1, 8], (4,)), (4, 8), {"affine_qdq", "per_token", *GROUPED}),
    "affine tiles": (affine([2, 4], (2, 2)), (4, 8), {"affine_qdq"}),
    "affine token": (chosen_affine, (1, 4, 8), {"affine_qdq", "per_token", "dynamic_qdq"}),
}


@pytest.mark.parametrize("dialect", ["aten", "edge"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_recognized_and_nothing_else_is(form, dialect):
    function, shape, expected = FORMS[form]
    graph = exported(function, shape, dialect)
    quantize, dequantize = pair(graph)
    assert answers(quantize) == {"quant", *expected}
    assert answers(dequantize) == {"dequant", *expected}
    others = [answers(node) for node in graph.nodes if node not in (quantize, dequantize) and answers(node)]
    assert others == ([{"qparam"}] if "dynamic_qdq" in expected else [])


@pytest.mark.parametrize("form", [form for form in FORMS if form not in ("affine tensor", "affine filters")])
def test_answers_agree_with_executorch(form):
    theirs = pytest.importorskip("executorch.backends.xnnpack.utils.quant_utils")
    for node in exported(*FORMS[form][:2], "edge").nodes:
        assert answers(node) == {question for question in QUESTIONS if getattr(theirs, f"is_{question}")(node)}
        extract = "extract_qdq_affine_op_args_for_decomposed_ops"
        assert getattr(eq.qdq, extract)(node) == getattr(theirs, extract)(node)


@pytest.mark.parametrize(("shape", "dynamic"), [((4, 8), [0]), ((4, 8), [1]), ((2, 4, 8), [0, 1, 2])])
def test_symbolic_shapes_are_read_without_new_guards(shape, dynamic):
    nodes = pair(exported(chosen_affine, shape, dynamic=dynamic))
    guards = nodes[0].meta["val"].fake_mode.shape_env.guards
    before = len(guards)
    for node in nodes:
        assert answers(node) - {"quant", "dequant"} == {"affine_qdq", "per_token", "dynamic_qdq"}
    assert len(guards) == before


def test_operators_are_matched_by_identity():
    def quantize_per_tensor(x):
        return x

    graph = fx.Graph()
    x = graph.placeholder("quantize_per_tensor")
    for node in (x, graph.call_function(quantize_per_tensor, (x,)), graph.call_method("dequantize", (x,))):
        assert answers(node) == set()
    assert answers(graph.call_function(torch.ops.aten.quantize_per_tensor.default, (x, 0.1, 0, torch.qint8))) == set()


def test_keyword_arguments_are_read():
    graph = fx.Graph()
    x, scales = graph.placeholder("x"), graph.placeholder("scales")
    keywords = {"dtype": torch.int8, "quant_max": 7, "quant_min": -8, "axis": 1, "zero_points": None}
    qdq = parse(graph.call_function(D.dequantize_per_channel.default, (x, scales), keywords))
    assert (qdq.input, qdq.scale, qdq.zero_point, qdq.qmin, qdq.qmax, qdq.axis) == (x, scales, None, -8, 7, 1)


def test_affine_nodes_without_recorded_shapes_as_convert_pt2e_leaves_them():
    root = nn.Module()
    root.weight, root.scale, root.too_few = torch.randn(4, 8), torch.rand(4), torch.rand(3)
    graph = fx.GraphModule(root, fx.Graph()).graph
    graph.owning_module = root
    weight = graph.get_attr("weight")
    args = ([1, 8], graph.get_attr("scale"), None, torch.int8)
    dequantize = graph.call_function(
        AO.dequantize_affine, (graph.call_function(AO.quantize_affine, (weight, *args)), *args)
    )
    assert (parse(dequantize).granularity, parse(dequantize).axis) == ("channel", 0)
    misfit = graph.call_function(AO.quantize_affine, (weight, [1, 8], graph.get_attr("too_few"), None, torch.int8))
    assert answers(misfit) == {"quant", "affine_qdq"}


def test_parameters_unpacked_from_another_operator_are_not_dynamic():
    graph = fx.Graph()
    x = graph.placeholder("x")
    both = graph.call_function(torch.ops.aten.aminmax.default, (x,))
    parts = [graph.call_function(operator.getitem, (both, index)) for index in (0, 1)]
    assert answers(graph.call_function(D.quantize_per_tensor.tensor, (x, *parts, *INT8))) == {"quant", "per_tensor"}


def test_extracted_arguments_make_the_decomposed_operator_give_the_same_integers():
    x, (scale, zero_point) = torch.randn(4, 8), qparams(4, 2)
    graph = fx.Graph()
    values = {graph.placeholder(f"input{index}"): value for index, value in enumerate((x, scale, zero_point))}
    nodes = list(values)
    node = graph.call_function(AO.quantize_affine.default, (nodes[0], [1, 4], *nodes[1:], torch.int8, -8, 7))
    args = eq.qdq.extract_qdq_affine_op_args_for_decomposed_ops(node)
    expected = AO.quantize_affine(x, [1, 4], scale, zero_point, torch.int8, -8, 7)
    assert torch.equal(D.quantize_per_channel_group(*(values.get(arg, arg) for arg in args[:7])), expected)


def test_extraction_fills_in_the_range_and_declines_other_types():
    extract = eq.qdq.extract_qdq_affine_op_args_for_decomposed_ops
    assert extract(pair(exported(affine([1, 4], (4, 2), limits=(None, 100)), (4, 8)))[0])[3:7] == [
        -128,
        100,
        torch.int8,
        4,
    ]
    assert extract(pair(exported(affine([1, 4], (4, 2), torch.uint8), (4, 8)))[0]) == (None, None)


def test_the_implicit_tag_is_the_one_executorch_reads():
    tagged, plain = pair(exported(*FORMS["tensor"][:2]))
    eq.qdq.tag_as_implicit_q_dq(tagged)
    assert eq.qdq.is_tagged_as_implicit_q_dq(tagged)
    assert not eq.qdq.is_tagged_as_implicit_q_dq(plain)
    assert pytest.importorskip("executorch.backends.xnnpack.utils.quant_utils").is_tagged_as_implicit_q_dq(tagged)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), 0.0, -0.5, 1e-39, 1e39])
def test_a_bad_scale_is_reported_with_its_value_and_index(bad):
    scales = torch.rand(2, 3, dtype=torch.float64) + 0.1
    eq.qdq.validate_quant_scales(scales)
    scales[1, 2] = bad
    for given, index in ((scales, "(1, 2)"), (bad, "(0,)"), (scales[1, 2], "(0,)")):
        with pytest.raises(ValueError, match=re.escape(f"{bad} at index: {index}")) as caught:
            eq.qdq.validate_quant_scales(given)
        assert isinstance(caught.value, eq.Error)


def test_a_scale_must_be_normal_in_its_own_type():
    eq.qdq.validate_quant_scales(torch.finfo(torch.float32).smallest_normal)
    eq.qdq.validate_quant_scales(torch.tensor([1e-6]))
    with pytest.raises(ValueError, match="normal"):
        eq.qdq.validate_quant_scales(torch.tensor([1e-6]).half())


@pytest.mark.parametrize(
    ("dtype", "is_4bit", "low", "high"),
    [
        (torch.int8, False, -128, 127),
        (torch.uint8, False, 0, 255),
        (torch.int16, False, -32768, 32767),
        (torch.int8, True, 0, 15),
        (torch.uint8, True, 0, 15),
        (torch.int32, False, 0, 0),
    ],
)
def test_zero_points_are_integers_within_their_type(dtype, is_4bit, low, high):
    eq.qdq.validate_quant_zeropoints(torch.tensor([low, high], dtype=dtype), dtype, is_4bit)
    for bad in (low - 1, high + 1, 0.5, float("nan")):
        for given, index in ((torch.tensor([low, bad]), "(1,)"), (bad, "(0,)")):
            with pytest.raises(ValueError, match=re.escape(f"{bad} at index: {index}")):
                eq.qdq.validate_quant_zeropoints(given, dtype, is_4bit)


def test_a_float_type_has_no_zero_point():
    with pytest.raises(ValueError, match="Unsupported dtype"):
        eq.qdq.validate_quant_zeropoints(0, torch.float32, False)


@pytest.mark.exhaustive
def test_the_names_are_at_the_top_level_and_need_no_executorch():
    script = (
        "import sys; sys.modules['executorch'] = None; import edgequant as eq;"
        "assert all(getattr(eq, name) is getattr(eq.qdq, name) for name in eq.qdq.__all__);"
        "eq.QuantizedInputWrapper; print(eq.get_config_method_name())"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stdout.strip() == "forward_input0_scale", result.stderr
