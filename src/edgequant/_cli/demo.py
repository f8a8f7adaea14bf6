from pathlib import Path
from typing import TYPE_CHECKING

import edgequant
from edgequant._errors import needs_extra
from edgequant._progress import step

from . import options
from .console import show, show_json, working

if TYPE_CHECKING:
    import torch

_TRAINING_IMAGES, _CALIBRATION_IMAGES, _EPOCHS = 1297, 128, 8


def demo(
    target: options.Target = "litert",
    out: options.Out = Path("out/demo"),
    as_json: options.Json = False,
) -> None:
    """Train a small network on handwritten digits, compile it, and compare its file with the float model."""
    with working(as_json):
        from edgequant._build.storage import check_destination
        from edgequant._targets import load_target

        load_target(target)
        check_destination(out)
        with step("Loading the digits"):
            images, labels = _digits()
        model = _trained(images[:_TRAINING_IMAGES], labels[:_TRAINING_IMAGES])
        edgequant.compile(model, images[:_CALIBRATION_IMAGES], target).save(out)

        build = edgequant.load(out)
        unseen, answers = images[_TRAINING_IMAGES:], labels[_TRAINING_IMAGES:]
        with step("Running the saved file"):
            in_float, in_int8 = ((run(unseen).argmax(1) == answers).double().mean().item() for run in (model, build))
    if as_json:
        accuracy = {"images": len(unseen), "float_accuracy": in_float, "int8_accuracy": in_int8}
        show_json({"folder": str(out), **accuracy, "report": build.report.to_dict()})
    else:
        show(f"{build.report}\n\nAccuracy on {len(unseen)} digits that neither training nor calibration saw:")
        show(f"  float model  {in_float:.1%}\n  int8 file    {in_int8:.1%}\n\nSaved in {out}")


def _digits() -> tuple["torch.Tensor", "torch.Tensor"]:
    """scikit-learn's copy of the UCI optical digits, 8 by 8 pixels each, shuffled."""
    with needs_extra("demo", "The demo"):
        from sklearn.datasets import load_digits
    import torch

    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    return torch.tensor(digits.images / 16, dtype=torch.float32)[order, None], torch.tensor(digits.target)[order]


def _trained(images: "torch.Tensor", labels: "torch.Tensor") -> "torch.nn.Module":
    import torch
    from torch import nn

    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    with step("Training", _EPOCHS) as advance:
        for _ in range(_EPOCHS):
            for batch in torch.randperm(len(images)).split(64):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()
            advance(1)
    return model.eval()
