"""The attributes, arguments and helpers that ExecuTorch's callers use."""

from types import SimpleNamespace

import pytest
import torch
from models import Net
from qdq_graphs import aten, operators, rounding, stock
from torch import nn
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, Quantizer

import edgequant as eq
from edgequant._quantize.qdq import parse

A8, A16 = eq.get_symmetric_quantization_config(), eq.get_symmetric_a16w8_quantization_config()
X = torch.linspace(-1, 1, 12).reshape(3, 4)
MODEL = Net(lambda m, x: m.second(m.first(x).sqrt().tanh()), first=nn.Sigmoid(), second=nn.Linear(4, 2))
PROGRAM = eq.trace(MODEL, (X,))


def precisions(quantizer):
    return [str(step.precision or "float") for step in quantizer.plan(PROGRAM)]


def tosa():
    return eq.TOSAQuantizer(compile_spec_or_tosa_spec="TOSA-1.0+INT+int16").set_global(A8)


def test_configs_can_be_read_and_assigned():
    quantizer = tosa()
    assert (quantizer.global_config, quantizer.io_config) == (A8, None)
    quantizer.global_config, quantizer.module_type_config = A16, {nn.Linear: A8}
    quantizer.module_name_config["first"] = None
    assert precisions(quantizer) == ["float", "a16w8", "a16w8", "a8w8"]


def test_nodes_can_be_selected_and_their_parts_follow():
    assert precisions(tosa().set_node_target(aten.sqrt.default, A16)) == ["a8w8", "a16w8", "a8w8", "a8w8"]
    assert precisions(tosa().set_operator_type(aten.linear, None).set_module_name("second", A16))[3] == "a16w8"
    assert precisions(tosa().set_node_name("linear", None).set_module_name("second", A16))[3] == "float"
    assert precisions(tosa().set_filter_function(lambda node: node.name != "tanh"))[2] == "float"
    finder = SimpleNamespace(find_nodes=lambda module: [node for node in module.graph.nodes if node.name == "tanh"])
    assert precisions(tosa().set_node_finder(A16, finder))[2] == "a16w8"
    with pytest.raises(eq.Error, match="Did you mean 'linear'"):
        precisions(tosa().set_node_name("linaer", None))
    with pytest.warns(UserWarning, match="aten.conv2d matches nothing"):
        precisions(tosa().set_operator_type(aten.conv2d, A16))


def test_the_list_of_quantizers_can_be_reordered_cut_and_added_to():
    class Own(Quantizer):
        def annotate(self, model):
            for node in model.graph.find_nodes(op="call_function", target=aten.tanh.default):
                node.meta["quantization_annotation"] = QuantizationAnnotation(
                    {}, A16.output_activation, _annotated=True
                )

        def validate(self, model):
            pass

    quantizer = eq.NeutronQuantizer(neutron_target_spec=SimpleNamespace(get_name=lambda: "imxrt700"))
    quantizer.quantizers = [each for each in reversed(quantizer.quantizers) if each.operator != "sqrt"]
    assert precisions(quantizer) == ["a8w8", "float", "a8w8", "a8w8"]
    (node,) = operators(stock(MODEL, (X,), quantizer.add_quantizer(Own())), aten.tanh.default)
    assert rounding(node).dtype == torch.int16


def test_a_config_has_arms_label_and_getters():
    config = eq.QuantizationConfig(
        A8.get_input_act_qspec(), A8.get_output_act_qspec(), A8.get_weight_qspec(), None, "a"
    )
    assert (config, config.label, config.is_qat) == (A8, "a", False)


def test_helpers_go_from_a_program_to_integer_inputs_and_outputs():
    assert eq.prepare(traced_program=PROGRAM, quantizer=eq.CadenceDefaultQuantizer())(X).shape == (3, 2)
    converted = eq.calibrate_and_quantize(PROGRAM, [(X,)], eq.EthosUQuantizer("ethos-u55-128"))
    program = torch.export.export(converted, (X,))
    taken, given = eq.quantize_input(program, 0), eq.quantize_output(program, 0)
    assert [given] == eq.extract_all_output_dequant_params(converted)
    integers = program.module(check_guards=False)(torch.ops.quantized_decomposed.quantize_per_tensor(X, *taken))
    assert torch.equal(torch.ops.quantized_decomposed.dequantize_per_tensor(integers, *given), converted(X))


def test_xnnpack_gets_a_float_bias():
    (node,) = operators(stock(MODEL.second, (X,), eq.XNNPACKQuantizer()))
    assert parse(node.args[1]) and not parse(node.args[2])


def test_subnormal_scales_and_the_implicit_tag():
    assert eq.is_tensor_subnormal(torch.tensor([0.0, 1e-42, 1e-30, -1.0])).tolist() == [True, True, False, False]
    node = torch.fx.Graph().placeholder("x")
    eq.tag_as_implicit_q_dq(node)
    assert node.meta[eq.IS_IMPLICIT_Q_DQ_TAG]
