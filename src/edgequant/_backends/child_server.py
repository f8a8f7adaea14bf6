"""The child process of child.py, run as a script so that it loads nothing else of the package.

For each line that it reads, it runs the model on inputs.npz, writes outputs.npz and answers with a line.
"""

import os
import runpy
import sys
from pathlib import Path

import numpy as np


def serve(server: str, folder: Path, *settings: int) -> None:
    answers = os.dup(1)
    os.dup2(2, 1)
    run = runpy.run_path(server)["start"](folder, *settings)
    for _ in sys.stdin:
        with np.load(folder / "inputs.npz", allow_pickle=False) as file:
            inputs = [np.asarray(file[f"arr_{index}"], order="C") for index in range(len(file))]
        np.savez(folder / "outputs.npz", *run(inputs))
        os.write(answers, b"\n")


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
