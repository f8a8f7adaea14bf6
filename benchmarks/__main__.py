"""Measure edgequant beside its peers, and print the results as Markdown. Needs Linux and the `bench` extra."""

import argparse
import pkgutil
import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch

from benchmarks import results, suites
from benchmarks.case import ROOT, Case

SUITES = {
    module.name.replace("_", "-"): import_module(f"{suites.__name__}.{module.name}")
    for module in pkgutil.iter_modules(suites.__path__)
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:14}{suite.__doc__.splitlines()[0]}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", type=Path, help="the data folder, as benchmarks/workloads.py describes it")
    parser.add_argument("suites", nargs="*", default=list(SUITES), help="default: all")
    parser.add_argument("--workloads", nargs="+", metavar="NAME", help="default: all that each suite has")
    parser.add_argument("--threads", type=int, default=1, help="for every tool and runtime (default: 1)")
    parser.add_argument("--out", type=Path, default=ROOT / "out/bench", help="for results, built files and logs")
    parser.add_argument("--reuse-peers", action="store_true", help="keep the peers' files from an earlier run")
    parser.add_argument("--show", action="store_true", help="print the stored results, and run nothing")
    arguments = parser.parse_args()

    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    offered = dict.fromkeys(name for suite in arguments.suites for name in SUITES[suite].WORKLOADS)
    if unknown := set(arguments.workloads or ()) - set(offered):
        parser.error(f"no workload {', '.join(unknown)} in these suites; choose from {', '.join(offered)}")
    arguments.workloads = arguments.workloads or list(offered)
    return arguments


def run(suite: ModuleType, case: Case, path: Path) -> bool:
    """Store the suite's rows. A failure is stored with the rows before it, and does not stop other workloads."""
    rows, failure = [], None
    try:
        rows.extend(suite.run(case))
    except Exception as error:
        traceback.print_exc()
        failure = f"{type(error).__name__}: {error}"
    results.save(path, case.threads, rows, failure)
    return failure is None


def main() -> int:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    data, out, passed = arguments.data.resolve(), arguments.out.resolve(), True
    for title in arguments.suites:
        suite = SUITES[title]
        names = [name for name in suite.WORKLOADS if name in arguments.workloads]
        paths = {name: out / "results" / title / f"{name}.json" for name in names}
        if not arguments.show:
            for name, path in paths.items():
                case = Case(name, data, out / "builds" / name, arguments.threads, arguments.reuse_peers)
                passed &= run(suite, case, path)
        if stored := [path for path in paths.values() if path.exists()]:
            print(f"## {title}\n\n{suite.__doc__.strip()}\n\n{results.markdown(stored)}\n", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
