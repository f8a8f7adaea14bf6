"""Dynamic activations, weights in groups, and dynamic shapes."""

import json

import pytest
import torch
from models import Net, small_cnn, uniform
from torch import nn
from torch.export import Dim

import edgequant as eq
from edgequant._capture import capture
from edgequant._quantize.parameters import round_to_nearest, spread
from edgequant._quantize.planner import make_plan
from edgequant._quantize.selection import Selection
from edgequant._targets import Precision, load_target
from edgequant._verify.quality import sqnr_db

pytest.importorskip("executorch.runtime")


@torch.no_grad()
def decibels(exact, got):
    assert exact.shape == got.shape
    return sqnr_db(exact.detach().numpy(), got.numpy())


def tokens(batch, length):
    return torch.randint(50, (batch, length))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.wide, self.odd = nn.Embedding(50, 128), nn.Linear(128, 40), nn.Linear(40, 64)
        self.matrix = nn.Parameter(torch.randn(64, 7))

    def forward(self, ids):
        return self.odd(self.wide(self.table(ids)).relu()) @ self.matrix


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    model = Tagger().eval()
    options = {"precision": "8da4w", "group_size": 64, "dynamic_shapes": ({0: Dim("batch", max=3), 1: Dim.AUTO},)}
    return model, eq.compile(model, [tokens(2, 5), tokens(4, 9)], "xnnpack", effort="fast", **options)


def test_groups_are_rounded_with_the_scales_that_the_file_stores():
    torch.manual_seed(0)
    model = Tagger()
    model.wide.weight.data[0] = 0
    graph = capture(model, (tokens(1, 4),), {}).module.graph
    plan = make_plan(graph, load_target("xnnpack"), Selection(Precision.parse("8da4w"), io=None))
    table, wide, odd, matrix = round_to_nearest(plan, None).weights.values()
    assert [tuple(w.scales.shape) for w in (table, wide, odd, matrix)] == [(50, 4), (40, 4), (64,), (7, 2)]
    for weight, real, axis in ((wide, model.wide.weight, 0), (matrix, model.matrix, 1)):
        steps = spread(weight.scales, axis, real.shape)
        assert torch.equal(weight.scales, weight.scales.bfloat16().float()) and weight.scales.min() > 0
        assert (weight.values.min(), weight.values.max()) == (-8, 7)
        assert ((weight.values * steps - real).abs() <= 0.54 * steps).all()


def test_one_file_takes_every_batch_and_length(tagger):
    model, build = tagger
    for ids in (tokens(1, 1), tokens(3, 9), tokens(2, 4)):
        assert decibels(model(ids), build(ids)) > 10
    assert any("Axis 1 of ids was given no bound" in note for note in build.report.notes)


@pytest.mark.parametrize("precision", ["dynamic", "8da4w"])
def test_the_runtime_computes_what_the_simulation_does(precision):
    """On one layer with real-valued inputs. An embedding's rows fall on ties, which may round either way."""
    torch.manual_seed(0)
    build = eq.compile(nn.Linear(64, 8), torch.randn(8, 9, 64), "xnnpack", precision=precision, effort="fast")
    assert build.report.checks[0].sqnr_db > 100


def test_the_manifest_has_the_examples_shapes(tagger, tmp_path):
    tagger[1].save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    ports = [(p["shape"], p["dtype"], p["dynamic_axes"]) for p in manifest["inputs"] + manifest["outputs"]]
    assert ports == [([1, 5], "int64", [0, 1]), ([1, 5, 7], "float32", [0, 1])]


def test_a_width_that_groups_do_not_divide_falls_back_to_8_bits(tagger):
    assert "linear in odd: 8-bit weights, as groups of 64 do not divide its width of 40" in tagger[1].report.notes


@pytest.mark.parametrize("ids", [tokens(1, 100), torch.full((1, 3), 50)], ids=["too long", "no such token"])
def test_a_bad_input_is_an_error_and_the_build_runs_on(tagger, ids):
    with pytest.raises(eq.Error, match="failed to run"):
        tagger[1](ids)
    assert tagger[1](tokens(1, 3)).shape == (1, 3, 7)


@pytest.mark.parametrize(("precision", "bytes_each", "floor"), [("dynamic", 1.1, 40), ("8da4w", 0.6, 18)])
def test_an_embedding_is_stored_as_integers(precision, bytes_each, floor):
    torch.manual_seed(0)
    model, ids = nn.Embedding(2000, 128), torch.randint(2000, (4, 6))
    build = eq.compile(model, ids, "xnnpack", precision=precision, effort="fast")
    assert len(build.files["pte"]) < bytes_each * model.weight.numel()
    assert decibels(model(ids), build(ids)) > floor


@pytest.mark.exhaustive
def test_static_precision_takes_dynamic_shapes():
    torch.manual_seed(0)
    parts = {"conv": nn.Conv2d(3, 8, 3), "head": nn.Linear(8, 4)}
    model = Net(lambda m, x: m.head(m.conv(x).relu().mean((2, 3))), **parts).eval()
    shapes = {"inputs": ({0: Dim("batch", max=4), 3: Dim("width", min=4, max=20)},)}
    build = eq.compile(
        model, [uniform(8, 3, 6, 8), uniform(8, 3, 6, 15)], "xnnpack", effort="fast", dynamic_shapes=shapes
    )
    for x in (uniform(1, 3, 6, 7), uniform(4, 3, 6, 20)):
        assert decibels(model(x), build(x)) > 25
    assert not build.report.float_operators


@pytest.mark.exhaustive
def test_a_hugging_face_encoder_takes_keywords_and_a_mask():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, initializer_range=0.2, **sizes)).eval()

    def batch(count, length):
        return {
            "input_ids": tokens(count, length),
            "attention_mask": (torch.arange(length) < 4).long().repeat(count, 1),
        }

    axes = {0: Dim("batch", max=4), 1: Dim("length", max=32)}
    shapes = dict.fromkeys(batch(1, 1), axes)
    build = eq.compile(model, [batch(4, 6), batch(4, 11)], "xnnpack", precision="dynamic", dynamic_shapes=shapes)
    for inputs in (batch(1, 5), batch(3, 32)):
        exact, got = model(**inputs), build(**inputs)
        assert list(got) == ["last_hidden_state", "pooler_output"]
        assert min(decibels(exact[key], got[key]) for key in got) > 28


def test_a_hugging_face_decoder_is_compiled_without_its_cache():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), tokens(4, 6)
    build = eq.compile(model, {"input_ids": ids}, "xnnpack", precision="8da4w", effort="fast")
    assert decibels(model(ids).logits, build(ids)["logits"]) > 13
    assert not any(line.startswith(("linear", "addmm")) for line in build.report.float_operators)


@pytest.mark.parametrize(
    ("target", "shapes", "message"),
    [
        ("cadence", ({0: Dim("batch", max=4)},), "static shapes only"),
        ("xnnpack", {"x": {0: Dim("batch", max=4)}}, r"keys \['x'\], but the model is called with \['input'\]"),
        ("xnnpack", (None, None), "2 entries"),
    ],
)
def test_dynamic_shapes_that_cannot_be_are_refused(target, shapes, message):
    with pytest.raises(eq.Error, match=message):
        eq.compile(small_cnn(), uniform(4, 3, 12, 10), target, dynamic_shapes=shapes)


@pytest.mark.exhaustive
def test_the_best_effort_learns_on_samples_of_many_lengths():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.b(m.a(x).relu().mean(1)), a=nn.Linear(32, 32), b=nn.Linear(32, 8)).eval()
    batches, x = [torch.randn(4, length, 32).cumsum(2) for length in range(3, 15)], torch.randn(1, 20, 32).cumsum(2)
    options = {"precision": "8da4w", "dynamic_shapes": {"inputs": ({1: Dim("length", max=32)},)}}
    assert decibels(model(x), eq.compile(model, batches, "xnnpack", effort="best", **options)(x)) > 20
