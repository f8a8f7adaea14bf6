"""The child's side of a build: `python -m benchmarks.job MODULE:FUNCTION DATA WORKLOAD FOLDER OPTIONS_JSON`."""

import json
import os
import pkgutil
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Workload

COST_FILE = "cost.json"


@dataclass
class Job:
    data: Path
    name: str
    folder: Path

    def workload(self) -> Workload:
        return WORKLOADS[self.name](self.data)

    @contextmanager
    def measured(self) -> Iterator[None]:
        """Record the block's time, with that of the programs it starts, and this process's peak memory during it."""
        Path("/proc/self/clear_refs").write_text("5")  # Forget the peak that loading the data left.
        start, cpu_start = time.perf_counter(), _cpu_seconds()
        yield
        cost = {
            "Seconds": time.perf_counter() - start,
            "CPU seconds": _cpu_seconds() - cpu_start,
            "Peak MiB": int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024,
        }
        (self.folder / COST_FILE).write_text(json.dumps(cost))


def _cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


if __name__ == "__main__":
    function, data, name, folder, options = sys.argv[1:]
    pkgutil.resolve_name(function)(Job(Path(data), name, Path(folder)), **json.loads(options))
