"""Builds against their float model."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

from torch import nn
from torch.export import ExportedProgram

from edgequant._build.build import Build
from edgequant._data.models import borrowed
from edgequant._errors import Error
from edgequant._report.evaluation import Comparison, Evaluation
from edgequant._report.text import heading
from edgequant._verify import evaluation

Model = nn.Module | ExportedProgram


@overload
def evaluate(
    build: Build, model: Model, data: Any, *, labels: Any = None, classes: Sequence[str] | None = None
) -> Evaluation: ...
@overload
def evaluate(
    build: Sequence[Build], model: Model, data: Any, *, labels: Any = None, classes: Sequence[str] | None = None
) -> Comparison: ...
def evaluate(
    build: Build | Sequence[Build], model: Model, data: Any, *, labels: Any = None, classes: Sequence[str] | None = None
) -> Evaluation | Comparison:
    """Run a build's file, or those of several, beside the float model on held-out data. Print the result.

    `data` is read as calibration data is. Labels come with it, or as `labels`. `classes` are their names, in order.
    """
    builds = list(build) if isinstance(build, Sequence) else [build]
    if not (builds and all(isinstance(each, Build) for each in builds)):
        raise Error(
            f"Give a Build or a list of them first, then the model, not {build!r:.80}. eq.load opens a saved one."
        )
    if len(builds) > 1 and isinstance(data, Iterator):
        raise Error("The data can be read only once, and each build needs it. Pass a list, a loader or a path.")
    with borrowed(model):
        results = [evaluation.evaluate(each, model, data, heading(each.report), labels, classes) for each in builds]
    return results[0] if isinstance(build, Build) else Comparison(results)
