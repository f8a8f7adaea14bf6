"""Compilers and emulators, run in a folder of their own."""

import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path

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
