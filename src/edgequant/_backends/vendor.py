"""Vendors' programs run in a child process, so that an abort or a hang is an Error and not the end of ours."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from edgequant._errors import Error, needs_extra

_LOG_LINES, _LOG_WIDTH = 30, 400
# They would crowd out what the program said. The exception that follows them stays.
_PYTHON_FRAMES = re.compile(r"^Traceback \(most recent call last\):\r?\n(?: .*\n)*", re.MULTILINE)


def run_vendor(name: str, command: Sequence[str | os.PathLike[str]], *, timeout: float, advice: str = "") -> str:
    """Run a program to its end, and return what it printed. `advice` says what a user can do if it fails."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=timeout
        )
    except subprocess.TimeoutExpired as expired:
        raise failure(name, f"did not finish in {timeout:g} s, and was stopped", expired.output, advice) from None
    except OSError as error:
        raise failure(name, f"could not be started ({error})", None, advice) from None
    if done.returncode:
        raise failure(name, describe_exit(done.returncode), done.stdout, advice)
    return done.stdout.decode(errors="replace")


def require_package(package: str, extra: str, purpose: str) -> None:
    with needs_extra(extra, purpose):
        if find_spec(package) is None:
            raise ImportError(f"No module named {package!r}")


def python_command(package: str, *arguments: str, extra: str, purpose: str) -> list[str]:
    """The command that starts this Python with `arguments`, provided that it has the optional `package`."""
    require_package(package, extra, purpose)
    # -P: files in the user's folder must not stand in for modules. -u: an abort must not lose the end of the log.
    return [sys.executable, "-P", "-u", *arguments]


def describe_exit(code: int) -> str:
    return f"failed with exit status {code}" if code >= 0 else f"was killed ({signal.strsignal(-code)})"


def failure(name: str, what_happened: str, log: bytes | str | None, advice: str = "") -> Error:
    """The Error for a program that let us down, ending with the end of its log."""
    text = log.decode(errors="replace") if isinstance(log, bytes) else log or ""
    text = _PYTHON_FRAMES.sub("", text)
    lines = [f"  {line[:_LOG_WIDTH]}" for line in text.splitlines() if line.strip()][-_LOG_LINES:]
    message = f"{name} {what_happened}. {advice}".rstrip()
    return Error("\n".join([f"{message} Its log ends:", *lines]) if lines else message)
