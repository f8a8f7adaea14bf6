import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from edgequant import Error
from edgequant._build.manifest import Manifest, PortSpec, read_manifest, write_manifest
from edgequant._build.pixels import Pixels
from edgequant._ir import Port, Tensor
from edgequant._numerics import QParams

IMAGE = PortSpec("x", (1, 2, 3, 4), (0, 2, 3, 1), (1, 12, 2), "int8", 0.5, 3)
TOKENS = PortSpec("ids [\n1]", (1, 5), (0, 1), (1, 5), "int32", None, None, dynamic_axes=(1,))
MANIFEST = Manifest(
    "litert", "litert", {"tflite": "model.tflite"}, (IMAGE, TOKENS), (IMAGE,), {"y": [0, None]}, Pixels()
)
WRITTEN = write_manifest(MANIFEST, {"model.tflite": "00"})


def test_a_port_takes_its_fields_from_the_graph():
    tensor = Tensor("t", (1, 12, 2), "int8", QParams.of(0.5, 3, "int8"))
    assert PortSpec.of(Port("x", tensor, (1, 2, 3, 4), (0, 2, 3, 1))) == IMAGE


def test_encoding_permutes_then_reshapes_and_decoding_undoes_it():
    values = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
    stored = IMAGE.encode(values)
    assert stored.dtype == np.int8 and stored.flags.c_contiguous
    assert stored[0, :2].tolist() == [[3, 27], [5, 29]]
    assert np.array_equal(IMAGE.decode(stored), values)


def test_encoding_rounds_half_to_even_and_saturates():
    port = PortSpec("x", (5,), (0,), (5,), "int8", 0.5, 3)
    assert port.encode(np.float32([0.25, 0.75, 3e38, -np.inf, 0])).tolist() == [3, 5, 127, -128, 3]


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_scalar_keeps_its_rank(shape):
    port = PortSpec("x", (), (), shape, "int16", 0.25, 0)
    assert port.encode(np.array(2.0)).shape == shape
    assert port.decode(port.encode(np.array(2.0))).tolist() == 2.0


def test_a_dynamic_axis_takes_any_size():
    assert TOKENS.decode(TOKENS.encode(np.arange(9)[None])).tolist() == [list(range(9))]


def test_it_reads_back_even_with_a_bom_crlf_and_new_optional_fields():
    assert read_manifest(WRITTEN, "m") == (MANIFEST, {"model.tflite": "00"})
    assert read_manifest(b"\xef\xbb\xbf" + WRITTEN.replace(b"\n", b"\r\n"), "m")[0] == MANIFEST
    assert read_manifest(json.dumps(json.loads(WRITTEN) | {"later": 1}).encode(), "m")[0] == MANIFEST


def test_a_newer_version_is_refused_by_name():
    with pytest.raises(Error, match=r"format version 2.*Upgrade"):
        read_manifest(b'{"format_version": 2}', "m")


def test_a_changed_scale_is_detected():
    with pytest.raises(Error, match="own checksum"):
        read_manifest(WRITTEN.replace(b"0.5", b"0.6"), "m")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"files": {"tflite": "../model.tflite"}}, "inside the build's folder"),
        ({"files": {"tflite": "/model.tflite"}}, "inside the build's folder"),
        ({"files": {"tflite": "C:\\model.tflite"}}, "inside the build's folder"),
        ({"files": {"tflite": "other.tflite"}}, "no checksum"),
        ({"results": [1]}, "no output"),
        ({"inputs": (replace(IMAGE, permutation=(0, 1, 1, 2)),)}, "each axis once"),
        ({"inputs": (replace(IMAGE, shape=(5,)),)}, "differ in size"),
        ({"inputs": (replace(IMAGE, dtype="object"),)}, "dtype"),
        ({"inputs": (replace(IMAGE, scale=float("nan")),)}, "scale"),
        ({"inputs": (replace(IMAGE, zero_point=128),)}, "zero point"),
        ({"inputs": (replace(IMAGE, dynamic_axes=(1,)),)}, "dynamic and reshaped"),
    ],
)
def test_a_senseless_field_is_named(changes, cause):
    with pytest.raises(Error, match=cause):
        read_manifest(write_manifest(replace(MANIFEST, **changes), {"model.tflite": "00"}), "m")


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(list(places(json.loads(WRITTEN)))) - 1), st.booleans(), ANY_JSON)
def test_any_changed_field_gives_the_same_manifest_or_an_error(index, delete, value):
    document = json.loads(WRITTEN)
    parent, key = list(places(document))[index]
    if delete:
        del parent[key]
    else:
        parent[key] = value
    with suppress(Error):
        assert read_manifest(json.dumps(document).encode(), "m")[0] == MANIFEST


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(WRITTEN)), st.integers(0, 20), st.binary(max_size=4))
def test_any_changed_bytes_give_the_same_manifest_or_an_error(start, length, patch):
    with suppress(Error):
        assert read_manifest(WRITTEN[:start] + patch + WRITTEN[start + length :], "m")[0] == MANIFEST


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe\x00", b"[" * 100_000, b"1" * 5000], ids=range(5))
def test_other_content_is_an_error(content):
    with pytest.raises(Error, match="not a build's manifest"):
        read_manifest(content, "m")
