"""Compilers and emulators, run in a folder of their own."""

import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

from edgequant._errors import Error

HARNESS = Path(__file__).parent / "harness"


class Workshop:
    """The folder holds a model's source as model.c, and is removed with this object."""

    def __init__(self, source: bytes) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="edgequant-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        (self.folder / "model.c").write_bytes(source)

    def run(self, purpose: str, *command: object) -> str:
        words = [str(word) for word in command]
        try:
            done = subprocess.run(
                words, cwd=self.folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise Error(f"{Path(words[0]).name} could not be started: {error.strerror}.") from error
        if done.returncode:
            said = done.stderr.strip()[:2000] or f"It ended with status {done.returncode}."
            raise Error(f"{Path(words[0]).name} failed to {purpose}. {said}")
        return done.stdout

    def start(self, name: str) -> Callable[[], None]:
        """A program that answers each byte with a byte once its work is done. A stream would wait on one a call."""
        log = self.folder / f"{name}.log"
        try:
            with log.open("wb") as errors:
                program = subprocess.Popen([self.folder / name], 0, None, PIPE, PIPE, errors, cwd=self.folder)
        except OSError as error:
            raise Error(f"{name} could not be started: {error.strerror}.") from error
        weakref.finalize(self, _stop, program)

        def work() -> None:
            assert program.stdin and program.stdout
            with suppress(BrokenPipeError):
                program.stdin.write(b".")
            if not program.stdout.read(1):
                said = log.read_text(errors="replace").strip()[:2000] or f"It ended with status {program.wait()}."
                raise Error(f"{name} failed to run. {said}")

        return work


def _stop(program: "subprocess.Popen[bytes]") -> None:
    with program:
        program.kill()
