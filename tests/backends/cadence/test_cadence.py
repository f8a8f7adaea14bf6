"""Programs of Cadence's fused operators. No host runs them, so the file's own arguments are read back."""

import math
import re
from importlib.resources import files

import pytest
import torch
import torch.nn.functional as F
from models import Net, small_cnn, trained, uniform
from torch import nn

import edgequant as eq
from edgequant._backends.cadence import calls as cadence, kernels as cadence_kernels
from edgequant._targets import load_target

serialization = pytest.importorskip("executorch.exir._serialize._program")


def compiled(model, shape, target="cadence", **options):
    torch.manual_seed(0)
    return eq.compile(model.eval(), uniform(32, *shape), target, effort="fast", **options)


def calls(build, name):
    """The arguments of each call of an operator in the file."""
    plan = serialization.deserialize_pte_binary(build.files["pte"]).program.execution_plan[0]
    made = (each.instr_args for each in plan.chains[0].instructions if hasattr(each.instr_args, "op_index"))
    return [[plan.values[i].val for i in call.args] for call in made if plan.operators[call.op_index].name == name]


@pytest.fixture(scope="module")
def cnn():
    return compiled(small_cnn(), (3, 12, 10))


def test_a_cnn_is_fused_from_end_to_end(cnn):
    fused = {"quantized_conv2d_nchw": 2, "quantized_max_pool2d_nhwc": 1, "quantized_linear": 1}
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


def everything():
    """Each fused operator, and each case that a library lacks or gets wrong."""

    def run(m, x):
        y = m.line(F.pad(x, (2, -1), value=0.25))
        z = m.norm(F.max_pool1d(y, 2, ceil_mode=True) + m.offset)
        image = m.grouped(m.up(z[:, :4, None]).relu())
        pools = F.avg_pool2d(image, 2, padding=1), F.max_pool2d(image, 2, 2, 1, ceil_mode=True), image.mean((2, 3))
        wide = z[:, :1, :2] @ y[:, :2]
        return z.relu() @ m.wide(y).permute(0, -1, -2)[0], m.plain(z.clamp(-1, 1)), wide, *pools

    torch.manual_seed(0)
    parts = {"line": nn.Conv1d(4, 6, 4, padding="same", groups=2), "norm": trained(nn.LayerNorm(6))}
    parts |= {"offset": torch.randn(6, 1), "wide": nn.Linear(11, 6), "plain": nn.LayerNorm((6, 6), 1e-5, False)}
    return Net(run, **parts, up=nn.ConvTranspose2d(4, 4, 3, 2), grouped=nn.Conv2d(4, 4, 1, groups=2))


def registered(target):
    """By Cadence's own list, in ExecuTorch's wheel."""
    name = target.replace("cadence", "functions").replace("-", "_")
    listing = (files("executorch.backends.cadence.aot") / f"{name}.yaml").read_text()
    return set(re.findall(r"^- (?:op|func): ([\w:.]+)", listing, re.MULTILINE))


@pytest.mark.parametrize(
    "target", [pytest.param("cadence", marks=pytest.mark.exhaustive), "cadence-hifi", "cadence-vision"]
)
def test_a_program_calls_only_what_its_library_registers_and_gets_right(target):
    assert set(load_target(target).library.operators) <= registered(target)
    build = compiled(everything(), (4, 10), target)
    plan = serialization.deserialize_pte_binary(build.files["pte"]).program.execution_plan[0]
    assert {f"{each.name}.{each.overload}".removeprefix("aten::") for each in plan.operators} <= registered(target)
    assert min(output.sqnr_db for output in build.report.outputs) > 22
    assert [line.split()[0] for line in build.report.float_operators] == ["add"] * (target == "cadence-vision")

    assert all(given[6].int_val in (1, given[0].sizes[1]) for given in calls(build, "cadence::quantized_conv2d_nchw"))
    for left, _, right, *_, transposed, _, _ in calls(build, "cadence::quantized_matmul"):
        assert transposed.bool_val and right.sizes[-2] <= math.prod(left.sizes[-2:])
    assert all(
        plan.values[at].val.int_val >= 0 for given in calls(build, "aten::permute_copy") for at in given[1].items
    )


def test_a_convolution_whose_multiplier_hifi_cannot_hold_runs_in_float():
    layer = nn.Conv1d(2, 1, 1, bias=False)
    layer.weight.data = torch.tensor([[[1.0], [-1.0]]])
    x = uniform(32, 1, 5) + 1e-3 * uniform(32, 2, 5)
    (line,) = eq.compile(nn.Sequential(layer).eval(), x, "cadence-hifi", effort="fast").report.float_operators
    assert line.startswith("conv in 0: HiFi's convolution needs")


def test_an_operator_without_a_form_is_refused_unless_the_firmware_has_it(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), Net(lambda _, x: x.floor()))
    with pytest.raises(eq.Error, match=r"needs floor.out \(in 1\), which the kernel library of cadence does not"):
        compiled(model, (4,))
    (tmp_path / "board.toml").write_text('format_version = 1\nextends = "cadence"\nlibrary.also = ["floor.out"]')
    assert "aten::floor" in compiled(model, (4,), tmp_path / "board.toml").report.operators


@pytest.mark.parametrize(("io", "dtype"), [("uint8", "uint8"), ("float", "float32")])
def test_a_float_operator_is_listed_and_converted_around(io, dtype):
    torch.manual_seed(0)
    build = compiled(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 4)), (8,), io=io)
    assert build.report.float_operators == ("gelu in 1: cadence has no integer kernel for it",)
    assert build.report.operators["cadence::dequantize_per_tensor"] == 1 + (io == "float")
    assert {port.dtype for port in build.report.interface} == {dtype} and build.report.sqnr_db > 30


def test_a_wrong_argument_is_an_error(monkeypatch):
    right = cadence.multiplier
    monkeypatch.setattr(cadence, "multiplier", lambda ratio: right(ratio * 1.05))
    with pytest.raises(eq.Error, match="integer steps from the simulation at 0"):
        compiled(nn.Sequential(nn.Linear(8, 16)), (8,))


def test_a_graph_with_a_scale_for_each_channel_is_lowered_in_float_and_says_so():
    x, quantizer = uniform(2, 8), eq.XNNPACKQuantizer()
    quantizer.set_global(eq.get_symmetric_quantization_config(is_per_channel=True))
    prepared = eq.prepare(eq.trace(nn.Sequential(nn.Linear(8, 4)).eval(), (x,)), quantizer)
    prepared(x)
    (line,) = eq.lower(eq.convert(prepared), x, "cadence").report.float_operators
    assert "one scale for the whole tensor" in line
