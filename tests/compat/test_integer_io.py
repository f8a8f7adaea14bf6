import copy
import re

import pytest
import torch
from torch import fx, nn

import edgequant as eq
import edgequant.qdq  # Registers the operators.

D = torch.ops.quantized_decomposed
A, B, OUT = (0.02, 3, -128, 127, torch.int8), (0.03, 120, 0, 255, torch.uint8), (0.001, -7, -32768, 32767, torch.int16)


def snap(x, args):
    return D.dequantize_per_tensor.default(D.quantize_per_tensor.default(x, *args), *args)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def samples(batch=2):
    return torch.randn(batch, 4, 6), torch.randn(batch, 4, 6)


def graph(function, **options):
    return torch.export.export(Model(function), samples(), **options).module()


def added(x, y):
    return snap(snap(x, A) + snap(y, B), OUT)


@pytest.fixture(scope="module")
def adder():
    return graph(added)


def test_shapes_and_parameters_are_keyed_by_position_in_the_model(adder):
    assert eq.extract_input_shapes_from_graph(adder) == {0: (2, 4, 6), 1: (2, 4, 6)}
    assert eq.extract_input_quant_params_from_graph(adder, ["y"]) == {1: B}
    assert eq.extract_input_quant_params_from_graph(adder, ["y", "x"]) == {0: A, 1: B}
    assert eq.extract_input_quant_params_from_graph(adder, []) == {}
    assert eq.extract_output_dequant_params(adder) == OUT


MOVERS = {
    "permute": lambda x: x.permute(0, 2, 1),
    "chain": lambda x: x.transpose(1, 2).contiguous().flatten(1).unsqueeze(0)[:, :, 8:].to(torch.float32),
    "parts": lambda x: torch.cat(x.chunk(2, 1)[::-1], 2),
    "dropout": lambda x: nn.functional.dropout(x, training=False),
}


@pytest.mark.parametrize("form", ["aten", "edge", "symbolic"])
@pytest.mark.parametrize("mover", MOVERS)
def test_the_search_passes_through_data_movers(mover, form):
    def function(x, y):
        return y.exp(), MOVERS[mover](snap(snap(MOVERS[mover](x), A).relu().reshape(2, 4, -1), OUT))

    module = graph(function)
    if form == "edge":
        exir = pytest.importorskip("executorch.exir")
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        module = exir.to_edge(torch.export.export(module, samples()), compile_config=config).exported_program().module()
    elif form == "symbolic":
        module = fx.symbolic_trace(Model(function))
    assert eq.extract_quant_params_through_permute(module) == {0: A}
    assert eq.extract_input_quant_params_from_graph(module, ["x"]) == {0: A}
    assert eq.extract_output_dequant_params(module, 1) == OUT
    assert eq.extract_output_dequant_params_through_permute(module, 1) == OUT


@pytest.mark.parametrize("change", [torch.relu, lambda x: x.to(torch.int32).to(torch.float32), nn.functional.dropout])
def test_the_search_stops_where_values_change(change):
    module = graph(lambda x, y: change(snap(change(x), A)))
    assert eq.extract_quant_params_through_permute(module) == {}
    with pytest.raises(ValueError, match="Could not find quantization parameters for input 'x'"):
        eq.extract_input_quant_params_from_graph(module, ["x"])
    with pytest.raises(ValueError, match="behind output 0"):
        eq.extract_output_dequant_params(module)


def test_an_input_that_only_lends_its_shape_has_no_parameters():
    assert eq.extract_quant_params_through_permute(graph(lambda x, y: snap(x.view_as(y), A))) == {0: A}


def test_a_quantize_is_never_taken_for_a_dequantize():
    module = graph(lambda x, y: D.quantize_per_tensor.default(x, *A))
    with pytest.raises(eq.Error, match="behind output 0"):
        eq.extract_output_dequant_params(module)
    integers = tuple(x.to(torch.int8) for x in samples())
    module = torch.export.export(Model(lambda x, y: D.dequantize_per_tensor.default(x.mT, *A)), integers).module()
    assert eq.extract_quant_params_through_permute(module) == {}


def test_parts_that_disagree_are_an_error():
    module = graph(lambda x, y: torch.cat([snap(x[:1], A), snap(x[1:], B)]))
    with pytest.raises(eq.Error, match="Input 'x' has parts with different"):
        eq.extract_input_quant_params_from_graph(module, ["x"])
    with pytest.raises(eq.Error, match="Output 0 has parts with different"):
        eq.extract_output_dequant_params(module)
    with pytest.raises(eq.Error, match="behind output 0"):
        eq.extract_output_dequant_params(graph(lambda x, y: torch.cat([snap(x, A), y])))


def test_a_part_of_an_input_may_be_named():
    module = graph(lambda x, y: snap(y.permute(2, 1, 0), B))
    assert eq.extract_input_quant_params_from_graph(module, ["permute"]) == {1: B}


def test_parameters_held_as_constant_tensors_are_read():
    scale, zero_point = torch.tensor(0.25), torch.tensor(3)
    module = graph(lambda x, y: D.quantize_per_tensor.tensor(x, scale, zero_point, *A[2:]))
    assert eq.extract_quant_params_through_permute(module) == {0: (0.25, *A[1:])}


@pytest.mark.parametrize("input_args", [["y"], {1: B}, {1: ["y"]}])
def test_wrapped_inputs_reproduce_the_model(adder, input_args):
    x, y = samples()
    assert torch.equal(eq.QuantizedInputWrapper(adder, input_args)(x, D.quantize_per_tensor(y, *B)), adder(x, y))


def test_without_parameters_inputs_pass_through(adder):
    inputs = samples()
    assert torch.equal(eq.QuantizedInputWrapper(adder)(*inputs), adder(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_both_wrappers_export_with_matching_pairs_at_the_edges(adder, strict):
    x, y = samples()
    integers = D.quantize_per_tensor(x, *A), D.quantize_per_tensor(y, *B)
    wrapped = eq.QuantizedOutputWrapper(eq.QuantizedInputWrapper(adder, ["x", "y"], {0: snap(x, A)}), OUT)
    module = torch.export.export(wrapped, integers, strict=strict).module()
    assert torch.equal(D.dequantize_per_tensor(module(*integers), *OUT), adder(x, y))
    pairs = [(node.args[0], node) for node in module.graph.nodes if eq.is_quant(node) and eq.is_dequant(node.args[0])]
    assert {quantize.args[1:] for dequantize, quantize in pairs if dequantize.args[1:] == quantize.args[1:]} == {
        A,
        B,
        OUT,
    }


def test_the_wrappers_nest_in_either_order(adder):
    x, y = samples()
    wrapped = eq.QuantizedInputWrapper(eq.QuantizedOutputWrapper(adder, OUT), ["x"])
    assert torch.equal(wrapped(D.quantize_per_tensor(x, *A), y), D.quantize_per_tensor(adder(x, y), *OUT))


def test_only_fixed_sizes_are_checked():
    batch = {0: torch.export.Dim("batch")}
    module = graph(added, dynamic_shapes={"x": batch, "y": batch})
    wrapped = copy.deepcopy(eq.QuantizedInputWrapper(module, ["x"]))
    x, y = samples(5)
    assert torch.equal(wrapped(D.quantize_per_tensor(x, *A), y), module(x, y))
    with pytest.raises(ValueError, match=re.escape("input 0: expected (None, 4, 6), got (5, 4, 3)")):
        wrapped(D.quantize_per_tensor(x[..., :3], *A), y)
    with pytest.raises(eq.Error, match="Quantize it first"):
        wrapped(x, y)


def test_a_miss_of_the_expected_floats_reports_the_largest_and_mean_difference(adder):
    x, y = samples()
    integers, difference = D.quantize_per_tensor(x, *A), (snap(x, A) - x).abs()
    eq.QuantizedInputWrapper(adder, ["x"], {0: x}, atol=2 * difference.max().item())(integers, y)
    with pytest.raises(ValueError, match="differs from expected") as caught:
        eq.QuantizedInputWrapper(adder, ["x"], {0: x})(integers, y)
    reported = [float(number) for number in re.findall(r"abs_diff=([\d.e-]+\d)", str(caught.value))]
    assert reported == pytest.approx([difference.max().item(), difference.mean().item()], rel=1e-4)


def test_nested_arguments_and_results_are_counted_flat():
    x, y = samples()
    model = Model(lambda pair, y: {"float": pair[0] + y, "integer": snap(pair[1], A)})
    module = torch.export.export(model, ((y.clone(), x), y)).module()
    wrapped = eq.QuantizedOutputWrapper(eq.QuantizedInputWrapper(module, ["x_1"]), [None, A])
    integers = D.quantize_per_tensor(x, *A)
    result = wrapped((y, integers), y)
    assert torch.equal(result["integer"], integers)
    assert torch.equal(result["float"], y + y)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: eq.QuantizedInputWrapper(m, ["xx"]), "input 'xx'.*Did you mean 'x'"),
        (lambda m: eq.QuantizedInputWrapper(m, ["add"]), "not an input"),
        (lambda m: eq.QuantizedInputWrapper(m, "x"), "Give a list"),
        (lambda m: eq.QuantizedInputWrapper(m, {2: A}), "no input at index 2"),
        (lambda m: eq.QuantizedInputWrapper(m, {-1: A}), "no input at index -1"),
        (lambda m: eq.QuantizedInputWrapper(m, ["x"], {5: torch.randn(1)}), "no input at index 5"),
        (lambda m: eq.QuantizedInputWrapper(m, {0: A[:2]}), "parameters of input 0"),
        (lambda m: eq.QuantizedInputWrapper(m, {0: (0.0, *A[1:])}), "scale of input 0"),
        (lambda m: eq.QuantizedInputWrapper(m, {0: (*B[:4], torch.int8)}), "torch.int8 holds"),
        (lambda m: eq.QuantizedInputWrapper(nn.ReLU(), ["x"]), "no FX graph"),
        (lambda m: eq.QuantizedInputWrapper(nn.ReLU(), {1: A})(torch.randn(1)), "no input at index 1"),
        (lambda m: eq.QuantizedOutputWrapper(m, [OUT, OUT]), "no output at index 1"),
        (lambda m: eq.QuantizedOutputWrapper(Model(lambda x, y: (x, y)), OUT)(*samples()), "has 2 outputs"),
        (lambda m: eq.QuantizedOutputWrapper(eq.QuantizedOutputWrapper(m, OUT), OUT)(*samples()), "not a float"),
        (lambda m: eq.extract_output_dequant_params(m, 1), "no output at index 1"),
    ],
)
def test_mistakes_are_named(adder, mistake, message):
    with pytest.raises(eq.Error, match=message):
        mistake(adder)
