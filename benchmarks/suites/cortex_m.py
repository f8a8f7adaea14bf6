"""Plain C on Cortex-M cores in QEMU, at the default effort. It needs arm-none-eabi-gcc and qemu-system-arm.

Figures are the report's: instructions, not cycles, of code that gcc compiled with -O2. RAM is the arena and the stack,
and flash is code and weights. Accuracy is that of the C on the host, on all evaluation inputs. The networks other than
kws and vww are untrained, and show speed alone. `operators` runs the tests' whole operator table, and `tricky` their
tricky models, each on every core: a build fails unless the core gives the host's bits.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import edgequant as eq
from benchmarks import measures
from benchmarks.case import ROOT, Case
from benchmarks.results import Row

TUNED = ("cortex-m55", "cortex-m4")
TARGETS = (*TUNED, "c")
PRECISIONS = {"kws": ("a8w8", "a8w4", "a16w8"), "vww": ("a8w8",)}


class Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(before, after, 3, stride, 1), nn.ReLU(), nn.Conv2d(after, after, 3, 1, 1))
        self.skip = nn.Conv2d(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.skip(x)).relu()


class Mean(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(tuple(range(2, x.ndim)))


def _network(*layers: nn.Module) -> nn.Module:
    """With a ReLU after each weighted layer but the last."""
    weighted = (nn.Conv1d, nn.Conv2d, nn.Linear)
    parts = [part for layer in layers for part in ([layer, nn.ReLU()] if isinstance(layer, weighted) else [layer])]
    return nn.Sequential(*parts[:-1]).eval()


def _separable(before: int, after: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(before, before, 3, stride, 1, groups=before), nn.Conv2d(before, after, 1)]


def networks() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    torch.manual_seed(0)
    blocks = Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)
    odd = nn.Conv2d(3, 7, 3, 1, 1), nn.Conv2d(7, 13, 3, 2, 1), *_separable(13, 27, 1), nn.Conv2d(27, 35, 3, 2, 1)
    narrow = nn.Conv2d(3, 11, 3, 2, 1), *_separable(11, 19, 1), *_separable(19, 23, 2), *_separable(23, 37, 1)
    signal = nn.Conv1d(6, 16, 7), nn.MaxPool1d(2), nn.Conv1d(16, 32, 5), nn.Conv1d(32, 32, 3, dilation=2)
    lenet = nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.Flatten()
    tiny = nn.Conv2d(1, 4, 3, 1, 1), nn.MaxPool2d(2), nn.Conv2d(4, 8, 3, 1, 1), nn.MaxPool2d(2), nn.Flatten()
    widths = 640, 128, 128, 8, 128, 128, 640
    return {
        "resnet8": (_network(nn.Conv2d(3, 16, 3, 1, 1), *blocks, Mean(), nn.Linear(64, 10)), (3, 32, 32)),
        "odd_channels": (_network(*odd, Mean(), nn.Linear(35, 5)), (3, 31, 29)),
        "narrow_separable": (_network(*narrow, Mean(), nn.Linear(37, 5)), (3, 33, 33)),
        "conv1d": (_network(*signal, Mean(), nn.Linear(32, 6)), (6, 128)),
        "lenet": (_network(*lenet, nn.Linear(256, 120), nn.Linear(120, 84), nn.Linear(84, 10)), (1, 28, 28)),
        "four_channels": (_network(*tiny, nn.Linear(392, 10)), (1, 28, 28)),
        "dense": (_network(*map(nn.Linear, widths, widths[1:])), (640,)),
    }


WORKLOADS = (*PRECISIONS, *networks(), "operators", "tricky")


def run(case: Case) -> Iterator[Row]:
    if case.name in PRECISIONS:
        yield from _trained(case)
    elif case.name in networks():
        yield from _untrained(*networks()[case.name])
    else:
        sys.path.append(str(ROOT / "tests"))
        yield from _operators() if case.name == "operators" else _tricky()


def _costs(report: dict) -> dict:
    core = report["core"]
    ram = report["arena_bytes"] + core["stack_bytes"]
    return {"Instructions": core["instructions"], "RAM bytes": ram, "Flash bytes": core["flash_bytes"]}


def _trained(case: Case) -> Iterator[Row]:
    for precision in PRECISIONS[case.name]:
        for target in (*TARGETS, "litert") if precision == "a8w8" else TUNED:
            folder: Path = case.ours(target, precision=precision).folder
            costs = _costs(json.loads((folder / "figures.json").read_text())) if target in TARGETS else {}
            accuracy = measures.accuracy(case.workload, eq.load(folder)(case.workload.evaluation.inputs))
            yield "MLPerf Tiny's models", {"Target": target, "Precision": precision} | costs | accuracy


def _untrained(model: nn.Module, shape: tuple[int, ...]) -> Iterator[Row]:
    samples = torch.randn(16, *shape)
    with FlopCounterMode(display=False) as counter:
        model(samples[:1])
    multiplies = counter.get_total_flops() // 2
    for target in TUNED:
        costs = _costs(eq.compile(model, samples, target).report.to_dict())
        each = f"{costs['Instructions'] / multiplies:.2f}"
        yield "Other networks", {"Target": target, "Multiplies": multiplies, "Instructions a multiply": each} | costs


def _operators() -> Iterator[Row]:
    from models import sqnr
    from operator_table import FAMILIES

    for target in TARGETS:
        for precision in ("a8w8", "a16w8"):
            rows, failed = {name: row for family in FAMILIES.values() for name, row in family.items()}, []
            for name, row in rows.items():
                torch.manual_seed(0)
                samples = [row.draw() for _ in range(48)]
                options = {"example_inputs": samples[0], "precision": precision, "effort": "fast"}
                build = eq.compile(row.module, samples, target, **options)
                failed += [name] * (min(sqnr(row.module, build, samples[-8:])) < row.floor or not build.report.core)
            yield "Coverage", {"Target": target, "Precision": precision, "Cases": len(rows), "Failed": " ".join(failed)}


def _tricky() -> Iterator[Row]:
    from models import sqnr
    from tricky_models import CASES

    for target in TARGETS:
        failed = []
        for name, tricky in CASES.items():
            model, calibration, fresh = tricky.build()
            build = eq.compile(model, calibration, target)
            failed += [name] * (min(sqnr(model, build, fresh)) < tricky.floor_db or not build.report.core)
        yield "Coverage", {"Target": target, "Precision": "a8w8", "Cases": len(CASES), "Failed": " ".join(failed)}
