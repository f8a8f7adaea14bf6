"""The quantizers on torchao's own route, and Neutron's contract."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from models import Net, small_cnn, trained
from qdq_graphs import as_compiled, aten, operators, ours, parameters, rounding, steps_apart, stock, structure
from torch import nn
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver, PerChannelMinMaxObserver, PlaceholderObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import FixedQParamsQuantizationSpec, QuantizationSpec

import edgequant as eq
from edgequant._capture import capture
from edgequant._quantize.pt2e.dialect import Dialect
from edgequant._quantize.qdq import parse
from edgequant._targets import load_target
from edgequant._transform import canonicalize
from edgequant._verify.quality import sqnr_db

QUANTIZERS = {
    "neutron": eq.NeutronQuantizer,
    "tosa": lambda: eq.TOSAQuantizer(eq.TosaSpecification.create_from_string("TOSA-1.0+INT")),
    "xnnpack": eq.XNNPACKQuantizer,
    "cadence": eq.CadenceQuantizer,
}
CONFIG = eq.get_symmetric_quantization_config()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def decibels(model, graph, *inputs):
    with torch.no_grad():
        return sqnr_db(model(*inputs).double().numpy(), graph(*inputs).double().numpy())


def branching():
    def run(m, x):
        y = F.relu(m.norm(m.conv(x)))
        y = torch.cat([y + x, F.hardswish(m.point(y)), x.sigmoid()], 1)
        return m.head(F.adaptive_avg_pool2d(y, 1).flatten(1)).softmax(-1)

    convs = {"conv": nn.Conv2d(4, 4, 3, padding=1, bias=False), "point": nn.Conv2d(4, 3, 1)}
    return Net(run, **convs, norm=trained(nn.BatchNorm2d(4)), head=nn.Linear(11, 5)).eval()


@pytest.mark.parametrize("name", QUANTIZERS)
def test_the_stock_route_and_compile_give_one_structure(name):
    model, x, quantizer = branching(), torch.randn(4, 4, 6, 5), QUANTIZERS[name]()
    quantizer.dialect = Dialect()  # Without the forms that only a partitioner needs.
    converted = stock(model, (x,), quantizer)
    assert structure(converted) == structure(as_compiled(model, (x,), quantizer.target))
    assert decibels(model, converted, x) > 30


def test_the_stock_route_and_compile_give_the_same_operators_in_the_file():
    model, x = branching(), torch.randn(4, 4, 6, 5)
    lowered = eq.lower(stock(model, (x,), eq.NeutronQuantizer()), x[:1], "neutron")
    assert lowered.report.operators == eq.compile(model, x, "neutron", effort="fast").report.operators


LAYERS = {
    "conv": lambda: (nn.Conv2d(4, 6, 3), (2, 4, 6, 5), aten.conv2d.default),
    "linear": lambda: (nn.Linear(8, 6), (5, 8), aten.linear.default),
    "addmm": lambda: (
        Net(lambda m, x: torch.addmm(m.b, x, m.w), w=torch.randn(8, 6) / 2, b=torch.randn(6)),
        (5, 8),
        aten.addmm.default,
    ),
    "mm": lambda: (Net(lambda m, x: torch.mm(x, m.w), w=torch.randn(8, 6) / 2), (5, 8), aten.mm.default),
}


@pytest.mark.parametrize("name", ["conv", "linear", "addmm"])
def test_weights_and_biases(name):
    layer, shape, target = LAYERS[name]()
    (node,) = operators(stock(layer, (torch.randn(shape),), eq.NeutronQuantizer()), target)
    operands = [parse(operand) for operand in node.args[:3]]
    x, weight, bias = operands[1:] + operands[:1] if name == "addmm" else operands
    assert weight.granularity == bias.granularity == ("channel" if name == "conv" else "tensor")
    assert (weight.qmin, weight.qmax, weight.dtype, bias.dtype) == (-127, 127, torch.int8, torch.int32)
    scales, zeros = map(torch.tensor, parameters(bias)[:2])
    torch.testing.assert_close(scales, x.scale * torch.tensor(parameters(weight)[0]), rtol=1e-6, atol=0)
    assert not zeros.any()


MOVERS = {
    "max_pool": lambda x: F.max_pool2d(x, 2),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "global_pool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "permute": lambda x: x.permute(0, 2, 3, 1),
    "several": lambda x: F.pad(F.max_pool2d(x, 2).permute(0, 3, 1, 2)[:, 1:], (1, 1)).reshape(2, -1).view(2, 2, -1),
}


@pytest.mark.parametrize("name", MOVERS)
def test_data_movers_have_the_same_parameters_on_both_sides(name):
    converted = stock(Net(lambda _, x: MOVERS[name](x)), (torch.randn(2, 4, 6, 8),), eq.NeutronQuantizer())
    nodes = operators(converted)
    assert len(nodes) == (6 if name == "several" else 1)
    assert len({parameters(qdq) for node in nodes for qdq in (parse(node.args[0]), rounding(node))}) == 1


@pytest.mark.parametrize(
    ("layer", "target", "expected"),
    [
        (nn.Softmax(-1), aten.softmax.int, (1 / 256, -128)),
        (nn.Sigmoid(), aten.sigmoid.default, (1 / 256, -128)),
        (nn.Tanh(), aten.tanh.default, (1 / 128, 0)),
    ],
)
@pytest.mark.parametrize("qat", [False, True])
def test_fixed_outputs(layer, target, expected, qat):
    (node,) = operators(stock(layer, (torch.randn(3, 10),), eq.NeutronQuantizer(is_qat=qat), qat), target)
    assert parameters(rounding(node)) == (*expected, -128, 127, torch.int8)


ACTIVATIONS = {
    "relu": (F.relu, F.relu_, 1),
    "relu6": (nn.ReLU6(), nn.ReLU6(inplace=True), 1),
    "tanh": (torch.tanh, torch.tanh_, 2),
    "sigmoid": (torch.sigmoid, torch.sigmoid_, 2),
}


@pytest.mark.parametrize("qat", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_activation_are_one_cluster(name, activation, in_place, qat):
    layer, shape, target = LAYERS[name]()
    model, x = Net(lambda m, x: ACTIVATIONS[activation][in_place](m.layer(x)), layer=layer), 3 * torch.randn(shape)
    converted = stock(model, (x,), eq.NeutronQuantizer(is_qat=qat), qat)
    first, second = operators(converted)
    assert first.target is target and list(first.users) == [second] and rounding(second)
    assert steps_apart(eq.lower(converted, (x,), "neutron"), converted, x) <= ACTIVATIONS[activation][2]


def test_a_fused_function_is_within_one_step_where_its_input_is_small():
    x = torch.rand(64, 8)
    for activation in (nn.Tanh(), nn.Sigmoid()):
        converted = stock(nn.Sequential(nn.Linear(8, 8), activation), (x,), eq.NeutronQuantizer())
        assert steps_apart(eq.lower(converted, (x,), "neutron"), converted, x) <= 1


def test_the_order_of_a_targets_rules_changes_nothing(monkeypatch):
    def built():
        torch.manual_seed(1)
        converted = stock(branching(), (torch.randn(4, 4, 6, 5),), eq.NeutronQuantizer())
        return structure(converted), [parameters(qdq) for qdq in map(parse, converted.graph.nodes) if qdq]

    usual, target = built(), load_target("neutron")
    backwards = replace(
        target,
        fusions={name: absorbed[::-1] for name, absorbed in reversed(target.fusions.items())},
        fixed=dict(reversed(target.fixed.items())),
        shared_range=target.shared_range[::-1],
        decompose=target.decompose[::-1],
    )
    for module in ("quantizer", "last_steps"):
        monkeypatch.setattr(f"edgequant._quantize.pt2e.{module}.load_target", lambda _: backwards)
    assert built() == usual


def torchaos_config(**changes):
    activation = QuantizationSpec(
        torch.int8, HistogramObserver.with_args(eps=2**-12), -128, 127, torch.per_tensor_affine
    )
    weight = QuantizationSpec(torch.int8, PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, 0)
    activation = replace(activation, **changes)
    return eq.QuantizationConfig(activation, activation, weight, None)


@pytest.mark.parametrize("config", [CONFIG, torchaos_config()], ids=["ours", "histogram"])
@pytest.mark.exhaustive
def test_infinite_masks_and_constant_data(config):
    mask = torch.full((6, 6), -torch.inf).triu(1)
    model, x = Net(lambda _, x: (x @ x.mT + mask).softmax(-1) @ x), torch.randn(3, 6, 4) / 2
    assert decibels(model, stock(model, (x,), eq.TOSAQuantizer("TOSA-1.0+INT").set_global(config)), x) > 28
    for value in (0.0, 0.75):
        model, x = nn.Linear(4, 3), torch.full((2, 4), value)
        assert decibels(model, stock(model, (x,), eq.NeutronQuantizer().set_global(config)), x) > 35


def test_data_that_is_not_finite_is_named():
    prepared = eq.prepare(eq.trace(Net(lambda _, x: x.log()), (torch.ones(2, 3),)), eq.TOSAQuantizer("TOSA-1.0+INT"))
    with pytest.raises(eq.Error, match=r"The result of log in forward .* holds NaN"):
        prepared(-torch.ones(2, 3))


def test_a_range_covers_only_what_its_readers_can_tell_apart():
    converted = stock(nn.Sigmoid(), (100 * torch.randn(4, 50),), eq.NeutronQuantizer())
    assert parse(operators(converted)[0].args[0]).scale == pytest.approx(22 / 255)


def test_an_inner_tensor_gives_up_a_rare_extreme_and_an_input_does_not():
    x = torch.randn(400, 1000)
    x[0, 0] = 30
    first, _ = operators(stock(Net(lambda _, x: (x + x).abs()), (x,), eq.TOSAQuantizer("TOSA-1.0+INT")))
    assert rounding(first).scale < 1.9 * parse(first.args[0]).scale  # Twice, with plain extremes.


def test_a_narrow_tensor_leaves_a_far_wider_shared_range():
    model = Net(lambda m, x, wide: (m.head(x), torch.cat([x, wide])), head=nn.Linear(8, 8))
    inputs = torch.randn(9, 8), 100 * torch.randn(9, 8)
    converted = stock(model, inputs, eq.NeutronQuantizer())
    for results in (converted(*inputs), eq.lower(converted, inputs)(*inputs)):
        assert all(sqnr_db(a.detach().numpy(), b.numpy()) > 35 for a, b in zip(model(*inputs), results, strict=True))


def test_integers_constants_and_tied_weights():
    table, head = nn.Embedding(9, 8), nn.Linear(8, 9, bias=False)
    head.weight = table.weight
    model = Net(lambda m, ids: m.head(m.table(ids + 1) * 0.5 + m.offset), table=table, head=head, offset=torch.randn(8))
    ids = torch.randint(8, (3, 5))
    for quantizer in (eq.NeutronQuantizer(), eq.NeutronQuantizer().set_module_type(nn.Embedding, None)):
        converted = stock(model, (ids,), quantizer)
        on_integers, *_, on_floats = operators(converted, aten.add.Tensor)
        assert not rounding(on_integers) and all(map(parse, on_floats.args))
        assert decibels(model, converted, ids) > 33


def test_a_bias_survives_a_channel_whose_weights_are_almost_zero():
    model, x = nn.Conv1d(3, 4, 3), torch.randn(2, 3, 9)
    model.weight.data[1] *= 1e-9
    assert decibels(model, stock(model, (x,), eq.NeutronQuantizer()), x) > 35


def test_prepare_folds_what_torchao_folds_wrongly():
    def run(m, x):
        y = m.conv(x)
        return m.second(m.conv(m.first(y))) + y

    norms = {name: trained(nn.BatchNorm1d(4)) for name in ("first", "second")}
    model, x = Net(run, conv=nn.Conv1d(4, 4, 1), **norms).eval(), torch.randn(8, 4, 4)
    assert decibels(model, ours(model, (x,), eq.NeutronQuantizer()), x) > 33
    model = nn.Sequential(nn.Linear(4, 4), trained(nn.BatchNorm1d(4))).eval()
    assert decibels(model, ours(model, (x,), eq.NeutronQuantizer()), x) > 33


def test_a_configs_ranges_and_granularity_reach_the_graph():
    config = eq.get_symmetric_quantization_config(
        False, act_qmin=-64, act_qmax=63, weight_qmin=-7, weight_qmax=7, eps=0.5
    )
    (node,) = operators(stock(nn.Conv2d(2, 3, 1), (torch.randn(1, 2, 4, 4),), eq.XNNPACKQuantizer().set_global(config)))
    x, weight = parse(node.args[0]), parse(node.args[1])
    assert (x.qmin, x.qmax, x.scale) == (-64, 63, 0.5)
    assert (weight.qmin, weight.qmax, weight.scale, weight.granularity) == (-7, 7, 0.5, "tensor")


@pytest.mark.parametrize(
    ("changes", "zero_point"),
    [({"qscheme": torch.per_tensor_symmetric}, 0), ({"dtype": torch.uint8, "quant_min": 0, "quant_max": 255}, 51)],
)
def test_torchaos_specs_are_used_as_given(changes, zero_point):
    config = torchaos_config(observer_or_fake_quant_ctr=MinMaxObserver, **changes)
    config = replace(config, bias=QuantizationSpec(torch.float32, PlaceholderObserver))
    model, x = nn.ConvTranspose1d(2, 3, 2), torch.rand(4, 2, 6)
    x[0, 0, :2] = torch.tensor([-0.25, 1.0])
    quantizer = eq.TOSAQuantizer("TOSA-1.0+INT").set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    assert {MinMaxObserver, PerChannelMinMaxObserver} <= set(map(type, prepared.modules()))
    prepared(x)
    converted = convert_pt2e(prepared)
    (node,) = operators(converted)
    assert (parse(node.args[0]).dtype, parse(node.args[0]).zero_point) == (config.input_activation.dtype, zero_point)
    assert parse(node.args[1]).axis == 1 and parse(node.args[2]) is None
    assert steps_apart(eq.lower(converted, x), converted, x) <= 1


def test_fixed_parameters_for_inputs_and_outputs():
    spec = FixedQParamsQuantizationSpec(torch.int8, 0.03125, 5, -128, 127, torch.per_tensor_affine)
    quantizer = eq.NeutronQuantizer().set_io(eq.QuantizationConfig(spec, spec, None, None))
    (node,) = operators(stock(nn.Linear(4, 3), (torch.randn(5, 4),), quantizer))
    assert parameters(parse(node.args[0]))[:2] == parameters(rounding(node))[:2] == (0.03125, 5)
    with pytest.raises(eq.Error, match="fixed parameters that differ"):
        stock(nn.Tanh(), (torch.randn(5, 4),), quantizer)


@pytest.mark.parametrize("qat", [False, True])
def test_dynamic_quantization(qat):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)).eval(), torch.randn(5, 8)
    quantizer = eq.XNNPACKQuantizer().set_global(eq.get_symmetric_quantization_config(is_dynamic=True, is_qat=qat))
    converted = ours(model, (x,), quantizer, qat)
    layers = operators(converted, aten.linear.default)
    assert [(parse(node.args[0]).dynamic, parse(node.args[1]).granularity) for node in layers] == [
        (True, "channel")
    ] * 2
    assert not rounding(layers[-1]) and decibels(model, converted, 50 * x) > 33


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: eq.NeutronQuantizer("imxrt70"), "Did you mean 'imxrt700'"),
        (lambda: eq.TOSAQuantizer("TOSA-1.0+FP"), "no INT profile"),
        (lambda: eq.NeutronQuantizer().set_global(eq.get_symmetric_a16w8_quantization_config()), "does not run a16w8"),
        (lambda: eq.NeutronQuantizer().set_global("a8w8"), "not a QuantizationConfig"),
        (lambda: eq.get_symmetric_quantization_config(act_qmax=255), "not a range of torch.int8"),
        (lambda: eq.get_symmetric_a16w8_quantization_config(is_dynamic=True), "8-bit inputs"),
        (lambda: eq.XNNPACKQuantizer().set_global(torchaos_config(dtype=torch.int16)), "no zero point"),
        (lambda: eq.XNNPACKQuantizer().set_global(replace(CONFIG, output_activation=None)), "need a QuantizationSpec"),
        (lambda: eq.XNNPACKQuantizer().set_global(replace(CONFIG, bias=CONFIG.weight)), "cannot have an observer"),
        (lambda: eq.prepare(nn.ReLU(), eq.NeutronQuantizer()), "not an exported graph"),
        (lambda: eq.convert(nn.ReLU()), "what prepare returned"),
        (lambda: eq.convert(eq.prepare(eq.trace(nn.ReLU(), (torch.ones(2),)), eq.NeutronQuantizer())), "not been run"),
    ],
)
def test_what_cannot_be_done_is_an_error(attempt, message):
    with pytest.raises(eq.Error, match=message):
        attempt()


def test_a_quantizer_can_be_copied_and_used_twice():
    model, x, quantizer = small_cnn(), torch.randn(2, 3, 12, 10), eq.NeutronQuantizer()
    results = [ours(model, (x,), each)(x) for each in (quantizer, quantizer, copy.deepcopy(quantizer))]
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_ops_to_keep_are_not_decomposed():
    model, x = nn.LayerNorm(8), torch.randn(2, 8)
    for kept, count in ((None, 0), ([aten.layer_norm.default], 1)):
        prepared = eq.prepare(eq.trace(model, (x,), ops_to_keep=kept), eq.NeutronQuantizer())
        assert len(operators(prepared, aten.layer_norm.default)) == count


def test_an_unknown_decomposition_is_an_error():
    module = capture(nn.ReLU(), (torch.ones(2),), {}).module
    with pytest.raises(eq.Error, match=r"decompose cannot hold 'hardswsh'.*'hardswish'"):
        canonicalize(module, replace(load_target("litert"), decompose=("hardswsh",)))
