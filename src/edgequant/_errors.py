"""The one exception that users catch, and help in wording it."""

import difflib
import importlib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class Error(Exception):
    """Every deliberate error. The message names the module or file, the cause, and what to do."""


# No index has this package, so advice that named it would install nothing, or someone else's.
UPGRADE = "Upgrade it: in a newer clone of edgequant, run `python -m pip install .`"


def install_advice(extra: str) -> str:
    return f'Install it: in your clone of edgequant, run `python -m pip install ".[{extra}]"`'


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the import of an optional package, so that its absence gives the line that installs it."""
    try:
        yield
    except ImportError as error:
        raise Error(f"{purpose} needs a package that did not import ({error}). {install_advice(extra)}") from error


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """What it raises is the user's to mend, so the message gives its line."""
    try:
        yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        ours = ("<", str(Path(__file__).parent), importlib.__file__)
        theirs = (frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours))
        where = next((f" at {frame.filename}:{frame.lineno}" for frame in theirs), "")
        raise Error(f"{doing} raised {type(error).__name__}{where}: {error}") from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the choices nearest to a mistyped word; empty if none is near."""
    choices = list(choices)
    near = [choice for choice in choices if choice.lower() == word.lower()]
    near = near or difflib.get_close_matches(word, choices, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
