"""Builds from graphs that are already quantized."""

import pytest
import torch
from models import Net, small_cnn
from qdq_graphs import ours, steps_apart, stock
from torch import nn

import edgequant as eq

X = torch.randn(4, 3, 12, 10, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def converted():
    return ours(small_cnn(), (X,), eq.NeutronQuantizer())


def flattening():
    torch.manual_seed(0)

    def run(m, x):
        x = m.norm(m.conv(x)).relu()
        return m.head(x.view(x.size(0), -1))

    return Net(run, conv=nn.Conv2d(3, 2, 3), norm=nn.BatchNorm2d(2), head=nn.Linear(160, 4)).eval()


@pytest.mark.parametrize("qat", [False, True])
@pytest.mark.parametrize("route", [stock, ours])
def test_any_batch_size(route, qat):
    graph = route(flattening(), (X,), eq.NeutronQuantizer(is_qat=qat), qat)
    for x in (X[:1], X[:3]):
        assert steps_apart(eq.lower(graph, (x,), "litert"), graph, x) <= 1


def test_a_batch_that_is_not_the_first_axis_is_never_guessed_at():
    model, x = Net(lambda _, x: x.transpose(0, 1).reshape(4, 8, 3).relu()), torch.randn(4, 4, 6)
    with pytest.raises(eq.Error, match=r"exported for the shapes \[\[4, 4, 6\]\]"):
        eq.lower(ours(model, (x,), eq.NeutronQuantizer()), x[:2])


@pytest.mark.parametrize("target", ["tflite-micro", "tosa", "ethos-u55-128", "xnnpack"])
def test_other_targets(converted, target):
    pytest.importorskip({"tflite-micro": "tflite_micro", "xnnpack": "executorch"}.get(target, "ethosu"))
    assert steps_apart(eq.lower(converted, X[:1], target), converted, X[:1]) <= 2


def test_a_dynamic_graph_keeps_float_inputs_and_outputs():
    pytest.importorskip("executorch")
    quantizer = eq.XNNPACKQuantizer().set_global(eq.get_symmetric_quantization_config(is_dynamic=True))
    graph = ours(small_cnn(), (X,), quantizer)
    torch.testing.assert_close(eq.lower(graph, X[:1], "xnnpack")(X[:1]), graph(X[:1]), rtol=0, atol=0.005)


def test_an_exported_program_gives_the_same_results_and_is_not_changed(converted):
    program = torch.export.export(converted, (X,))
    code = program.graph_module.code, converted.code
    assert torch.equal(eq.lower(program, X[:1].numpy())(X[:1]), eq.lower(converted, X[:1])(X[:1]))
    assert (program.graph_module.code, converted.code) == code


def test_arguments_and_results_keep_their_names():
    class Pair(nn.Module):
        def forward(self, left, right):
            return {"difference": left - right, "gate": right.sigmoid()}

    left, right = torch.randn(2, 5), torch.randn(2, 5)
    graph = ours(Pair(), (left, right), eq.NeutronQuantizer())
    result = eq.lower(graph, {"right": right, "left": left})(left=left, right=right)
    torch.testing.assert_close(result, graph(left, right), rtol=0, atol=0.04)


@pytest.mark.parametrize(("per_channel", "qat"), [(True, False), (False, True)])
def test_a_graph_from_executorchs_xnnpack_quantizer(per_channel, qat):
    theirs = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    quantizer = theirs.XNNPACKQuantizer().set_global(theirs.get_symmetric_quantization_config(per_channel, qat))
    model = small_cnn()
    if qat:
        del model[1]  # torchao takes most of a minute over a batch norm in training.
    graph = (stock if qat else ours)(model, (X,), quantizer, qat)
    build = eq.lower(graph, X[:1])
    assert (build(X[:1]) - graph(X)[:1]).abs().max() < 1.01 * eq.extract_output_dequant_params(graph)[0]
    assert not build.report.float_operators


def test_the_wrappers_pairs_fold_away(converted):
    (taken,), given = (
        eq.extract_quant_params_through_permute(converted).values(),
        eq.extract_output_dequant_params(converted),
    )
    wrapped = eq.QuantizedOutputWrapper(eq.QuantizedInputWrapper(converted, {0: taken}), given)
    integers = torch.ops.quantized_decomposed.quantize_per_tensor(X, *taken)
    build = eq.lower(wrapped, integers)
    assert build.report.operators == eq.lower(converted, X).report.operators
    assert not any("QUANTIZE" in name for name in dict(build.report.operators))
    assert (build(integers).int() - wrapped(integers).int()).abs().max() <= 1


def test_what_cannot_be_lowered_is_an_error(converted):
    program = eq.trace(small_cnn(), (X,))
    for graph, example, message in (
        (program, X, "no quantize or dequantize node"),
        (eq.prepare(program, eq.NeutronQuantizer()), X, "prepared but not converted"),
        ("model.pt", X, "not str"),
        (converted, None, "example_inputs must be"),
        (converted, X[..., :9], "takes the shapes"),
        (converted, X.long(), "the example is torch.int64"),
    ):
        with pytest.raises(eq.Error, match=message):
            eq.lower(graph, example)
    wide = ours(
        nn.Linear(10, 2),
        (X,),
        eq.TOSAQuantizer("TOSA-1.0+INT").set_global(eq.get_symmetric_a16w8_quantization_config()),
    )
    with pytest.raises(eq.Error, match="does not run a16w8"):
        eq.lower(wide, X, "neutron")
