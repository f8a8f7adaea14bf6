"""Arm's reference model. It prints as it goes and aborts on some faults, so it lives in a child process."""

import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from edgequant._formats.vendor import describe_exit, failure, python_command

TIMEOUT_SECONDS = 1200

_NAME = "The TOSA reference model"
_SERVER = Path(__file__).with_name("reference_server.py")


def open_reference(data: bytes) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    """A function that runs a .tosa file on one set of inputs. Any verdict but TOSA_VALID is an Error."""
    return _Reference(data)


class _Reference:
    """The child starts on the first call, and again after a failure. It ends when this object is dropped."""

    def __init__(self, data: bytes) -> None:
        self._command = python_command("tosa_reference_model", str(_SERVER), extra="arm", purpose="Running TOSA")
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        temporary = TemporaryDirectory(prefix="edgequant-tosa-")
        weakref.finalize(self, temporary.cleanup)
        self._folder = Path(temporary.name)
        (self._folder / "model.tosa").write_bytes(data)

    def __call__(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            np.savez(self._folder / "inputs.npz", *inputs)
            child = self._child or self._start()
            # Until it has answered, the child is not to be used again: an interrupt would leave its answer waiting.
            self._child = None
            try:
                self._ask(child)
            except BaseException:
                _stop(child)
                raise
            self._child = child
            with np.load(self._folder / "outputs.npz", allow_pickle=False) as outputs:
                return [outputs[f"arr_{index}"] for index in range(len(outputs))]

    def _start(self) -> subprocess.Popen[bytes]:
        with (self._folder / "log").open("wb") as log:
            command = [*self._command, str(self._folder)]
            child = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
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
        raise failure(_NAME, what_happened, (self._folder / "log").read_bytes())


def _stop(child: subprocess.Popen[bytes]) -> None:
    with child:
        child.kill()
