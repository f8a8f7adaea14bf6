import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import edgequant as eq

exir = pytest.importorskip("executorch.exir")

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner  # noqa: E402
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer  # noqa: E402
from executorch.exir.pass_base import ExportPass  # noqa: E402
from executorch.exir.tensor import get_scalar_type  # noqa: E402
from executorch.runtime import Runtime  # noqa: E402

D = torch.ops.quantized_decomposed
FIELDS = ("scale", "zp", "quant_min", "quant_max", "dtype")
A, B = (0.02, 3, -128, 127, torch.int8), (0.03, -9, -128, 127, torch.int8)


def snap(x, args):
    return D.dequantize_per_tensor.default(D.quantize_per_tensor.default(x, *args), *args)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x, y):
        return self.function(self, x, y)


def samples(batch=2):
    return torch.randn(batch, 5), torch.randn(batch, 5)


def added(self, x, y):
    return snap(snap(x, A) + snap(y, B), B)


def to_edge(function=added, constant_methods=None, **options):
    functions = function if isinstance(function, dict) else {"forward": function}
    programs = {name: torch.export.export(Model(each), samples(), **options) for name, each in functions.items()}
    return exir.to_edge(programs, constant_methods, exir.EdgeCompileConfig(_check_ir_validity=False))


def published(read, method, side, index):
    *numbers, dtype = (read(eq.get_config_method_name(method, side, index, field)) for field in FIELDS)
    return *numbers, get_scalar_type(dtype)


def run(manager, *inputs, method="forward"):
    return manager.exported_program(method).module()(*inputs)


def counts(manager):
    nodes = manager.exported_program().graph.nodes
    return sum(map(eq.is_quant, nodes)), sum(map(eq.is_dequant, nodes))


@pytest.mark.parametrize("earlier", [[], [ExportPass()]], ids=["alone", "after a retrace"])
@pytest.mark.parametrize("method", [None, "forward"])
def test_quantizing_outside_reproduces_the_result(method, earlier):
    edge, (x, y) = to_edge(constant_methods={"version": 7}), samples()
    expected = run(edge, x, y)
    edge = edge.transform([*earlier, eq.QuantizeInputs(edge, [1], method), eq.QuantizeOutputs(edge, [0], method)])
    read = edge._config_methods.get
    assert counts(edge) == (2, 2)
    assert read("version") == 7
    assert len(edge.config_methods) == 11
    result = run(edge, x, D.quantize_per_tensor(y, *published(read, method, "input", 1)))
    assert torch.equal(D.dequantize_per_tensor(result, *published(read, method, "output", 0)), expected)


def test_a_pte_with_integer_edges_matches_the_float_one_in_the_runtime():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(5, 5)

        def forward(self, x, y):
            return self.linear(x) + y

    inputs = samples(16)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(xnnpack_quantizer.get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(Net(), inputs).module(), quantizer)
    prepared(*inputs)
    converted = convert_pt2e(prepared)

    def load(passes):
        edge = exir.to_edge(torch.export.export(converted, inputs))
        pte = edge.transform(passes(edge)).to_backend(XnnpackPartitioner()).to_executorch().buffer
        program = Runtime.get().load_program(pte)
        return lambda name, *args: program.load_method(name).execute(args)[0]

    floats = load(lambda edge: [])
    integers = load(lambda edge: [eq.QuantizeInputs(edge, [0, 1]), eq.QuantizeOutputs(edge, [0])])
    given = [D.quantize_per_tensor(x, *published(integers, None, "input", index)) for index, x in enumerate(inputs)]
    result = integers("forward", *given)
    assert result.dtype == torch.int8
    assert torch.equal(
        D.dequantize_per_tensor(result, *published(integers, None, "output", 0)), floats("forward", *inputs)
    )


def test_the_manager_that_was_edited_in_place_stays_valid():
    edge = to_edge()
    edge.transform([eq.QuantizeOutputs(edge, [0])])
    edge.transform([eq.QuantizeInputs(edge, [0, 1])])
    assert counts(edge) == (1, 2)
    edge.exported_program().validate()


@pytest.mark.parametrize(
    ("wanted", "remaining"), [((0.02, 131, 0, 255, torch.uint8), (3, 4)), (A, (2, 3))], ids=["uint8", "its own"]
)
def test_an_input_in_other_parameters_is_requantized(wanted, remaining):
    edge, (x, y) = to_edge(), samples()
    expected = run(edge, x, y)
    edge = edge.transform([eq.QuantizeInputs(edge, {0: {"scale": wanted[0], "zp": wanted[1], "dtype": wanted[4]}})])
    assert published(edge._config_methods.get, None, "input", 0) == wanted
    assert counts(edge) == remaining
    assert torch.equal(run(edge, D.quantize_per_tensor(x, *wanted), y), expected)


def test_an_input_may_have_several_readers_and_a_dynamic_size():
    def function(self, x, y):
        return (snap(x, A) * snap(x, A)).reshape(x.shape[0], 5, 1)

    edge, (x, y) = to_edge(function, dynamic_shapes={"x": {0: torch.export.Dim("batch")}, "y": None}), samples()
    x = torch.cat([x, y])
    expected = run(edge, x, y)
    edge = edge.transform([eq.QuantizeInputs(edge, [0])])
    assert torch.equal(run(edge, D.quantize_per_tensor(x, *A), y), expected)


def test_updated_buffers_are_not_counted_as_outputs():
    def function(self, x, y):
        self.calls.add_(1)
        return snap(x, A), snap(y, B)

    edge, (x, y) = to_edge(function), samples()
    floats, integers = run(edge.transform([eq.QuantizeOutputs(edge, [1])]), x, y)
    assert torch.equal(floats, snap(x, A))
    assert torch.equal(integers, D.quantize_per_tensor(y, *B))


def test_only_the_named_method_changes():
    edge, (x, y) = to_edge({"forward": added, "encode": lambda self, x, y: snap(x, B)}), samples()
    edge = edge.transform([eq.QuantizeInputs(edge, [0], "encode")])
    assert published(edge._config_methods.get, "encode", "input", 0) == B
    assert torch.equal(run(edge, D.quantize_per_tensor(x, *B), y, method="encode"), snap(x, B))
    assert torch.equal(run(edge, x, y), added(None, x, y))
    with pytest.raises(eq.Error, match="no method 'decode'"):
        eq.QuantizeInputs(edge, [0], "decode")


def test_a_pass_that_cannot_tell_the_methods_apart_says_so():
    edge = to_edge({"forward": added, "encode": added})
    with pytest.raises(Exception, match="QuantizeInputs") as caught:
        edge.transform([ExportPass(), eq.QuantizeInputs(edge, [0], "encode")])
    assert "several methods" in str(caught.value.__cause__)


def test_a_float_edge_is_refused_and_nothing_is_edited():
    edge = to_edge(lambda self, x, y: (snap(x, A), snap(y, B) + y))
    for refused, message in ((eq.QuantizeInputs, r"Input 1 \(y\)"), (eq.QuantizeOutputs, "Output 1")):
        with pytest.raises(ValueError, match=message):
            refused(edge, [0, 1])(edge.exported_program().graph_module)
        with pytest.raises(eq.Error, match="at index 2"):
            refused(edge, [2])
    assert counts(edge) == (2, 2)
    assert not edge.config_methods


def test_method_names_are_executorchs():
    assert eq.get_config_method_name("encode", "output", 2, "zp") == "encode_output2_zp"
    assert eq.get_config_method_name(None, "input", 0, "dtype") == "input0_dtype"
    for wrong in (("result", 0, "zp"), ("input", -1, "zp"), ("input", 0, "zero_point")):
        with pytest.raises(eq.Error, match="No constant method"):
            eq.get_config_method_name("forward", *wrong)
