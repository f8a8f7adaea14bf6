"""A runtime that prints as it goes and aborts on some faults lives in a child process."""

import subprocess
import threading
import time
import weakref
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
            np.savez(self.folder / "inputs.npz", *inputs)
            child = self._child or self._start()
            # Until it has answered, the child is not to be used again: an interrupt would leave its answer waiting.
            self._child = None
            try:
                self._ask(child)
            except BaseException:
                _stop(child)
                raise
            self._child = child
            with np.load(self.folder / "outputs.npz", allow_pickle=False) as outputs:
                return [outputs[f"arr_{index}"] for index in range(len(outputs))]

    def _start(self) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("wb") as log:
            child = subprocess.Popen(
                self._command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        weakref.finalize(self, _stop, child)
        return child

    def _ask(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stdin and child.stdout
        watchdog = threading.Timer(TIMEOUT_SECONDS, child.kill)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        watchdog.start()
        try:
            child.stdin.write(b"\n")
            if child.stdout.read(1):
                return
        except BrokenPipeError:
            pass
        finally:
            watchdog.cancel()
        late = time.monotonic() >= deadline
        what_happened = f"did not finish in {TIMEOUT_SECONDS:g} s" if late else describe_exit(child.wait())
        raise failure(self._name, what_happened, (self.folder / "log").read_bytes())


def _stop(child: subprocess.Popen[bytes]) -> None:
    with child:
        child.kill()
