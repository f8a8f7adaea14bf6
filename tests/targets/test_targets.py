"""Target files, ours and a user's."""

import pytest
import torch
from hypothesis import given, settings, strategies as st
from models import small_cnn, uniform

import edgequant as eq
from edgequant._pipeline.options import Options
from edgequant._targets import builtin_targets, load_target
from edgequant._targets.checks import check_names

OWN = """format_version = 1
extends = "litert"
summary = "Our board"
per_tensor_weights = ["linear"]
precisions = ["a8w8"]

[fixed]
tanh = { int8 = [0.0078125, 0] }
"""


@pytest.mark.parametrize("target", builtin_targets(), ids=lambda target: target.name)
def test_built_in_targets_pass_the_checks_of_a_users(target):
    check_names(target, target.name)
    Options.checked(target.name).require_packages()
    assert load_target(target.name) == target


def test_a_users_file_changes_the_build(tmp_path):
    (tmp_path / "board.toml").write_text(OWN)
    data = uniform(8, 3, 12, 10)
    own, stock = (eq.compile(small_cnn(), data, t, effort="fast") for t in (tmp_path / "board.toml", "litert"))
    assert own.report.target == "board" and len(own.files["tflite"]) < len(stock.files["tflite"])
    torch.testing.assert_close(own(data), stock(data), rtol=0, atol=0.02)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_reads_as_editors_save_it(encoding, newline, tmp_path):
    (path := tmp_path / "board.toml").write_text(OWN)
    clean = load_target(path)
    path.write_text(OWN, encoding=encoding, newline=newline)
    assert load_target(path) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format_version = 1", "format_version = 2", "format version 2"),
        ('"litert"', '"literd"', "Did you mean 'litert'"),
        ("per_tensor_weights", "per_tensor_weight", "Did you mean 'per_tensor_weights'"),
        ('["linear"]', '["lineal"]', "Did you mean 'linear'"),
        ('["linear"]', '"linear"', "must be a list"),
        ('["a8w8"]', '["a4w4"]', "not a precision"),
        ("0.0078125, 0", "-1.0, 0", "positive scale"),
        ("[fixed]", "[fixed", "not valid TOML"),
        ("[fixed]", 'rewrites = ["nothing"]\n[fixed]', "rewrites cannot hold"),
        ("[fixed]", 'decompose = ["nothing"]\n[fixed]', "decompose cannot hold"),
        ("[fixed]", 'runtime = "nothing"\n[fixed]', "runtime"),
        ("[fixed]", "formats = []\n[fixed]", "formats"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(old, new, message, tmp_path):
    (path := tmp_path / "board.toml").write_text(OWN.replace(old, new))
    with pytest.raises(eq.Error, match=message):
        eq.compile(small_cnn(), uniform(2, 3, 12, 10), path, effort="fast")


VALUES = [
    "1",
    "-0.5",
    "nan",
    "true",
    '"linear"',
    '"litert"',
    "[]",
    '["conv"]',
    "[1, 2]",
    "{}",
    "{ a = [] }",
    "1979-05-27",
]
KEYS = [*vars(load_target("litert")), "extends", "format_version", "fixed.tanh", "fixed.tanh.int8", "vela.flags", "x"]
LINES = st.builds("{} = {}".format, st.sampled_from(KEYS), st.sampled_from(VALUES)) | st.sampled_from(OWN.splitlines())


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(LINES, max_size=5).map(lambda lines: "\n".join(['extends = "litert"', *lines]).encode()) | st.binary())
def test_any_file_gives_a_target_or_an_error(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "fuzzed.toml").write_bytes(content)
    try:
        assert load_target(path).formats is not None
    except eq.Error as error:
        assert "fuzzed.toml" in str(error)
