"""What is in the TFLite file: no wasted operators, and a flatbuffer that every reader takes."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from models import Net, small_cnn, sqnr, uniform
from torch import nn

import edgequant as eq
from edgequant._backends.tflite import writer

IMAGE = (4, 8, 12)


def conv(inputs=4, outputs=4, kernel=1, *options, **more):
    return nn.Conv2d(inputs, outputs, kernel, *options, **more)


def built(model, shape=IMAGE, target="litert", **options):
    data = uniform(8, *shape)
    build = eq.compile(model.eval(), data, target, effort="fast", **options)
    assert min(sqnr(model, build, [(data[:1],)])) > 25
    return build


def between_convs(run):
    return Net(lambda m, x: m.b(run(m.a(x))), a=conv(), b=conv())


TRANSPOSES = {
    "flatten_into_linear": (small_cnn, (3, 12, 10), 0),
    "squeeze_excite": (lambda: between_convs(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()), IMAGE, 0),
    "softmax_over_channels": (lambda: between_convs(lambda x: (x * 4).softmax(1)), IMAGE, 0),
    "split_and_cat": (lambda: between_convs(lambda x: torch.cat(x.chunk(2, 1)[::-1], 1)), IMAGE, 0),
    "channels_last_norm": (
        lambda: between_convs(lambda x: F.layer_norm(x.permute(0, 2, 3, 1), (4,)).permute(0, 3, 1, 2)),
        IMAGE,
        0,
    ),
    "patch_embedding": (
        lambda: Net(lambda m, x: m.b(m.a(x).flatten(2).transpose(1, 2)), a=conv(4, 6, 2, 2), b=nn.Linear(6, 5)),
        IMAGE,
        0,
    ),
    "conv1d_chain": (
        lambda: nn.Sequential(nn.Conv1d(4, 6, 3), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(6, 5, 2)),
        (4, 15),
        0,
    ),
    "channel_shuffle": (lambda: between_convs(lambda x: F.channel_shuffle(x, 2)), IMAGE, 1),
    "swapped_height_and_width": (lambda: between_convs(lambda x: x.transpose(2, 3)), IMAGE, 1),
}


@pytest.mark.parametrize("name", TRANSPOSES)
def test_only_unavoidable_transposes_remain(name):
    make, shape, count = TRANSPOSES[name]
    torch.manual_seed(0)
    assert built(make(), shape).report.operators.get("TRANSPOSE", 0) == count


def test_the_models_layout_costs_one_transpose_a_port_at_the_smallest_tensor(tmp_path):
    model = Net(lambda m, x: m.a(x * 2) + m.b(x.sigmoid()), a=conv(), b=conv())
    build = built(model, layout="model")
    build.save(tmp_path)
    about = json.loads((tmp_path / "manifest.json").read_text())
    assert [port["permutation"] for port in about["inputs"] + about["outputs"]] == [[0, 1, 2, 3]] * 2
    assert build.report.operators["TRANSPOSE"] == 2

    cropped = built(Net(lambda m, x: m.a(x[..., :2, :3]).sum((1, 2, 3)), a=conv()), layout="model")
    engine = Interpreter(model_content=cropped.files["tflite"])
    assert [1, 8, 12, 4] not in [tensor["shape"].tolist() for tensor in engine.get_tensor_details()]


def test_padding_activations_and_gates_fold_into_convolutions():
    model = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), conv(4, 6, 3, 2), nn.ReLU6(), conv(6, 5), nn.Hardsigmoid())
    assert built(model).report.operators == {"CONV_2D": 2}


def mobile_block():
    block = nn.Sequential(conv(4, 8), nn.Hardswish(), nn.AvgPool2d(2), conv(8, 8), nn.SiLU(), nn.AdaptiveAvgPool2d(1))
    return nn.Sequential(block, nn.Flatten(), nn.Linear(8, 5))


def products_and_sizes():
    return Net(lambda m, x: m.a(x).abs() @ (m.b(x) + 1).mT, a=conv(kernel=7, padding=3, groups=4), b=conv())


@pytest.mark.parametrize("model", [mobile_block, products_and_sizes])
def test_xnnpack_takes_all_of(model):
    build = built(model())
    assert "QUANTIZE" not in build.report.operators
    engine = Interpreter(model_content=build.files["tflite"])
    engine.allocate_tensors()
    [delegate] = [op for op in engine._get_ops_details() if op["op_name"] == "DELEGATE"]
    assert engine.get_input_details()[0]["index"] in delegate["inputs"]
    assert engine.get_output_details()[0]["index"] in delegate["outputs"]


@pytest.mark.parametrize(("npu", "layer"), [("ethos-u55-128", (3, 32, 7, 2, 3)), ("ethos-u85-256", (24, 96))])
def test_a_layer_on_few_channels_takes_fewer_npu_cycles_folded(npu, layer, tmp_path):
    model = nn.Sequential(conv(*layer), nn.ReLU())
    (tmp_path / "plain.toml").write_text(f'extends = "{npu}"\nrewrites = []\n')
    folded, plain = (built(model, (layer[0], 32, 48), target) for target in (npu, tmp_path / "plain.toml"))
    assert folded.report.npu.cycles < 0.8 * plain.report.npu.cycles


def test_buffers_are_aligned_and_tensors_named_after_modules():
    data = built(small_cnn(), (3, 12, 10)).files["tflite"]
    model, start = schema.Model.GetRootAs(data, 0), np.frombuffer(data, "uint8").ctypes.data
    assert data[4:8] == b"TFL3" and model.Version() == 3 and model.Buffers(0).DataLength() == 0
    offsets = [model.Buffers(i).DataAsNumpy().ctypes.data - start for i in range(1, model.BuffersLength())]
    assert len(offsets) > 5 and all(offset % 16 == 0 for offset in offsets)
    names = [model.Subgraphs(0).Tensors(i).Name().decode() for i in range(model.Subgraphs(0).TensorsLength())]
    assert {"input", "0.weight", "4.bias", "7.weight"} <= set(names) and len(set(names)) == len(names)


@pytest.mark.parametrize(("precision", "versions"), [("a8w8", [3, 2, 1, 4]), ("a16w8", [8, 3, 1, 7])])
def test_operator_versions_follow_the_types(precision, versions):
    model = schema.ModelT.InitFromPackedBuf(built(small_cnn(), (3, 12, 10), precision=precision).files["tflite"], 0)
    assert [code.version for code in model.operatorCodes] == versions


def test_a_file_beyond_the_flatbuffer_limit_is_refused(monkeypatch):
    monkeypatch.setattr(writer, "LARGEST_FILE", 500)
    with pytest.raises(eq.Error, match="flatbuffer"):
        built(small_cnn(), (3, 12, 10))
