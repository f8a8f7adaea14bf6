import json
import os
import sys
from pathlib import Path

import neutron_stand_in as stand_in
import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from executorch.exir._serialize._program import deserialize_pte_binary
from models import Net, sqnr, uniform
from torch import nn

import edgequant as eq
from edgequant._backends.neutron import converter as neutron
from edgequant._backends.tflite.runtimes import open_litert


def compiled(model, *shapes, **options):
    samples = [tuple(uniform(*shape) for shape in shapes) for _ in range(16)]
    build = eq.compile(model.eval(), samples, "neutron", effort="fast", **options)
    assert min(sqnr(model, build, samples)) > 25
    return build


def on_cpu(build):
    return [entry for entry in build.report.placement if entry.place == "cpu"]


def interrupted():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 1), nn.Upsample(scale_factor=3), nn.Conv2d(4, 3, 3))


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    """A PATH without the real converter."""
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


@pytest.fixture
def converter(path):
    if os.name != "posix":
        pytest.skip("The stand-in is started by a shell script.")
    script = path / "neutron-converter"
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{stand_in.__file__}" "$@"\n')
    script.chmod(0o755)


torch.manual_seed(0)
PRODUCTS = {
    "conv": (nn.Conv2d(4, 6, 3, padding=1), (1, 4, 6, 5)),
    "linear": (nn.Linear(8, 6), (2, 8)),
    "addmm": (Net(lambda m, x: torch.addmm(m.b, x, m.w), w=uniform(8, 6) / 2, b=uniform(6)), (2, 8)),
    "mm": (Net(lambda m, x: torch.mm(x, m.w), w=uniform(8, 6) / 2), (2, 8)),
}


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Tanh])
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_product_with_its_activation_is_one_partition(product, activation):
    layer, shape = PRODUCTS[product]
    build = compiled(nn.Sequential(layer, activation()), shape)
    assert not on_cpu(build)
    assert [stage["role"] for stage in json.loads(build.files["stages"])] == ["partition_0"]
    assert build.files["partition_0"] == build.files["tflite"]


@pytest.mark.parametrize(
    ("model", "shape", "operators"),
    [
        (nn.Conv1d(4, 6, 3), (1, 4, 9), {"CONV_2D": 1}),
        (nn.Conv2d(6, 9, 3, groups=3), (1, 6, 5, 4), {"CONV_2D": 3, "CONCATENATION": 1}),
        (nn.Conv2d(2, 6, 3, groups=2), (1, 2, 5, 4), {"CONV_2D": 2}),
        (nn.Conv2d(4, 4, 3, groups=4), (1, 4, 5, 4), {"DEPTHWISE_CONV_2D": 1}),
        (Net(lambda _, x: (x + 2) / 3), (1, 8), {"ADD": 1, "MUL": 1}),
    ],
)
def test_rewrites_keep_operators_on_the_npu(model, shape, operators):
    build = compiled(model, shape)
    assert not on_cpu(build)
    assert operators.items() <= dict(build.report.operators).items()


def test_too_many_groups_stay_on_the_cpu():
    (entry,) = on_cpu(compiled(nn.Sequential(nn.Conv2d(22, 22, 1, groups=11)), (1, 22, 2, 3)))
    assert (entry.module, entry.reason) == ("0", "the NPU has no grouped_conv")


def test_the_stages_of_a_saved_build_give_the_whole_files_result(tmp_path):
    compiled(interrupted(), (1, 2, 3, 4)).save(tmp_path / "build")
    build = eq.load(tmp_path / "build")
    stages = json.loads(build.files["stages"])
    assert [(s["role"], s["modules"]) for s in stages] == [
        ("partition_0", ["0"]),
        ("cpu_0", ["1"]),
        ("partition_1", ["2"]),
    ]
    (port,) = stages[0]["inputs"]
    x = np.random.default_rng(0).integers(-128, 128, port["shape"], port["dtype"])
    values = {port["name"]: x}
    for stage in stages:
        run = Interpreter(model_content=build.files[stage["role"]]).get_signature_runner()
        values |= run(**{port["name"]: values[port["name"]] for port in stage["inputs"]})
    np.testing.assert_array_equal(values[stages[-1]["outputs"][0]["name"]], open_litert(build.files["tflite"])([x])[0])


def test_without_the_converter_nothing_is_made_up():
    build = compiled(nn.Linear(4, 3), (1, 4))
    assert not {"neutron", "pte"} & set(build.files)
    assert any("eiq-neutron-sdk" in note for note in build.report.notes)


def test_the_converters_output_is_packed(converter):
    build = compiled(interrupted(), (1, 2, 3, 4))
    assert build.files["neutron"] == stand_in.converted(build.files["tflite"])
    program = deserialize_pte_binary(build.files["pte"]).program
    assert [delegate.id for delegate in program.execution_plan[0].delegates] == ["NeutronBackend"] * 2
    expected = [neutron.payload(stand_in.converted(build.files[f"partition_{index}"])) for index in range(2)]
    assert [entry.data for entry in program.backend_delegate_data] == expected
    assert any(check.file.startswith("model.pte") for check in build.report.checks)


SDK = """
from types import SimpleNamespace
from neutron_stand_in import converted

getNeutronTarget = str.upper
CompilationContext = lambda: SimpleNamespace(compilationOpts=SimpleNamespace())

def {function}(model, context):
    asked = dict(minNumOpsPerGraph=1, excludeGraphPasses="HoistSliceAboveTranspose,MergeTranspose")
    assert (context.targetOpts, vars(context.compilationOpts), type(model)) == ("IMXRT700", asked, list)
    return list(converted(bytes(model)))
"""


@pytest.mark.parametrize(("tool", "function"), [("compiler", "compileModel"), ("converter", "convertModel")])
def test_the_sdk_is_found_by_either_name_and_asked_as_executorch_asks(tool, function, converter, path, monkeypatch):
    source = (Path(stand_in.__file__).parent / "stored/build_version_1/model.tflite").read_bytes()
    (path / "neutron-converter").rename(path / f"neutron-{tool}")
    assert neutron.Converter.find().program == str(path / f"neutron-{tool}")

    (path / "eiq_neutron_sdk").mkdir()
    (path / "eiq_neutron_sdk" / f"neutron_{tool}.py").write_text(SDK.format(function=function))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(path), str(Path(stand_in.__file__).parent)]))
    monkeypatch.syspath_prepend(path)
    found = neutron.Converter.find()
    assert found.program is None and found(source, "imxrt700") == stand_in.converted(source)


@pytest.mark.parametrize(("extra_outputs", "version"), [(1, 0), (3, 1)])
def test_the_payload(extra_outputs, version):
    source = compiled(Net(lambda _, a, b: (a + b, a * b, a - b)), (1, 4), (1, 4)).files["tflite"]
    converted = stand_in.converted(source, extra_outputs)
    header = bytes([2, 3, 2, *[0] * 5, 1, 0, 2, 1, 0, version])
    blocks = (header, stand_in.MICROCODE, source, stand_in.KERNELS)
    assert neutron.payload(converted) == b"".join(block.ljust(-(-len(block) // 16) * 16, b"\0") for block in blocks)
    with pytest.raises(eq.Error, match="other inputs or outputs"):
        neutron.payload(stand_in.converted(source, 2))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("fails", "No licence"), ("writes nothing", "did not write"), ("cuts short", "did not write")],
)
def test_a_converter_that_fails_is_an_error(converter, monkeypatch, fault, message):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    with pytest.raises(eq.Error, match=message):
        compiled(nn.Linear(4, 3), (1, 4))


def test_a_partition_that_is_not_converted_whole_gives_no_pte(converter, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULT", "splits")
    build = compiled(nn.Linear(4, 3), (1, 4))
    assert "neutron" in build.files and "pte" not in build.files
    assert any("partition_0.tflite" in warning for warning in build.report.warnings)
