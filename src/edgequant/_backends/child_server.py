"""The child process of child.py, run as a script so that it loads nothing else of the package.

For each line that it reads, it runs the model on inputs.npz, writes outputs.npz and answers with a line.
"""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

Runner = Callable[[list[np.ndarray]], list[np.ndarray]]

UNSIGNED_SUFFIX = ":uint8"
_TOSA_TYPES = {"BOOL": "bool", "INT8": "int8", "INT16": "int16", "INT32": "int32", "FP32": "float32"}
_ARENA_TO_TRY = (16 << 20, 2000 << 20)


def serve(package: str, folder: Path, *settings: int) -> None:
    answers = os.dup(1)
    os.dup2(2, 1)
    run = _micro(folder, *settings) if package == "tflite_micro" else _tosa(folder)
    for _ in sys.stdin:
        with np.load(folder / "inputs.npz", allow_pickle=False) as file:
            inputs = [np.asarray(file[f"arr_{index}"], order="C") for index in range(len(file))]
        np.savez(folder / "outputs.npz", *run(inputs))
        os.write(answers, b"\n")


def _micro(folder: Path, output_count: int) -> Runner:
    from tflite_micro import runtime

    model = (folder / "model").read_bytes()

    def loads(size: int) -> bool:
        """Tried in a fork, since an arena that is too small can crash the runtime."""
        if (child := os.fork()) == 0:
            try:
                runtime.Interpreter.from_bytes(model, arena_size=size).print_allocations()
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0

    if not any(map(loads, _ARENA_TO_TRY)):
        sys.exit("It does not load the file.")
    used = int(re.findall(r"Arena allocation total (\d+)", (folder / "log").read_text(errors="replace"))[-1])
    # Planning the arena takes some room of its own, so what is left in use at the end may not be enough.
    size = next(filter(loads, (-(-int(used * 1.005**attempt**2) // 16) * 16 for attempt in range(64))))
    engine = runtime.Interpreter.from_bytes(model, arena_size=size)
    os.ftruncate(2, os.lseek(2, 0, os.SEEK_SET))  # What the search printed would bury a later fault.
    (folder / "arena").write_text(str(size))

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        for index, array in enumerate(inputs):
            engine.set_input(array, index)
        engine.invoke()
        return [engine.get_output(index) for index in range(output_count)]

    return run


def _tosa(folder: Path) -> Runner:
    import tosa_reference_model as reference

    model = (folder / "model").read_bytes()
    input_ports, output_ports = _tosa_interface(folder / "model")

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        # The model itself copies bytes, whatever they were meant to be.
        if (given := [(x.dtype.name, x.shape) for x in inputs]) != input_ports:
            sys.exit(f"The file takes {input_ports}, and was given {given}.")
        outputs, status = reference.run(model, inputs)
        if status != reference.GraphStatus.TOSA_VALID:
            sys.exit(f"Its verdict is {status.name}.")
        return [y.view(dtype) for y, (dtype, _) in zip(outputs, output_ports, strict=True)]

    return run


def _tosa_interface(path: Path) -> list[list[tuple[str, tuple[int, ...]]]]:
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


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
