"""A runtime that prints as it goes and aborts on some faults lives in a child process."""

import pickle
import subprocess
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from .vendor import describe_exit, failure, python_command

TIMEOUT_SECONDS = 1200

_SERVER = Path(__file__).with_name("child_server.py")


class ChildRuntime:
    """The child starts on the first call, and again after a failure. It ends when this object is dropped.

    The script `server` has a function `start(folder, *settings)`, which opens the model there and gives its runner.
    """

    def __init__(self, name: str, package: str, extra: str, server: Path, model: bytes, *settings: int) -> None:
        self._name, self._lock = name, threading.Lock()
        command = python_command(package, str(_SERVER), str(server), extra=extra, purpose=name)
        self._child: subprocess.Popen[bytes] | None = None
        temporary = TemporaryDirectory(prefix="edgequant-")
        weakref.finalize(self, temporary.cleanup)
        self.folder = Path(temporary.name)
        self._command = [*command, str(self.folder), *map(str, settings)]
        (self.folder / "model").write_bytes(model)

    def __call__(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            # Until it has answered, the child is not to be used again: an interrupt would leave its answer waiting.
            child, self._child = self._child or self._start(), None
            assert child.stdin and child.stdout
            watchdog = threading.Timer(TIMEOUT_SECONDS, child.kill)
            deadline = time.monotonic() + TIMEOUT_SECONDS
            watchdog.start()
            try:
                pickle.dump([np.asarray(array, order="C") for array in inputs], child.stdin)
                child.stdin.flush()
                outputs, self._child = pickle.load(child.stdout), child
                return outputs
            except (OSError, EOFError, pickle.UnpicklingError):
                is_late = time.monotonic() >= deadline
                ending = f"did not finish in {TIMEOUT_SECONDS:g} s" if is_late else describe_exit(child.wait())
                raise failure(self._name, ending, (self.folder / "log").read_bytes()) from None
            finally:
                watchdog.cancel()
                if self._child is None:
                    _stop(child)

    def _start(self) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("wb") as log:
            child = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        weakref.finalize(self, _stop, child)
        return child


def _stop(child: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), child:  # Closing the pipe to a dead child can fail.
        child.kill()
