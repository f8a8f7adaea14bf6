"""Static int8 programs for XNNPACK, in ExecuTorch's runtime. Lowering is slow, so one model holds many operators."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import Net, small_cnn, sqnr, uniform
from torch import nn

import edgequant as eq
from edgequant._backends.xnnpack import backend

runtime = pytest.importorskip("executorch.runtime")


def compiled(model, *shapes, **options):
    torch.manual_seed(0)
    samples = [tuple(uniform(*shape) for shape in shapes) for _ in range(32)]
    build = eq.compile(model.eval(), samples, "xnnpack", effort="fast", **options)
    return build, sqnr(model, build, samples[:8])


@pytest.fixture(scope="module")
def cnn():
    return compiled(small_cnn(), (1, 3, 12, 10))


def test_a_cnn_is_one_integer_delegate(cnn):
    build, (decibels,) = cnn
    report = build.report
    assert decibels > 30
    assert report.operators == {"XnnpackBackend": 1}
    assert not report.float_operators and not report.undelegated
    assert (report.measured_in, report.checks[0].runtime) == ("ExecuTorch", "ExecuTorch")
    assert report.checks[0].worst_steps <= 1


def test_the_file_carries_the_manifests_scales(cnn, tmp_path):
    cnn[0].save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    program = runtime.Runtime.get().load_program(tmp_path / manifest["files"]["pte"])
    for name, port in (("input0", manifest["inputs"][0]), ("output0", manifest["outputs"][0])):
        told = [program.load_method(f"{name}_{key}").execute([])[0] for key in ("scale", "zp", "dtype")]
        assert (port["dtype"], told) == ("int8", [port["scale"], port["zero_point"], 1])
    x = uniform(1, 3, 12, 10)
    assert torch.equal(eq.load(tmp_path)(x), cnn[0](x))


@pytest.mark.parametrize(("io", "dtype"), [("uint8", "uint8"), ("float", "float32")])
@pytest.mark.exhaustive
def test_other_interfaces_give_the_same_results(cnn, io, dtype):
    build, _ = compiled(small_cnn(), (1, 3, 12, 10), io=io)
    x = uniform(1, 3, 12, 10)
    assert {port.dtype for port in build.report.interface} == {dtype}
    torch.testing.assert_close(build(x), cnn[0](x))


def test_integer_operators_in_their_rarer_forms_are_delegated():
    def run(m, x):
        y = m.padded(F.pad(x, (0, 1, 2, 0))).clamp(-0.2, 0.3)
        z = m.same(x)
        return (
            m.up(y),
            (z * x).clamp(0.05, 0.4) - z.relu(),
            torch.cat([y, F.relu6(y + y)], 1).mean((2, 3)) @ m.matrix,
            F.adaptive_avg_pool1d(m.line(z[:, :, 3]), 1).squeeze(-1),
            F.max_pool2d(z, 2).transpose(1, 3)[:, 1:].flatten(1),
            F.max_pool1d(m.line(z[0, :, 3]), 3, 2, 1),
            F.max_pool2d(m.up(y[0]), 2),
        )

    torch.manual_seed(0)
    parts = {"padded": nn.Conv2d(4, 6, 3, 2), "same": nn.Conv2d(4, 4, (2, 3), padding="same", groups=4)}
    parts |= {"up": nn.ConvTranspose2d(6, 3, 2, 2), "line": nn.Conv1d(4, 5, 3), "matrix": torch.randn(12, 3)}
    build, decibels = compiled(Net(run, **parts), (1, 4, 9, 12))
    assert min(decibels) > 27
    assert build.report.operators == {"XnnpackBackend": 1}
    assert not build.report.float_operators
    assert build.report.checks[0].worst_steps <= 1


def test_what_stays_float_is_listed_with_its_reason():
    def run(m, x):
        y, tiny = m.first(x), m.tiny(x)  # As an output too, the tiny one must keep its fine scale.
        return m.last(m.norm(y).cumsum(-1).erf()), m.skipped(y), y + tiny, tiny

    parts = {name: nn.Linear(8, 8) for name in ("first", "last", "skipped", "tiny")}
    for parameter in parts["tiny"].parameters():
        parameter.data *= 1e-5
    model = Net(run, norm=nn.LayerNorm(8), **parts)
    build, decibels = compiled(model, (2, 8), overrides={"skipped": None})
    in_float, portable = "\n".join(build.report.float_operators), "\n".join(build.report.undelegated)
    assert min(decibels) > 20
    assert "layer_norm in norm: xnnpack has no integer kernel" in in_float
    assert "linear in skipped: name 'skipped'" in in_float
    assert "add in forward: the ratio of its scales" in in_float
    assert "layer_norm in norm: XNNPACK has no such operator" in portable


def test_float_operators_get_the_order_of_axes_that_they_need():
    model = Net(lambda m, x: (m.conv(x).softmax(-1), F.avg_pool2d(x[0], 2)), conv=nn.Conv2d(4, 6, 1))
    build, decibels = compiled(model, (1, 4, 9, 12))
    assert min(decibels) > 35
    assert build.report.undelegated == ("avg_pool2d in forward: XNNPACK takes it only on a batch of images",)


def test_a_ratio_beyond_xnnpacks_limits_would_not_work(monkeypatch):
    """So the check above is needed, and such a file is no build."""
    monkeypatch.setattr("edgequant._backends.xnnpack.forms.RATIOS", {})
    quantized = torch.ops.quantized_decomposed

    def rounded(x, scale):
        settings = scale, 0, -128, 127, torch.int8
        return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *settings), *settings)

    model = Net(lambda _, x, y: rounded(rounded(x, 1e-2) + rounded(y, 1e-2), 1e-9))
    with pytest.raises(eq.Error, match=r"ExecuTorch (does not load|failed to run|disagrees)"):
        eq.lower(model, (uniform(1, 4), uniform(1, 4)), "xnnpack")


def test_a_file_that_disagrees_is_an_error(monkeypatch):
    real = backend.open_executorch

    def off_by_a_tenth(data):
        run = real(data)
        return lambda arrays: [(y * 0.9).astype(np.int8) for y in run(arrays)]

    monkeypatch.setattr(backend, "open_executorch", off_by_a_tenth)
    with pytest.raises(eq.Error, match="disagrees with the simulation at the output 'output'"):
        compiled(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), (4, 8))


def test_tiny_channels_keep_their_own_scales():
    """A floor of 2^-12 under each scale would round these rows to zero."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 8, bias=False))
    model[0].weight.data *= 1e-4
    assert compiled(model, (1, 16))[1][0] > 35


@pytest.mark.exhaustive
def test_a_graph_from_executorchs_own_quantizer_is_lowered():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as theirs
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 8), nn.LayerNorm(8)).eval()
    x = uniform(1, 3, 4, 4)
    quantizer = theirs.XNNPACKQuantizer().set_global(theirs.get_symmetric_quantization_config(is_per_channel=True))
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x)
    converted = convert_pt2e(prepared)
    build = eq.lower(converted, x, "xnnpack")
    torch.testing.assert_close(build(x), converted(x), atol=1e-4, rtol=0)
    assert [port.dtype for port in build.report.interface] == ["int8", "float32"]
    assert [line.split()[0] for line in build.report.float_operators] == ["layer_norm"]
