from rich.console import Console
from rich.table import Column, Table

from . import options
from .console import show_json, working


def targets(as_json: options.Json = False) -> None:
    """List the targets that a model can be compiled for."""
    with working(as_json):
        from edgequant._targets import builtin_targets

        found = builtin_targets()
    if as_json:
        fields = ("name", "summary", "precisions", "formats")
        show_json([{field: getattr(target, field) for field in fields} for target in found])
        return
    table = Table(
        Column("Target", no_wrap=True, style="bold"), "For", "Precisions", "Formats", box=None, pad_edge=False
    )
    for target in found:
        table.add_row(target.name, target.summary, _abridged(target.precisions), ", ".join(target.formats))
    Console(markup=False).print(table)


def _abridged(precisions: tuple[str, ...]) -> str:
    """The names, with a run such as a8w2, a8w3, a8w4 as a8w2-4."""
    runs: list[list[str]] = []
    for name in sorted(precisions, key=lambda name: (len(name), name)):
        if runs and runs[-1][-1] == name[:-1] + chr(ord(name[-1]) - 1):
            runs[-1].append(name)
        else:
            runs.append([name])
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1][-1]}" for run in runs)
