"""eq.compile as a user calls it: its inputs in every form, its options, and its refusals."""

import copy
import json
import weakref

import numpy as np
import pytest
import torch
from models import Net, small_cnn, sqnr, uniform
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import edgequant as eq

MODEL = small_cnn()
DATA, LABELS = uniform(24, 3, 12, 10), torch.arange(24) % 5


def fast(model=MODEL, calibration=DATA, target="litert", **options):
    return eq.compile(model, calibration, target, effort="fast", **options)


def manifest(build, folder):
    build.save(folder)
    return json.loads((folder / "manifest.json").read_text())


@pytest.fixture(scope="module")
def plain():
    return fast()


class TwoInputs(nn.Module):
    def forward(self, image, offset, scale=None):
        return {"sum": image + offset, "parts": (image * 2, None)}


FORMS = {
    "array": lambda: DATA.numpy(),
    "float64": lambda: DATA.double().numpy(),
    "channels_last": lambda: DATA.permute(0, 2, 3, 1).contiguous(),
    "uneven_batches": lambda: DATA.split([5, 1, 18]),
    "generator": lambda: (batch for batch in DATA.split(7)),
    "loader_with_labels": lambda: DataLoader(TensorDataset(DATA, LABELS), batch_size=5),
    "dataset": lambda: TensorDataset(DATA, LABELS),
    "samples_without_batch_axis": lambda: list(DATA),
    "tuple_with_labels": lambda: (DATA, LABELS),
    "dicts": lambda: [{"label": y, "input": x} for x, y in zip(DATA.split(8), LABELS.split(8), strict=True)],
    "dict_with_other_names": lambda: {"image": DATA, "label": LABELS},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_calibration_gives_the_same_file(form, plain):
    assert fast(calibration=FORMS[form]()).files["tflite"] == plain.files["tflite"]


def test_calibration_can_be_a_path(plain, tmp_path):
    np.save(tmp_path / "data.npy", DATA.numpy())
    assert fast(calibration=tmp_path / "data.npy").files["tflite"] == plain.files["tflite"]


def test_a_stream_is_not_kept():
    seen, most = [], 0

    def batches():
        nonlocal most
        for _ in range(200):
            batch = uniform(4, 3, 12, 10).numpy()
            seen.append(weakref.ref(batch))
            most = max(most, sum(reference() is not None for reference in seen))
            yield batch

    fast(calibration=batches())
    assert most <= 4


def test_the_model_is_left_as_it_was(plain):
    model = copy.deepcopy(MODEL).train()
    model[2].eval()
    before = copy.deepcopy(model.state_dict())
    build = eq.compile(model, DATA)
    assert [part.training for part in model] == [index != 2 for index in range(len(model))]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert any("training mode" in note for note in build.report.notes)
    assert fast(model).files["tflite"] == plain.files["tflite"]


@pytest.mark.parametrize("dynamic", [None, ({0: torch.export.Dim.AUTO},)])
def test_an_exported_program_compiles(dynamic):
    program = torch.export.export(MODEL, (DATA[: 2 if dynamic else 1],), dynamic_shapes=dynamic)
    assert sqnr(MODEL, fast(program, example_inputs=(DATA[:1],)), [(DATA[:1],)])[0] > 30


def test_example_inputs_set_the_batch(tmp_path):
    build = fast(example_inputs=DATA[:5])
    assert manifest(build, tmp_path)["inputs"][0]["model_shape"] == [5, 3, 12, 10]
    assert sqnr(MODEL, build, [(DATA[5:10],)])[0] > 30


@pytest.mark.parametrize(("io", "dtype"), [("integer", "int8"), ("uint8", "uint8"), ("float", "float32")])
@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
def test_io_changes_the_interface_and_not_the_result(io, dtype, target, plain, tmp_path):
    build = fast(target=target, io=io)
    about = manifest(build, tmp_path)
    assert {port["dtype"] for port in about["inputs"] + about["outputs"]} == {dtype}
    assert not build.report.float_operators
    torch.testing.assert_close(build(DATA), plain(DATA), rtol=0, atol=0.02)


def test_names_and_structure_are_the_models(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    build = fast(TwoInputs(), {"offset": DATA.flip(0), "image": DATA, "labels": LABELS})
    signature = Interpreter(model_content=build.files["tflite"]).get_signature_list()["serving_default"]
    assert signature == {"inputs": ["image", "offset"], "outputs": ["parts_0", "sum"]}
    result = build(offset=DATA[:1], image=DATA[1:2])
    assert result["parts"][1] is None
    torch.testing.assert_close(result["sum"], DATA[:1] + DATA[1:2], rtol=0, atol=0.03)


@pytest.mark.parametrize("target", ["litert", "tflite-micro", "tosa"])
def test_unused_inputs_and_constant_outputs(target):
    model = Net(lambda m, x, y: (y, m.table * 2, y), table=torch.randn(3, 2))
    samples = [(uniform(1, 4), uniform(1, 5)) for _ in range(8)]
    build = fast(model, samples, target)
    assert min(sqnr(model, build, samples)) > 35


def test_a_float_override_leaves_only_that_module_in_float():
    build = fast(overrides={"3": None, "7": None})
    assert [entry.split(" (")[0] for entry in build.report.float_operators] == ["max_pool in 3", "linear in 7"]
    assert sqnr(MODEL, build, [(DATA[:1],)])[0] > 30


@pytest.mark.parametrize("cell", [nn.LSTM(5, 4), nn.GRU(5, 4)])
def test_a_recurrent_state_has_one_scale_in_and_out(cell, tmp_path):
    def step(m, x, *state):
        y, state = m.cell(x, state if len(state) > 1 else state[0])
        return y, state

    states = 2 if isinstance(cell, nn.LSTM) else 1
    samples = [(uniform(3, 1, 5), *(uniform(1, 1, 4) * 0.2 for _ in range(states))) for _ in range(16)]
    about = manifest(fast(Net(step, cell=cell), samples), tmp_path)
    for before, after in zip(about["inputs"][1:], about["outputs"][1:], strict=True):
        assert (before["scale"], before["zero_point"]) == (after["scale"], after["zero_point"])


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.exhaustive
def test_recurrent_weights_are_stored_once(effort):
    model = Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(8, 96, batch_first=True))
    sizes = [len(eq.compile(model, uniform(32, steps, 8), effort=effort).files["tflite"]) for steps in (2, 4)]
    assert sizes[1] - sizes[0] < 2 * model.rnn.weight_hh_l0.numel()


def test_unsupported_operators_are_named_together_before_calibration():
    def batches():
        yield DATA
        pytest.fail("calibration started")

    parts = {"first": Net(lambda _, x: x.lgamma()), "second": Net(lambda _, x: x.mode(1).values)}
    with pytest.raises(eq.Error, match=r"(?s)lgamma in first \(.*\.py:\d+\).*mode in second"):
        fast(Net(lambda m, x: m.second(m.first(x)), **parts), batches())


def _with(value, sample):
    data = DATA.clone()
    data[sample, 1, 2, 3] = value
    return data


REFUSALS = {
    r"sample 17 has NaN in input 'input'": lambda: fast(calibration=_with(np.nan, 17)),
    r"sample 0 has infinity": lambda: fast(calibration=_with(np.inf, 0)),
    r"sample 3, log in forward .* gives NaN": lambda: fast(Net(lambda _, x: (x + 2).log()), _with(-5, 3)),
    r"is empty": lambda: fast(calibration=[]),
    r"data is empty": lambda: fast(calibration=DATA[:0]),
    r"does not run on inputs of shape float32\[1, 3, 12, 7\]": lambda: fast(calibration=DATA[..., :7]),
    r"item 1 gives input 'input' the shape \[24, 3, 12, 7\]": lambda: fast(calibration=[DATA, DATA[..., :7]]),
    r"uint8": lambda: fast(calibration=(DATA * 100).byte()),
    r"load_state_dict": lambda: fast(MODEL.state_dict()),
    r"cannot trace Net at .*test_compile.py:\d+": lambda: fast(Net(lambda _, x: x if x.sum() > 0 else -x)),
    r"training mode|model.eval\(\)": lambda: fast(torch.export.export(copy.deepcopy(MODEL).train(), (DATA[:2],))),
    r"Did you mean 'ethos-u55-128'": lambda: fast(target="ethos-u55-127"),
    r"not a precision": lambda: fast(precision="int8"),
    r"does not run dynamic": lambda: fast(precision="dynamic"),
    r"layout must be": lambda: fast(layout="nhwc"),
    r"io='uint8' needs 8-bit": lambda: fast(io="uint8", precision="a16w8"),
    r"'head' matches no module": lambda: fast(overrides={"head": None}),
    r"folds into the layer before": lambda: fast(overrides={nn.BatchNorm2d: None}),
    r"does not use Vela": lambda: fast(memory_mode="Sram_Only"),
    r"static shapes only": lambda: fast(dynamic_shapes=({0: torch.export.Dim.AUTO},)),
    r"unrolls to 2000 steps": lambda: fast(
        Net(lambda m, x: m.rnn(x)[0], rnn=nn.RNN(2, 2)), [uniform(2000, 1, 2)], example_inputs=uniform(2000, 1, 2)
    ),
}


# Exporting so many steps is slow.
@pytest.mark.parametrize(
    "message", [pytest.param(each, marks=pytest.mark.exhaustive if "unrolls" in each else ()) for each in REFUSALS]
)
def test_bad_input_gets_a_clear_error(message):
    with pytest.raises(eq.Error, match=message):
        REFUSALS[message]()
