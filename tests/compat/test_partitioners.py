"""Our quantizers inside ExecuTorch's own flows. Its lowering is slow, so each model holds many cases."""

import pytest
import torch
import torch.nn.functional as F
from models import Net, trained
from partitioners import on_tosa, on_xnnpack, partitioned
from qdq_graphs import aten, operators, stock
from torch import nn

import edgequant as eq
from edgequant._quantize.qdq import parse
from edgequant._verify.quality import sqnr_db

pytest.importorskip("executorch")
A8, A16 = eq.get_symmetric_quantization_config(), eq.get_symmetric_a16w8_quantization_config()


def network(tail):
    def run(m, x):
        y = F.relu6(m.norm(m.conv(x)))
        y = (m.same(y) + y).relu()
        pooled = y.mean((2, 3))
        return m.head(pooled).clamp(-0.2, 0.3), *tail(m, y, pooled)

    torch.manual_seed(0)
    parts = {"conv": nn.Conv2d(3, 4, 3), "norm": trained(nn.BatchNorm2d(4)), "head": nn.Linear(4, 5)}
    parts |= {"same": nn.Conv2d(4, 4, 2, padding="same"), "w": torch.randn(4, 3), "b": torch.randn(3)}
    return Net(run, **parts).eval(), torch.randn(2, 3, 6, 6)


def least_decibels(model, x, results):
    return min(sqnr_db(a.detach().numpy(), b.numpy()) for a, b in zip(model(x), results, strict=True))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.exhaustive
def test_xnnpack_takes_all_and_is_right_after_training():
    def tail(m, y, pooled):
        return torch.addmm(m.b, pooled, m.w) + 1e-7, pooled @ pooled.t()

    (model, x), quantizer = network(tail), eq.XNNPACKQuantizer()
    quantizer.set_global(eq.get_symmetric_quantization_config(is_qat=True))
    quantizer.set_module_name("head", eq.get_symmetric_quantization_config(is_per_channel=False, is_qat=True))
    model.norm.momentum = 1.0  # So that one step of training settles its statistics.
    program, results = on_xnnpack(stock(model, (x,), quantizer, qat=True), (x,))
    assert (program.delegates, program.left) == (1, [])
    assert least_decibels(model, x, results) > 25


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_tosa_takes_all_and_is_right_at_8_and_16_bits():
    def tail(m, y, pooled):
        return (pooled.softmax(-1),)

    (model, x), spec = network(tail), "TOSA-1.0+INT+int16"
    quantizer = eq.TOSAQuantizer(spec).set_global(A8).set_module_type(nn.Linear, A16).set_io(A16)
    converted = stock(model, (x,), quantizer)
    assert parse(operators(converted, aten.linear.default)[0].args[0]).dtype == torch.int16
    program, results = on_tosa(converted, (x,), spec)
    assert (program.delegates, program.left) == (1, [])
    assert least_decibels(model, x, results) > 25


def test_ethos_u_takes_all_after_training():
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner

    spec, x = EthosUCompileSpec("ethos-u55-128"), torch.randn(1, 3, 6, 6)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    quantizer = eq.EthosUQuantizer(spec).set_global(eq.get_symmetric_a8w4_quantization_config())
    quantizer.set_io(eq.get_uint8_io_quantization_config(is_qat=True))
    assert (quantizer.compile_spec, quantizer.tosa_spec) == (spec, spec.tosa_spec)
    program = partitioned(stock(model, (x,), quantizer, qat=True), (x,), EthosUPartitioner(spec))
    assert (program.delegates, program.left) == (1, [])
