"""Results as JSON, one file for each suite and workload, and as Markdown."""

import json
import os
import platform
import re
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

Row = tuple[str, dict]
"""A table's title, and one of its rows by column name."""

PACKAGES = ("edgequant", "torch", "ai-edge-litert", "executorch", "ethos-u-vela")


def hardware(threads: int) -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores, {memory_gib:.0f} GiB, "
        f"{platform.system()}; {threads} thread{'s' * (threads > 1)} a tool. Python {platform.python_version()}, "
        + ", ".join(f"{package} {version(package)}" for package in PACKAGES)
        + "."
    )


def save(path: Path, threads: int, rows: list[Row], failure: str | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"hardware": hardware(threads), "rows": rows, "failure": failure}, indent=1))


def markdown(paths: list[Path]) -> str:
    results = {path.stem: json.loads(path.read_text()) for path in paths}
    tables = defaultdict(list)
    for workload, result in results.items():
        for title, row in result["rows"]:
            tables[title].append({"Workload": workload} | row)
    parts = [f"### {title}\n\n{_table(rows)}" for title, rows in tables.items()]
    parts += [f"**{name} failed:** {result['failure']}" for name, result in results.items() if result["failure"]]
    parts += dict.fromkeys(f"Measured on: {result['hardware']}" for result in results.values())
    return "\n\n".join(parts)


def _table(rows: list[dict]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    rules = ["---" if any(isinstance(row.get(column), str) for row in rows) else "---:" for column in columns]
    lines = [columns, rules, *([_cell(row.get(column, "")) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"
