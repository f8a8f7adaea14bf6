"""What a suite is given for each workload: the data, and a way to build it with any tool."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from benchmarks.job import COST_FILE
from benchmarks.workloads import WORKLOADS, Workload

ROOT = Path(__file__).parent.parent
PEER_PYTHON = ROOT / ".venv-litert-torch/bin/python"
# A peer's model and data are the user's own business: nothing is reported to its makers.
NO_TELEMETRY = {"NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Built(NamedTuple):
    folder: Path
    cost: dict
    """Columns: seconds, CPU seconds and peak memory."""


@dataclass
class Case:
    name: str
    data: Path
    folder: Path
    threads: int
    reuse_peers: bool

    @cached_property
    def workload(self) -> Workload:
        return WORKLOADS[self.name](self.data)

    def ours(self, target: str, **options: object) -> Built:
        return self.build("benchmarks.tools.edgequant:build", target=target, **options)

    def peer(self, function: str, python: Path = Path(sys.executable), **options: object) -> Built:
        """As `build`, unless an earlier run's files may be used again. Its cost then says that it is not this run's."""
        folder = self._folder_of(function, options)
        if self.reuse_peers and (folder / COST_FILE).exists():
            return Built(folder, json.loads((folder / COST_FILE).read_text()) | {"Timed in": "an earlier run"})
        return self.build(function, python, **options)

    def build(self, function: str, python: Path = Path(sys.executable), **options: object) -> Built:
        """Call "module:function" with a Job and the options, in a fresh process, and wait for it."""
        folder = self._folder_of(function, options)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        log = folder.with_name(f"{folder.name}.log")
        print(f"{self.name}: {folder.name}", file=sys.stderr, flush=True)
        command = [python, "-m", "benchmarks.job", function, self.data, self.name, folder, json.dumps(options)]
        threads = {f"{library}_NUM_THREADS": str(self.threads) for library in ("OMP", "MKL", "OPENBLAS")}
        with log.open("w") as output:
            done = subprocess.run(
                command, cwd=ROOT, env=os.environ | threads | NO_TELEMETRY, stdout=output, stderr=subprocess.STDOUT
            )
        if done.returncode:
            (folder / COST_FILE).unlink(missing_ok=True)
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"{folder.name} ended with status {done.returncode}: {last_line} (see {log})")
        return Built(folder, json.loads((folder / COST_FILE).read_text()))

    def _folder_of(self, function: str, options: dict) -> Path:
        tool = function.rpartition(".")[2].removesuffix(":build").replace(":", "-")
        words = [key if isinstance(value, dict) else str(value) for key, value in options.items()]
        return self.folder / "-".join([tool, *words])
