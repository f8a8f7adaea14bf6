import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

import edgequant as eq
from edgequant._cli import app, models

FACTORIES = """
import torch
from torch import nn

def build():
    print("a model that talks")
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 4 * 6, 10))

def with_example():
    return build(), torch.zeros(2, 3, 6, 8)

def weights():
    return build().state_dict()

def broken():
    return open("absent.pth")

def closeness(model):
    samples = torch.rand(8, 3, 6, 8, generator=torch.Generator().manual_seed(0))
    return -(model(samples) - build()(samples)).abs().max()

class Frozen(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 3)

    def train(self, mode=True):
        super().train(mode)

    def forward(self, x):
        return super().forward(x.float() / 255)

def takes_bytes():
    return Frozen(), torch.zeros(1, 3, 6, 8, dtype=torch.uint8)

class Pair(nn.Module):
    def forward(self, left, right):
        return {"file": left + right, "product": left * right}
"""
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 6, 8, 3), np.uint8)
SAMPLES = PIXELS.transpose(0, 3, 1, 2).astype(np.float32) / 255
COMPILE = ("compile", "cli_nets:build", "-c", "samples.npy", "-o", "out", "--effort", "fast")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("EDGEQUANT_TRACEBACK", raising=False)
    (tmp_path / "cli_nets.py").write_text(FACTORIES)
    np.save("samples.npy", SAMPLES)
    (tmp_path / "photos").mkdir()
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(f"photos/{index}.png")
    yield
    sys.modules.pop("cli_nets", None)


def succeeds(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in words else result.stdout


def fails(*words, status=1):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == status and "Traceback" not in result.output, result.output
    return json.loads(result.stdout)["error"] if "--json" in words else result.output


def compiling(model, *words):
    return "compile", model, *COMPILE[2:], *words


def float_model():
    return models.load_model("cli_nets:build").model


def imports_of(*words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "edgequant", *words], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("words", [["compile", "--help"], ["targets"]])
def test_help_and_targets_need_no_torch(words):
    assert {"typer", "torch"} & imports_of(*words) == {"typer"}


def test_targets_and_version():
    listed = {target["name"]: target for target in succeeds("targets", "--json")}
    assert "a8w8" in listed["litert"]["precisions"] and "tflite" in listed["litert"]["formats"]
    assert all(name in succeeds("targets") for name in listed)
    assert succeeds("--version") == f"edgequant {eq.__version__}\n"


def test_compile_then_run(monkeypatch):
    assert "Saved in out: model.tflite" in succeeds(*COMPILE)
    expected = eq.load("out")(SAMPLES)
    torch.testing.assert_close(expected, float_model()(torch.from_numpy(SAMPLES)), atol=0.02, rtol=0)
    results = succeeds("run", "out", "samples.npy", "--json")
    assert [result["outputs"]["output"] for result in results] == expected.tolist()
    line = succeeds("run", "out", "samples.npy").splitlines()[3]
    assert line.startswith(f"samples.npy[3]  output: largest [{expected[3].argmax()}]")
    assert "torch" not in imports_of("run", "out", "samples.npy")
    assert "does not record how images" in fails("run", "out", "photos")
    assert succeeds("run", "out", "photos/3.png", "--white", "1", "--json")[0]["outputs"] == results[3]["outputs"]
    monkeypatch.setattr(np, "save", lambda *_: Path("/absent/file").write_text(""))
    assert "Could not write" in fails("run", "out", "samples.npy", "-o", "y.npz") and not Path("y.npz").exists()


def test_images_give_the_build_that_their_arrays_give_and_run_prepares_them_alike():
    np.save("samples.npy", (SAMPLES - 0.5) / 0.25)
    succeeds(*COMPILE)
    result = succeeds(*COMPILE, "-c", "photos", "-o", "other", "--mean", "0.5,0.5,0.5", "--std", "0.25", "--json")
    assert result["manifest"]["pixels"]["std"] == [0.25]
    assert eq.load("other").files["tflite"] == eq.load("out").files["tflite"]
    succeeds("run", "other", "photos", "--out", "outputs.npz")
    assert np.array_equal(np.load("outputs.npz")["output"], eq.load("out")(np.load("samples.npy")))
    assert "new .npz" in fails("run", "other", "photos", "--out", "outputs.npz")


def test_a_build_for_raw_pixels_takes_bytes_and_run_gives_them():
    result = succeeds(*COMPILE, "-c", "photos", "--mean", "0.5", "--std", "0.25", "--raw-pixels", "--json")
    assert result["manifest"]["pixels"]["raw"] and result["manifest"]["inputs"][0]["dtype"] == "uint8"
    succeeds("run", "out", "photos", "--out", "outputs.npz")
    assert np.array_equal(np.load("outputs.npz")["output"], eq.load("out")(np.rint(SAMPLES * 255).astype("uint8")))
    [result] = succeeds("evaluate", "out", "--model", COMPILE[1], "--data", "photos", "--json")
    assert result["sqnr_db"] > 35
    assert "--raw-pixels needs the scale" in fails(*COMPILE, "--raw-pixels")


def test_an_exported_program_keeps_its_shapes():
    torch.export.save(torch.export.export(float_model(), (torch.zeros(5, 3, 6, 8),)), "model.pt2")
    assert succeeds(*compiling("model.pt2", "--json"))["manifest"]["inputs"][0]["model_shape"] == [5, 3, 6, 8]
    assert len(succeeds("run", "out", "samples.npy", "--json")) == len(SAMPLES)
    assert "Exporting fixed" in fails(*compiling("model.pt2", "--input-shape", "1,3,6,8"))


def test_options_reach_the_compiler():
    options = ("--io", "float", "--layout", "model", "--device", "cpu", "--json")
    (port,) = succeeds(*compiling("cli_nets.py:with_example", *options))["manifest"]["inputs"]
    assert (port["shape"], port["dtype"]) == ([2, 3, 6, 8], "float32")
    options = ("--input-shape", "3x3x6x8", "--override", "Conv2d=a16w8", "--override", "3=float", "--json")
    result = succeeds(*COMPILE, *options)
    (port,) = result["manifest"]["inputs"]
    assert (port["model_shape"], port["dtype"]) == ([3, 3, 6, 8], "int16")
    assert result["report"]["float_operators"] and result["report"]["effort"] == "fast"


def test_a_budget_and_the_replay_of_its_recipe():
    budget = ("--flash-kib", "50", "--min-sqnr-db", "20", "--metric", "cli_nets.py:closeness", "--max-drop", "0.1")
    goals = succeeds(*COMPILE, *budget, "--seed", "3", "--json")["report"]["goals"]
    assert [goal["limit"] for goal in goals] == [50, 20, -0.1]
    recipe = Path("out/recipe.toml")
    assert "seed 3" in recipe.read_text()
    recipe.write_text(recipe.read_text().replace('3 = "a8w8"', '3 = "a8w4"'))
    assert "a8w4 (the recipe): 3" in succeeds(*COMPILE, "--recipe", str(recipe))


def test_settings_reach_vela():
    pytest.importorskip("ethosu")
    settings = ("-t", "ethos-u55-64", "--system-config", "Ethos_U55_Deep_Embedded", "--memory-mode", "Sram_Only")
    report = succeeds(*COMPILE, *settings, "--vela-flag=--arena-cache-size=65536", "--json")["report"]
    assert (report["npu"]["system_config"], report["npu"]["memory_mode"]) == settings[3::2]
    assert "arena_cache_bytes = 65536" in report["recipe"]


def test_several_inputs_and_outputs():
    left, right = SAMPLES[:, 0, 0], -SAMPLES[:, 1, 0]
    np.savez("pair.npz", right=right, labels=np.arange(24), left=left)
    succeeds(*compiling("cli_nets:Pair", "-c", "pair.npz"))
    succeeds("run", "out", "pair.npz", "-o", "outputs.npz")
    np.testing.assert_allclose(np.load("outputs.npz")["file"], left + right, atol=0.02)
    np.testing.assert_allclose(np.load("outputs.npz")["product"], left * right, atol=0.02)


def test_a_timm_model_brings_its_shape_and_preparation(monkeypatch):
    timm = pytest.importorskip("timm")
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: create(name, pretrained=not pretrained))
    loaded = models.load_model("timm:test_resnet")
    about = loaded.model.pretrained_cfg
    assert loaded.shapes == ((1, *about["input_size"]),) and not loaded.model.training
    assert (loaded.pixels.mean, loaded.pixels.crop_fraction) == (about["mean"], about["crop_pct"])
    assert "Did you mean 'resnet18'" in fails(*compiling("timm:resnet_18"))


def test_a_torchvision_checkpoint_brings_its_classes_and_preparation():
    torchvision = pytest.importorskip("torchvision")
    trained = torchvision.models.squeezenet1_1(num_classes=3)
    torch.save(trained.state_dict(), "tuned.pth")
    loaded = models.load_model("torchvision:squeezenet1_1", Path("tuned.pth"))
    torch.testing.assert_close(loaded.model.state_dict(), trained.state_dict())
    assert (loaded.shapes, loaded.pixels.crop_fraction, loaded.pixels.std[0]) == (((1, 3, 224, 224),), 0.875, 0.229)
    assert "Did you mean 'resnet18'" in fails(*compiling("torchvision:resnet_18"))


def test_weights_are_found_wherever_a_checkpoint_keeps_them(capsys):
    weights = {name: tensor + 1 for name, tensor in float_model().state_dict().items()}
    save_file(weights, "a.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module._orig_mod.{k}": v for k, v in weights.items()}}, "b.ckpt")
    torch.save({"ema": float_model().state_dict(), "model": weights}, "c.pt")
    for name in ("a.safetensors", "b.ckpt", "c.pt"):
        torch.testing.assert_close(models.load_model("cli_nets:build", Path(name)).model.state_dict(), weights)
    assert "'model.' was taken, and not 'ema.'" in capsys.readouterr().err
    for content, cause in [
        (float_model(), "holds a pickled torch.nn.modules.container.Sequential"),
        ({"0.bias": weights["0.bias"]}, "lacks 3 of the model's tensors"),
        (weights | {"0.bias": torch.ones(9)}, "size mismatch for 0.bias"),
    ]:
        torch.save(content, "bad.pt")
        assert cause in fails(*COMPILE, "--weights", "bad.pt", "--json")


def test_a_checkpoint_and_photos_become_a_table():
    weights = {name: -tensor for name, tensor in float_model().state_dict().items()}
    torch.save(weights, "model.pth")
    succeeds(*COMPILE, "-c", "photos", "--weights", "model.pth", "--mean", "0.5")
    model = models.load_model("cli_nets:build", Path("model.pth")).model
    answers = model(torch.from_numpy(SAMPLES) - 0.5).argmax(1).tolist()
    Path("labels.txt").write_text("\r\n".join(map(str, answers)), "utf-16")
    words = ("evaluate", "out", "--model", "cli_nets:build", "--weights", "model.pth", "--data", "photos")
    (result,) = succeeds(*words, "--labels", "labels.txt", "--limit", "12", "--json")
    assert (result["samples"], result["float_accuracy"]) == (12, 1) and result["sqnr_db"] > 30
    for index, answer in enumerate(answers):
        Path(f"photos/{answer}").mkdir(exist_ok=True)
        Path(f"photos/{index}.png").rename(f"photos/{answer}/{index}.png")
    Path("photos/readme.md").touch()
    table = succeeds(*words)
    assert table.splitlines()[1].split()[:2] == ["float", "100.0%"] and "passed over: 1 .md" in table


def test_images_reach_an_integer_input_as_bytes():
    result = succeeds(*compiling("cli_nets:takes_bytes", "-c", "photos", "--json"))
    assert result["manifest"]["pixels"]["white"] == 255
    (first,) = succeeds("run", "out", "photos/0.png", "--json")
    assert first["outputs"]["output"] == eq.load("out")(PIXELS[:1].transpose(0, 3, 1, 2))[0].tolist()


def test_what_is_sure_to_fail_is_refused_before_the_data_is_read(tmp_path):
    np.save("samples.npy", np.concatenate([SAMPLES, SAMPLES[:1] * np.nan]))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/kws.h").write_text("mine")
    assert "kws.h" in fails(*COMPILE, "--name", "kws")
    pytest.importorskip("ethosu")
    assert "board/no.ini does not exist" in fails(*COMPILE, "-t", "ethos-u55-64", "--vela-config", "board/no.ini")


def test_the_demo_keeps_its_accuracy():
    pytest.importorskip("sklearn")
    result = succeeds("demo", "--json")
    assert result["float_accuracy"] > 0.95 and result["int8_accuracy"] > result["float_accuracy"] - 0.01


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (compiling("cli_nets"), "is not a model"),
        (compiling("model.pth"), "is a checkpoint"),
        (compiling("absent.pt2"), "does not exist"),
        (compiling("absent_module:build"), "No module named 'absent_module'"),
        (compiling("cli_nets:bild"), "Did you mean 'build'"),
        (compiling("cli_nets:weights"), "gives a state_dict"),
        (compiling("cli_nets:broken"), "cli_nets.py:17: [Errno 2]"),
        ((*COMPILE, "-t", "litret"), "Did you mean 'litert'"),
        ((*COMPILE, "-c", "absent.npy"), "does not exist"),
        ((*COMPILE, "-o", "samples.npy/out"), "not a folder"),
        ((*COMPILE, "--precision", "int8"), "not a precision"),
        ((*COMPILE, "--override", "head"), "NAME=PRECISION"),
        ((*COMPILE, "--input-shape", "1,3,0"), "not a shape"),
        ((*COMPILE, "--input-shape", "1,3,9,9"), "does not run"),
        ((*COMPILE, "--mean", "0.5"), "--mean is for pixels"),
        ((*COMPILE, "--resize", "crop"), "--resize is for image files"),
        ((*COMPILE, "-c", "photos", "--std", "0"), "positive"),
        ((*COMPILE, "-c", "photos", "--mean", "0.1,0.2"), "one for each channel"),
        ((*COMPILE, "-c", "photos", "--mean", "127.5", "--std", "127.5"), "--white 255"),
        ((*COMPILE, "--weights", "absent.pth"), "does not exist"),
        ((*COMPILE, "--weights", "samples.npy"), "not a checkpoint"),
        ((*COMPILE, "--metric", "cli_nets:broken", "--max-drop", "1"), "metric, given a Sequential, raised TypeError"),
        ((*COMPILE, "--cycles", "1e6"), "cycles cannot be measured"),
        ((*COMPILE, "--sram-kib", "-1"), "sram_kib must be more than 0"),
        ((*COMPILE, "--metric", "cli_nets:absent", "--max-drop", "1"), "has nothing named 'absent'"),
        ((*COMPILE, "--recipe", "absent.toml"), "Cannot read the recipe"),
        ((*COMPILE, "--group-size", "64"), "applies only to"),
        ((*COMPILE, "--vela-config", "board.ini"), "does not use Vela"),
        (("run", "photos", "samples.npy"), "not a saved build"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_plain_message(words, cause):
    assert cause in fails(*words, "--json")


def test_a_zip_file_that_is_no_program(tmp_path):
    with (tmp_path / "model.pt2").open("wb") as file:
        np.savez(file, SAMPLES)
    assert "not an exported program" in fails(*compiling("model.pt2"))


def test_an_unexpected_failure_has_its_own_status_and_no_control_characters(monkeypatch):
    def crash():
        raise RuntimeError("\x1b[2J")

    monkeypatch.setattr("edgequant._targets.builtin_targets", crash)
    assert "Unexpected RuntimeError: \\x1b[2J" in fails("targets", status=3)
