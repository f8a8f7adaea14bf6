"""The command line, one command a file. Each imports what it needs when it runs, so that --help is instant."""

import logging
from typing import Annotated

import typer

import edgequant

from .check import check
from .compile import compile
from .demo import demo
from .evaluate import evaluate
from .run import run
from .targets import targets

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (compile, check, evaluate, run, targets, demo):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"edgequant {edgequant.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """A PyTorch model in, a verified integer model file out."""


def main() -> None:
    logging.getLogger("edgequant").disabled = True  # The report that is printed has the warnings.
    app(prog_name="edgequant")
