"""The child process of reference.py, run as a script so that it loads nothing else of the package.

For each line that it reads, it runs model.tosa on inputs.npz, writes outputs.npz and answers with a line.
"""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

_TYPES = {"BOOL": "bool", "INT8": "int8", "INT16": "int16", "INT32": "int32", "FP32": "float32"}
UNSIGNED_SUFFIX = ":uint8"


def serve(folder: Path) -> None:
    answers = os.dup(1)
    os.dup2(2, 1)
    import tosa_reference_model as reference

    model = (folder / "model.tosa").read_bytes()
    input_ports, output_ports = _interface(model)
    for _ in sys.stdin:
        with np.load(folder / "inputs.npz", allow_pickle=False) as file:
            inputs = [np.asarray(file[f"arr_{index}"], order="C") for index in range(len(file))]
        # The model itself copies bytes, whatever they were meant to be.
        if (given := [(x.dtype.name, x.shape) for x in inputs]) != input_ports:
            sys.exit(f"The file takes {input_ports}, and was given {given}.")
        outputs, status = reference.run(model, inputs)
        if status != reference.GraphStatus.TOSA_VALID:
            sys.exit(f"Its verdict is {status.name}.")
        np.savez(folder / "outputs.npz", *(y.view(dtype) for y, (dtype, _) in zip(outputs, output_ports, strict=True)))
        os.write(answers, b"\n")


def _interface(model: bytes) -> list[list[tuple[str, tuple[int, ...]]]]:
    """The type and shape of each input, and of each output."""
    from tosa.DType import DType
    from tosa.TosaGraph import TosaGraph

    if model[4:8] != b"TOSA":
        sys.exit("This is not a TOSA file.")
    block = TosaGraph.GetRootAs(model).Regions(0).Blocks(0)
    tensors = {tensor.Name(): tensor for tensor in map(block.Tensors, range(block.TensorsLength()))}
    types = {getattr(DType, name): dtype for name, dtype in _TYPES.items()}

    def describe(tensor: Any) -> tuple[str, tuple[int, ...]]:
        dtype = "uint8" if tensor.Name().endswith(UNSIGNED_SUFFIX.encode()) else types[tensor.Type()]
        return dtype, tuple(map(tensor.Shape, range(tensor.ShapeLength())))

    ports = ((block.Inputs, block.InputsLength()), (block.Outputs, block.OutputsLength()))
    return [[describe(tensors[name(index)]) for index in range(count)] for name, count in ports]


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
