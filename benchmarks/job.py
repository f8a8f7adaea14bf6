"""The child's side of a build: `python -m benchmarks.job MODULE:FUNCTION DATA WORKLOAD FOLDER OPTIONS_JSON`."""

import gc
import json
import os
import pkgutil
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from benchmarks.workloads import WORKLOADS, Workload

COST_FILE = "cost.json"
# What torch.export would import on first use.
LATE_IMPORTS = ("torch._dynamo", "torch.export._trace", "sympy.tensor.tensor")


@dataclass
class Job:
    data: Path
    name: str
    folder: Path

    def workload(self) -> Workload:
        return WORKLOADS[self.name](self.data)

    @contextmanager
    def measured(self, *late_imports: str) -> Iterator[None]:
        """Record the block's time, with that of the programs it starts, and this process's peak memory during it.

        No tool's imports are on the clock: name the modules that the block would import on first use.
        """
        for name in (*LATE_IMPORTS, *late_imports):
            import_module(name)
        gc.collect()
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
