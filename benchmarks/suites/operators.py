"""ExecuTorch's own operator suite, which its wheel ships, at the default settings and `effort="fast"`.

Each case is a small model with one example. Its calibration and test inputs are that example with each float tensor's
values shuffled, so the ranges are the example's. A case is valid if torch runs and exports it, and its results are
finite and not empty. It is right if the file keeps 20 dB on each float output, and 90% of each integer one.
"""

import importlib
import inspect
import logging
import pkgutil
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from unittest import SkipTest

import torch
from torch import nn
from torch.utils import _pytree as pytree

import edgequant as eq
from benchmarks.case import Case
from benchmarks.results import Row

WORKLOADS = ("litert", "xnnpack", "ethos-u55-128")
VERDICTS = ("Right", "Refused", "Inexact, and warned", "Silently wrong", "Crashed")
SAMPLES, LEAST_DB, LEAST_EQUAL = 20, 20.0, 0.9


def cases() -> Iterator[tuple[str, nn.Module, tuple]]:
    from executorch.backends.test.suite import operators

    found = []
    runner = SimpleNamespace(
        lower_and_run_model=lambda model, inputs, **_: found.append((model, inputs)),
        _flow=SimpleNamespace(quantize=False),
    )
    for module in pkgutil.iter_modules(operators.__path__):
        for name, test in vars(importlib.import_module(f"{operators.__name__}.{module.name}")).items():
            if name.startswith("test_") and inspect.isfunction(test):
                torch.manual_seed(0)
                with suppress(SkipTest):
                    test(runner, *[torch.float32] * ("dtype" in inspect.signature(test).parameters))
                yield from ((f"{name}[{index}]", *each) for index, each in enumerate(found))
                found.clear()


def _shuffled(inputs: tuple) -> tuple:
    def shuffle(x: torch.Tensor) -> torch.Tensor:
        return x.flatten()[torch.randperm(x.numel())].reshape(x.shape) if x.is_floating_point() else x.clone()

    return pytree.tree_map_only(torch.Tensor, shuffle, inputs)


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@torch.no_grad()
def _is_valid(model: nn.Module, samples: list[tuple]) -> bool:
    try:
        torch.export.export(model, _shuffled(samples[0]))
        results = [model(*pytree.tree_map_only(torch.Tensor, torch.clone, each)) for each in samples]
    except Exception:
        return False
    return all(x.numel() and x.isfinite().all() for x in _tensors([samples, results]))


@torch.no_grad()
def judge(model: nn.Module, inputs: tuple, target: str) -> tuple[str, str] | None:
    """A verdict and its cause, if the case is valid."""
    torch.manual_seed(0)
    samples = [_shuffled(inputs) for _ in range(SAMPLES + 4)]
    if not _is_valid(model.eval(), samples):
        return None
    try:
        build = eq.compile(model, samples[:SAMPLES], target, example_inputs=samples[0], effort="fast")
        got = [_tensors(build(*_tensors(each))) for each in samples[SAMPLES:]]
    except eq.Error as error:
        is_clear = "report this" not in str(error) and "log ends" not in str(error) and "not load" not in str(error)
        return "Refused" if is_clear else "Crashed", " ".join(str(error).split())
    except Exception as error:
        return "Crashed", repr(error)
    exact = [_tensors(model(*each)) for each in samples[SAMPLES:]]
    for wanted, found in zip(zip(*exact, strict=True), zip(*got, strict=True), strict=True):
        a, b = torch.stack(wanted).double(), torch.stack(found).double()
        if wanted[0].is_floating_point():
            is_right, figure = (
                (a - b).norm() <= a.norm() / 10 ** (LEAST_DB / 20),
                f"{20 * (a.norm() / (a - b).norm()).log10():.1f} dB",
            )
        else:
            is_right, figure = (share := (a == b).double().mean()) >= LEAST_EQUAL, f"{share:.0%} equal"
        if not is_right:
            return "Inexact, and warned" if build.report.warnings else "Silently wrong", figure
    return "Right", ""


def run(case: Case) -> Iterator[Row]:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    judged = {name: found for name, model, inputs in cases() if (found := judge(model, inputs, case.name))}
    counts = Counter(verdict for verdict, _ in judged.values())
    yield "Valid cases", {"All": len(judged)} | {verdict: counts[verdict] for verdict in VERDICTS}
    for name, (verdict, cause) in judged.items():
        if verdict != "Right":
            yield "Those not right", {"Case": name, "Verdict": verdict, "Cause": cause[:160]}
