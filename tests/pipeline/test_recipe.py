import re
import tomllib

import pytest
import torch
from hypothesis import given, settings, strategies as st
from models import Net, small_cnn
from torch import nn

import edgequant as eq
from edgequant._pipeline.recipe import read_recipe, write_recipe
from edgequant._quantize.selection import Selection
from edgequant._recover import Thinning
from edgequant._targets import Precision, load_target

SAMPLES = torch.randn(40, 3, 12, 10, generator=torch.Generator().manual_seed(0))
RECIPE = """\
format_version = 1
precision = "a8w6"

[overrides]
"head.*" = "float"

[types]
"torch.nn.modules.linear.Linear" = "a16w8"

[layers]
"größe.0" = "a8w4"
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("recipe") / "recipe.toml"


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recipe(path, load_target("litert"))


def test_every_kind_of_choice_replays_to_the_same_bytes(tmp_path):
    options = {"precision": "a8w5", "overrides": {nn.Linear: "a16w8", "[45]": None}}
    build = eq.compile(small_cnn(), SAMPLES, **options)
    build.save(tmp_path)
    saved = tomllib.loads((tmp_path / "recipe.toml").read_text())
    assert saved["overrides"] == {"[45]": "float"} and list(saved["layers"]) == ["0", "2", "3", "6"]
    again = eq.compile(small_cnn(), SAMPLES, recipe=tmp_path)
    assert again.files == build.files and again.report.recipe == build.report.recipe == eq.load(tmp_path).report.recipe


def test_a_layer_is_its_own_operators_and_what_folded_still_folds(path):
    torch.manual_seed(0)
    model = Net(lambda m, x: m.conv(x) * m.gain + x, conv=nn.Conv2d(3, 3, 1), gain=torch.rand(3, 1, 1)).eval()
    path.write_text('format_version = 1\n[layers]\n"" = "a16w8"\n')
    report = eq.compile(model, SAMPLES, effort="fast", recipe=path).report
    rows = [(layer.module, layer.operators, layer.precision, layer.reason) for layer in report.layers]
    assert rows == [("conv", "conv", "a8w8", "default"), ("", "add", "a16w8", "the recipe")]


def test_a_recipe_for_another_model_names_the_layer(path):
    path.write_text('format_version = 1\n[layers]\n"44" = "a8w4"\n')
    with pytest.raises(eq.Error, match=r"recipe\.toml: \[layers\] has '44'.*Did you mean '4'"):
        eq.compile(small_cnn(), SAMPLES, recipe=path)


@pytest.mark.parametrize("other", [{"precision": "a8w8"}, {"overrides": {}}, {"budget": eq.Budget(flash_kib=9)}])
def test_nothing_beside_a_recipe_is_ignored(path, other):
    with pytest.raises(eq.Error, match=f"leave out {next(iter(other))}"):
        eq.compile(small_cnn(), SAMPLES, recipe=path, **other)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_as_editors_save_it(path, encoding, line_end):
    recipe = read(path, RECIPE.replace("\n", line_end).encode(encoding))
    assert recipe.selection.default == Precision(8, 6) and recipe.layers == {"größe.0": Precision(8, 4)}
    assert recipe.selection.overrides == {"head.*": None, nn.Linear: Precision(16, 8)}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "version = 2", "has format version 2"),
        ("version = 1", 'version = "1"', "without quotes"),
        ("version = 1", "version = true", "must be a whole number"),
        ("format_version = 1", "", "'format_version' is missing"),
        ("[layers]", "[layer]", "Did you mean 'layers'"),
        ('"größe.0"', "block.0", "needs quotes"),
        ('"a8w4"', "a8w4", "not valid TOML"),
        ('"a8w4"', "4", "must be text"),
        ('"a8w4"', '"int4"', "'int4' is not a precision"),
        ('"a8w4"', '"8da4w"', "does not run 8da4w"),
        ("linear.Linear", "Linear", "no module class"),
        ("\n\n[overrides]", "\ngroup_size = 48\n[overrides]", "multiple of 32"),
        ("\n\n[overrides]", "\ngroup_size = 64\n[overrides]", "applies only to"),
        ("\n\n[overrides]", "\narena_cache_bytes = 4096\n[overrides]", "is for Vela"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(path, old, new, cause):
    with pytest.raises(eq.Error, match=rf"recipe\.toml.*{re.escape(cause)}"):
        read(path, RECIPE.replace(old, new))


def test_a_recipe_that_is_no_file(tmp_path):
    for recipe, cause in ((tmp_path, "Cannot read the recipe"), ({"layers": {}}, "must be the path")):
        with pytest.raises(eq.Error, match=cause):
            eq.compile(small_cnn(), SAMPLES, recipe=recipe)


PIECES = st.sampled_from(["[", "]", "[[layers]]\n", "=", '"', "\n", ".", "{a=1}", "1e999", "-1", "[]", "float", "\0"])


@settings(max_examples=200, deadline=None, database=None)
@given(st.integers(0, len(RECIPE)), st.integers(0, 24), PIECES.map(str.encode) | st.binary(max_size=8))
def test_a_damaged_recipe_is_read_or_refused(path, start, length, inserted):
    content = RECIPE.encode()
    try:
        recipe = read(path, content[:start] + inserted + content[start + length :])
    except eq.Error as error:
        assert "recipe.toml" in str(error)
    else:
        assert all(value is None or str(value) in recipe.target.precisions for value in recipe.layers.values())


@settings(deadline=None, database=None)
@given(st.text())
def test_any_module_name_survives(path, name):
    selection = Selection(Precision(), {name: Precision(8, 4)})
    assert (
        read(path, write_recipe(torch.fx.Graph(), load_target("litert"), selection, Thinning(), "")).selection
        == selection
    )


def test_a_class_is_not_mistaken_for_a_subclass_that_took_its_name(path):
    namesake = type("Linear", (nn.Linear,), {"__module__": nn.Linear.__module__})
    overrides = read(path, RECIPE.encode()).selection.overrides
    assert nn.Linear in overrides and namesake not in overrides
