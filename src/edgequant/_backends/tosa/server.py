"""Arm's reference model, as child_server.py runs it. This imports nothing else of the package."""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

UNSIGNED_SUFFIX = ":uint8"
_TOSA_TYPES = {"BOOL": "bool", "INT8": "int8", "INT16": "int16", "INT32": "int32", "FP32": "float32"}


def start(folder: Path) -> Callable:
    import tosa_reference_model as reference

    model = (folder / "model").read_bytes()
    input_ports, output_ports = _interface(folder / "model")

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        # The model itself copies bytes, whatever they were meant to be.
        if (given := [(x.dtype.name, x.shape) for x in inputs]) != input_ports:
            sys.exit(f"The file takes {input_ports}, and was given {given}.")
        outputs, status = reference.run(model, inputs)
        if status != reference.GraphStatus.TOSA_VALID:
            sys.exit(f"Its verdict is {status.name}.")
        return [y.view(dtype) for y, (dtype, _) in zip(outputs, output_ports, strict=True)]

    return run


def _interface(path: Path) -> list[list[tuple[str, tuple[int, ...]]]]:
    """The type and shape of each input, and of each output."""
    import tosa_serializer as ts

    file = ts.TosaSerializer()
    if path.read_bytes()[4:8] != b"TOSA" or not file.loadTosaFlatbuffer(str(path)):
        sys.exit("This is not a TOSA file.")
    block = file.regions[0].basicBlocks[0]

    def describe(name: str) -> tuple[str, tuple[int, ...]]:
        tensor = block.tensors[name]
        return "uint8" if name.endswith(UNSIGNED_SUFFIX) else _TOSA_TYPES[tensor.dtype.name], tuple(tensor.shape)

    return [list(map(describe, names)) for names in (block.inputs, block.outputs)]
