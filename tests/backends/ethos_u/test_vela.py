from importlib.util import find_spec
from pathlib import Path

import pytest
from tosa_graphs import RELU, U55, U85, Net, conv_as_tflite, spec

import edgequant as eq
from edgequant._backends.ethos_u.vela import compile_with_vela
from edgequant._backends.tosa.writer import write

SPEC = spec("TOSA-1.0+INT+int16+int4+u55")


def conv(**more):
    n = Net()
    n.conv(n.x(1, 24, 8, 16), 32, (1, 1), clamp=RELU, **more)
    return n


@pytest.fixture(scope="module")
def model():
    return conv_as_tflite(*conv().builder.nodes)


@pytest.fixture(scope="module")
def result(model):
    return compile_with_vela(model, ".tflite", **U55)


def test_result(result):
    assert result.data[4:8] == b"TFL3"
    assert (result.npu_operators, result.cpu_operators) == (1, [])
    assert result.inference_seconds == pytest.approx(result.cycles / 500e6, rel=1e-3)
    assert result.sram_kib >= 24 * 8 * 32 / 1024
    assert [layer.operator for layer in result.layers] == ["Conv2D", "Relu"]
    assert result.layers[-1].name == "conv, relu"
    assert sum(layer.cycles for layer in result.layers) == result.cycles


@pytest.mark.parametrize("mode", ["Sram_Only", "Shared_Sram", "Dedicated_Sram_384KB"])
def test_flash_is_the_weights_wherever_they_are(model, result, mode):
    placed = compile_with_vela(model, ".tflite", **U85 | {"memory_mode": mode})
    assert placed.flash_kib == pytest.approx(result.flash_kib, rel=0.2)
    assert (placed.dram_kib > 0) == mode.startswith("Dedicated")


def test_an_operator_on_the_cpu_has_its_reason():
    n = Net()
    n.conv(n.x(1, 64, 64, 40), 1, (64, 64), clamp=RELU)
    model = conv_as_tflite(*n.builder.nodes)
    result = compile_with_vela(model, ".tflite", **U55)
    ((operator, output, reason),) = result.cpu_operators
    assert (result.npu_operators, operator, output) == (0, "CONV_2D", "conv, relu")
    assert "sum" in reason.lower()
    with pytest.raises(eq.Error, match="CONV_2D"):
        compile_with_vela(model, ".tflite", raw=True, **U55)


def test_a_relative_config_file_is_the_users(model, result, tmp_path, monkeypatch):
    arms = Path(find_spec("ethosu.vela").origin).parents[1] / "config_files/Arm/vela.ini"
    (tmp_path / "my board").mkdir()
    (tmp_path / "my board/vela.ini").write_text(arms.read_text().replace("core_clock=500e6", "core_clock=250e6"))
    monkeypatch.chdir(tmp_path)
    slower = compile_with_vela(model, ".tflite", config_file="my board/vela.ini", **U55)
    assert slower.inference_seconds == pytest.approx(2 * result.inference_seconds, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory_mode": "Plenty"}, "Memory_Mode.Plenty not found"),
        ({"flags": ["--optimise", "Everything"]}, "Everything"),
        ({"flags": ["--version"]}, "did not write"),
        ({"flags": ["--memory=Sram_Only"]}, "would be overridden"),
        ({"flags": "--optimise Size"}, "list of words"),
    ],
)
def test_bad_options(model, options, cause):
    with pytest.raises(eq.Error, match=cause):
        compile_with_vela(model, ".tflite", **U55 | options)


def test_a_damaged_model_does_not_end_this_process(model):
    with pytest.raises(eq.Error, match="Failed to load"):
        compile_with_vela(model[:200], ".tflite", **U55)


def test_a_conv_with_relu_costs_the_same_from_tosa(result):
    assert compile_with_vela(write(conv().graph(), SPEC), ".tosa", **U55).cycles == result.cycles


@pytest.mark.parametrize("npu", [U55, U85], ids=["u55", "u85"])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_network_from_tosa_is_one_command_stream(dtype, npu):
    n = Net(dtype)
    x = n.function("hardswish", n.conv(n.x(1, 21, 18, 3), 8, (3, 3), (4, 4), ((1, 1), (1, 1)), top=7))
    y = n.conv(x, 8, (3, 3), padding=((1, 1), (1, 1)), groups=8, clamp=RELU)
    y = n.binary("mul", y, n.function("sigmoid", n.reduce("mean", y, (1, 2))))
    y = n.resize(n.pool("max_pool", n.binary("add", x, y), (2, 2), (2, 2)), (6, 4), "nearest")
    result = compile_with_vela(write(n.graph(n.softmax(n.linear(y, 5))), SPEC), ".tosa", **npu)
    assert (result.npu_operators, result.cpu_operators) == (1, [])
    # The rescaling around the sum and the product is fused into them.
    names = [layer.name.partition("#")[0] for layer in result.layers]
    assert (names.count("add"), names.count("mul")) == (1, 1)
