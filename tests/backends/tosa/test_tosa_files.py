"""What a TOSA file holds, what a specification forbids, and the runner."""

import gc
import tempfile
from pathlib import Path

import numpy as np
import pytest
from tosa_graphs import Net, spec
from tosa_serializer import DType, TosaSerializer

import edgequant as eq
from edgequant._backends import child
from edgequant._backends.tosa.runtime import open_tosa
from edgequant._backends.tosa.writer import write

INT = spec("TOSA-1.0+INT")


def parsed(data):
    file = TosaSerializer()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.tosa")).write_bytes(data)
        assert file.loadTosaFlatbuffer(str(path))
    return file


def tensors(data):
    """The type, the rank and the stored bytes of each."""
    file = parsed(data)
    found = file.regions[0].basicBlocks[0].tensors
    return [(found[name].dtype, len(found[name].shape), len(found[name].data)) for name in found.keys()]  # noqa: SIM118


def inputs(n):
    return [n.stored[x] for x in n.inputs]


@pytest.mark.parametrize(("version", "written"), [("1.0", "1.0.0"), ("1.1", "1.1.0d")])
def test_the_file_has_the_version_asked_for(version, written):
    n = Net()
    y = n.linear(n.x(2, 7), 5)
    data = write(n.graph(), spec(f"TOSA-{version}+INT"))
    assert parsed(data).getGraphTosaVersion().to_string() == written
    np.testing.assert_allclose(open_tosa(data)(inputs(n))[0].astype(int), n.stored[y], atol=1)


def test_taps_follow_the_outputs():
    n = Net()
    x = n.x(1, 5, 4, 6)
    first = n.conv(x, 4, (2, 2), (2, 2), groups=2)
    unused = n.function("tanh", first)
    last = n.linear(first, 3)
    taps = [first, x, last, unused, first]
    got = open_tosa(write(n.graph(last), INT, taps))(inputs(n))
    assert len(got) == 6
    for array, tensor in zip(got, [last, *taps], strict=True):
        np.testing.assert_allclose(array.astype(int), n.stored[tensor], atol=1)


@pytest.mark.parametrize(
    ("dtype", "top", "extensions", "stored"),
    [
        ("int8", 7, "+int4", DType.INT4),
        ("int8", 7, "", DType.INT8),
        ("int8", 8, "+int4", DType.INT8),
        ("int16", 7, "+int4+int16", DType.INT8),
    ],
)
def test_weights_take_four_bits_where_they_can(dtype, top, extensions, stored):
    n = Net(dtype)
    n.conv(n.x(1, 5, 4, 6), 8, (3, 2), top=top)
    data = write(n.graph(), spec(f"TOSA-1.0+INT{extensions}"))
    weights = [(dtype, size) for dtype, rank, size in tensors(data) if size and rank == 4]
    assert weights == [(stored, 144 if stored == DType.INT4 else 288)]


def test_a_shared_weight_is_stored_once():
    n = Net()
    n.linear(n.x(1, 64), 64)
    (node,) = n.builder.nodes
    n.builder.put(node.but(n.x(1, 64), *node.inputs[1:], output=node.output.like()))
    assert [size for _, _, size in tensors(write(n.graph(), INT))].count(64 * 64) == 1


@pytest.mark.parametrize(
    ("dtype", "words", "build", "cause"),
    [
        ("float32", "INT", lambda n: n.linear(n.x(1, 3), 2), r"works in float.*\+FP"),
        ("int8", "FP", lambda n: n.linear(n.x(1, 3), 2), r"works in integers.*\+INT"),
        ("int16", "INT", lambda n: n.linear(n.x(1, 3), 2), r"16 bits.*\+int16"),
        ("int8", "INT+u55", lambda n: n.gather(n.x(4, 3), n.integers(2, span=(0, 4)), 0), "no GATHER"),
        ("int16", "INT+int16+u55", lambda n: n.binary("matmul", n.x(2, 3), n.x(3, 4)), "no MATMUL for int16"),
        ("int8", "INT+8k", lambda n: n.pool("max_pool", n.x(1, 1, 8193, 1), (1, 8193), (1, 1)), "8193 is over"),
        ("float32", "FP", lambda n: n.function("atan", n.x(3)), "atan .* no float operator"),
        ("int8", "INT", lambda n: n.shared("reshape", [n.x(2)], lambda x: x.reshape(2, *[1] * 6)), "7 axes"),
    ],
)
def test_what_the_specification_lacks_is_an_error_that_names_the_module(dtype, words, build, cause):
    build(n := Net(dtype))
    with pytest.raises(eq.Error, match=f"^block.layer: .*{cause}"):
        write(n.graph(), spec(f"TOSA-1.0+{words}"))


@pytest.fixture
def lookup():
    """Runs a table of four uint8 values."""
    n = Net()
    n.gather(n.given([0, 100, 200, 250], "uint8", constant=True), n.integers(2, span=(0, 4)), 0)
    return open_tosa(write(n.graph(), INT))


def test_the_runner_is_silent_and_keeps_uint8(lookup, capfd):
    for indices, wanted in (([2, 0], [200, 0]), ([-1, 1], [250, 100])):
        (got,) = lookup([np.int32(indices)])
        assert (got.dtype, got.tolist()) == (np.uint8, wanted)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("given", "cause"),
    [([np.int32([0, 4])], "TOSA_UNPREDICTABLE"), ([np.int64([0, 1])], "takes .*int32.* given .*int64"), ([], "takes")],
)
def test_a_failed_run_is_an_error_and_the_next_one_works(lookup, given, cause):
    with pytest.raises(eq.Error, match=cause):
        lookup(given)
    assert lookup([np.int32([1, 1])])[0].tolist() == [100, 100]


@pytest.mark.parametrize("data", [b"", b"\xff\xff\x00\x00TOSA" + bytes(40)])
def test_a_damaged_file_is_an_error(data):
    with pytest.raises(eq.Error, match=r"The TOSA reference model (failed|was killed)"):
        open_tosa(data)([])


def test_a_run_that_takes_too_long_is_stopped(lookup, monkeypatch):
    monkeypatch.setattr(child, "TIMEOUT_SECONDS", 0.001)
    with pytest.raises(eq.Error, match="did not finish"):
        lookup([np.int32([1, 1])])


def test_the_child_and_its_files_go_with_the_runner():
    n = Net()
    n.linear(n.x(1, 3), 2)
    run = open_tosa(write(n.graph(), INT))
    run(inputs(n))
    child, folder = run._child, run.folder
    del run
    gc.collect()
    assert child.returncode is not None
    assert not folder.exists()
