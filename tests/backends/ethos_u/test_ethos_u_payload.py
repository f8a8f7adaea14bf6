import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
from payloads import parse
from tosa_graphs import RELU, U55, Net, conv_as_tflite, spec

import edgequant as eq
from edgequant._backends.ethos_u.payload import EthosUPayload
from edgequant._backends.ethos_u.vela import compile_with_vela
from edgequant._backends.tosa.writer import write

SPEC = spec("TOSA-1.0+INT+int16+u55")


def payload_of(model, suffix=".tosa"):
    return EthosUPayload.from_vela(compile_with_vela(model, suffix, raw=True, **U55).data)


@pytest.fixture(scope="module")
def model():
    n = Net()
    n.linear(n.x(3, 7), 5, clamp=RELU)
    n.binary("mul", y := n.x(2, 4, 6, dtype="int16"), y, dtype="int16")
    return write(n.graph(), SPEC)


@pytest.fixture(scope="module")
def payload(model):
    return payload_of(model)


def test_the_bytes_are_those_that_executorch_packs(model, payload):
    # By path, since importing the package that holds it takes many seconds.
    (root,) = find_spec("executorch").submodule_search_locations
    theirs = runpy.run_path(str(Path(root, "backends/arm/arm_vela.py")))["vela_compile"]
    flags = "--accelerator-config={accelerator} --system-config={system_config} --memory-mode={memory_mode}"
    result = theirs(model, [flags.format(**U55), "--config=Arm/vela.ini", "--output-format=raw"])
    assert payload.pack() == result.processed_bytes
    assert parse(result.processed_bytes) == payload


def test_records_are_in_the_order_of_the_model(payload):
    assert [(r.nbytes, r.element_size) for r in payload.inputs] == [(21, 1), (96, 2)]
    assert [(r.nbytes, r.element_size) for r in payload.outputs] == [(15, 1), (96, 2)]
    assert all(r.offset + r.nbytes <= payload.scratch_bytes for r in payload.inputs + payload.outputs)
    assert payload.commands.startswith(b"COP1")
    payload.check_sizes([21, 96], [15, 96])


def test_tflite_gives_the_same_payload_as_tosa_but_for_the_commands():
    n = Net()
    n.conv(n.x(1, 8, 6, 4), 5, (3, 3))
    from_tosa, from_tflite = payload_of(write(n.graph(), SPEC)), payload_of(conv_as_tflite(*n.builder.nodes), ".tflite")
    assert (from_tflite.inputs, from_tflite.outputs) == (from_tosa.inputs, from_tosa.outputs)
    assert (from_tflite.scratch_bytes, len(from_tflite.pack())) == (from_tosa.scratch_bytes, len(from_tosa.pack()))
    assert from_tflite.inputs[0].shape == (1, 1, 1, 8, 6, 4)


def test_an_input_that_vela_drops_is_noticed():
    n = Net()
    n.x(9)
    n.linear(n.x(1, 7), 5)
    with pytest.raises(eq.Error, match=r"inputs of \[7\] bytes, but the model's are \[9, 7\]"):
        payload_of(write(n.graph(), SPEC)).check_sizes([9, 7], [5])
