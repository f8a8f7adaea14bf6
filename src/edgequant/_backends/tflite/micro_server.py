"""TFLite Micro, as child_server.py runs it. This imports nothing else of the package."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

_ARENA_TO_TRY = (16 << 20, 2000 << 20)


def start(folder: Path, output_count: int) -> Callable:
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
