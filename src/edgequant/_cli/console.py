"""What every command shares: the result goes to standard output, and progress and errors to standard error."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from edgequant._errors import Error
from edgequant._progress import Advance, listening

FAILED, CRASHED = 1, 3  # A mistake in the command's syntax is 2.


@contextmanager
def working(as_json: bool) -> Iterator[None]:
    """Wrap a command's work: progress is shown, a model's own prints stay out of the result, and errors are plain."""
    try:
        with redirect_stdout(sys.stderr), _progress_bars():
            yield
    except Exception as error:
        if os.environ.get("EDGEQUANT_TRACEBACK"):
            raise
        message, status = str(error), FAILED
        if not isinstance(error, Error):
            status = CRASHED
            message = f"Unexpected {type(error).__name__}: {error}\nSet EDGEQUANT_TRACEBACK=1 to see where it arose."
        typer.echo(f"Error: {printable(message)}", err=True)
        if as_json:
            show_json({"error": message})
        raise typer.Exit(status) from error


def show(text: str) -> None:
    typer.echo(printable(text))


def note(text: str) -> None:
    """What was guessed or passed over, where no report will say it."""
    typer.echo(f"Note: {printable(text)}", err=True)


def show_json(result: Any) -> None:
    """JSON has no NaN or infinity, so they are null."""
    typer.echo(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))


def printable(text: str) -> str:
    """Names come from files and models. Escape what a terminal would obey or could not encode."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def _progress_bars() -> Iterator[None]:
    console = Console(stderr=True)
    title = TextColumn("{task.description}", markup=False)
    columns = (SpinnerColumn(), title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_interactive)
    announced = set()

    @contextmanager
    def bar(title: str, total: int | None) -> Iterator[Advance]:
        task = bars.add_task(title, total=total)
        try:
            yield lambda done: bars.advance(task, done)
        finally:
            bars.remove_task(task)

    @contextmanager
    def line(title: str, total: int | None) -> Iterator[Advance]:
        if title not in announced:
            announced.add(title)
            typer.echo(f"{printable(title)}...", err=True)
        yield lambda _: None

    with bars, listening(bar if console.is_interactive else line):
        yield
