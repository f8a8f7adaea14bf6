"""The child process of child.py, run as a script so that it loads nothing else of the package.

It reads pickled lists of input arrays, and answers each with the outputs.
"""

import os
import pickle
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the runtime prints goes to the log.
    run = runpy.run_path(sys.argv[1])["start"](Path(sys.argv[2]), *map(int, sys.argv[3:]))
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        pickle.dump(run(pickle.load(sys.stdin.buffer)), answers)
        answers.flush()
