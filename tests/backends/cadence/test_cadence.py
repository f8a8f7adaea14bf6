"""Programs of Cadence's fused operators. No host runs them, so the file's own arguments are read back."""

import math

import pytest
import torch
import torch.nn.functional as F
from models import Net, small_cnn, trained, uniform
from torch import nn

import edgequant as eq
from edgequant._backends.cadence import fusion as cadence, kernels as cadence_kernels

serialization = pytest.importorskip("executorch.exir._serialize._program")


def compiled(model, shape, **options):
    torch.manual_seed(0)
    return eq.compile(model.eval(), uniform(32, *shape), "cadence", effort="fast", **options)


def calls(build, name):
    """The arguments of each call of an operator in the file."""
    plan = serialization.deserialize_pte_binary(build.files["pte"]).program.execution_plan[0]
    made = (each.instr_args for each in plan.chains[0].instructions if hasattr(each.instr_args, "op_index"))
    return [[plan.values[i].val for i in call.args] for call in made if plan.operators[call.op_index].name == name]


@pytest.fixture(scope="module")
def cnn():
    return compiled(small_cnn(), (3, 12, 10))


def test_a_cnn_is_fused_from_end_to_end(cnn):
    fused = {"quantized_conv2d_nchw": 2, "quantized_max_pool2d_nchw": 1, "quantized_linear": 1}
    assert cnn.report.operators == {f"cadence::{name}": count for name, count in fused.items()}
    assert {port.dtype for port in cnn.report.interface} == {"int8"}
    assert cnn.report.sqnr_db > 28 and not cnn.report.float_operators


def test_the_report_says_that_no_kernel_was_run(cnn):
    assert cnn.report.measured_in is None and "No vendor kernel was run" in str(cnn.report)
    assert cnn.report.checks[0].tensors >= 4 and cnn.report.checks[0].worst_steps <= 1
    with pytest.raises(eq.Error, match="No runtime on a host"):
        cnn(uniform(1, 3, 12, 10))


def test_the_files_multipliers_are_positive_and_stand_for_its_scales(cnn):
    for arguments in calls(cnn, "cadence::quantized_conv2d_nchw"):
        bias_scale, scale, _, multiplier, shift = arguments[9:14]
        assert 2**30 <= multiplier.int_val < 2**31
        ratio = multiplier.int_val / 2**31 * 2.0**shift.int_val
        assert math.isclose(ratio, bias_scale.double_val / scale.double_val, rel_tol=1e-6)
    assert calls(cnn, "cadence::quantized_linear")[0][5].int_val >= 2**30


def test_the_kernels_arithmetic():
    x, weight, bias = torch.tensor([[12, 7]], dtype=torch.int8), torch.tensor([[3, 2]], dtype=torch.int8), torch.ones(1)
    # (10 * 3 + 5 * 2 + 1) / 2 is 20.5, which rounds away from zero.
    assert cadence_kernels._linear(x, weight, bias, 2, 0, 2**30, 0, 0, None).item() == 21
    assert cadence_kernels._relu(x, 8, 120, 2**30, 3).tolist() == [[127, 120]]


def test_every_other_operator_is_fused():
    def run(m, x):
        y = m.line(F.pad(x, (2, -1), value=0.25))
        z = m.norm(F.max_pool1d(y, 2, ceil_mode=True) + m.offset)
        return z.relu() @ m.wide(y).mT[0], m.plain(z.clamp(-1, 1))

    torch.manual_seed(0)
    parts = {"line": nn.Conv1d(4, 6, 4, padding="same", groups=2), "norm": trained(nn.LayerNorm(6))}
    parts |= {"offset": torch.randn(6, 1), "wide": nn.Linear(11, 6), "plain": nn.LayerNorm((6, 6), 1e-5, False)}
    build = compiled(Net(run, **parts), (4, 10))
    fused = {name.removeprefix("cadence::quantized_") for name in build.report.operators if "cadence" in name}
    assert fused == {"conv1d_ncl", "max_pool2d_nchw", "add", "layer_norm", "relu", "matmul", "linear"}
    assert build.report.sqnr_db > 25 and not build.report.float_operators
    assert calls(build, "cadence::quantized_max_pool2d_nchw")[0][-1].sizes == [1, 6, 1, 6]


@pytest.mark.parametrize(("io", "dtype"), [("uint8", "uint8"), ("float", "float32")])
def test_a_float_operator_is_listed_and_converted_around(io, dtype):
    torch.manual_seed(0)
    build = compiled(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 4)), (8,), io=io)
    assert build.report.float_operators == ("gelu in 1: cadence has no integer kernel for it",)
    assert build.report.operators["cadence::dequantize_per_tensor"] == 1 + (io == "float")
    assert {port.dtype for port in build.report.interface} == {dtype} and build.report.sqnr_db > 30


def test_a_wrong_argument_is_an_error(monkeypatch):
    right = cadence._multiplier
    monkeypatch.setattr(cadence, "_multiplier", lambda ratio: right(ratio * 1.05))
    with pytest.raises(eq.Error, match="integer steps from the simulation at 0"):
        compiled(nn.Sequential(nn.Linear(8, 16)), (8,))


def test_a_graph_with_a_scale_for_each_channel_is_lowered_in_float_and_says_so():
    x, quantizer = uniform(2, 8), eq.XNNPACKQuantizer()
    quantizer.set_global(eq.get_symmetric_quantization_config(is_per_channel=True))
    prepared = eq.prepare(eq.trace(nn.Sequential(nn.Linear(8, 4)).eval(), (x,)), quantizer)
    prepared(x)
    (line,) = eq.lower(eq.convert(prepared), x, "cadence").report.float_operators
    assert "one scale for the whole tensor" in line
