"""The MODEL argument: where a model comes from."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgequant._build.pixels import FILTERS, Pixels
from edgequant._errors import Error, needs_extra, suggest
from edgequant._progress import step

from .references import is_reference, resolve, users_code

_SOURCES = "Give a .pt2 file, package.module:factory, file.py:factory or timm:NAME."
_WRITE_A_FACTORY = (
    "Write a function that builds the model, loads its weights and returns it, and give file.py:function."
)
_WEIGHTS_ENDINGS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


@dataclass(frozen=True)
class LoadedModel:
    """A module in evaluation mode or an exported program, with what its source says about its inputs."""

    model: Any
    example_inputs: tuple[Any, ...] | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    pixels: Pixels | None = None

    @property
    def is_exported(self) -> bool:
        import torch

        return isinstance(self.model, torch.export.ExportedProgram)


def load_model(source: str) -> LoadedModel:
    with step("Loading the model"):
        if source.startswith("timm:"):
            return _from_timm(source.removeprefix("timm:"))
        if source.lower().endswith(".pt2"):
            return _from_archive(Path(source))
        if is_reference(source):
            return _from_factory(source)
        if source.lower().endswith(_WEIGHTS_ENDINGS):
            raise Error(f"{source} is a checkpoint, which does not say what the model computes. {_WRITE_A_FACTORY}")
        raise Error(f"{source} is not a model. {_SOURCES}")


def with_classes(overrides: Mapping[str, str | None], model: Any) -> dict[Any, str | None]:
    """The overrides, with each key that names no module but a class of module replaced by that class."""
    import torch

    classes = {name: kind for name, kind in vars(torch.nn).items() if inspect.isclass(kind)}
    if isinstance(model, torch.nn.Module):
        modules = dict(model.named_modules())
        classes |= {type(module).__name__: type(module) for module in modules.values()}
        classes = {name: kind for name, kind in classes.items() if name not in modules}
    return {classes.get(key, key): precision for key, precision in overrides.items()}


def _from_archive(path: Path) -> LoadedModel:
    advice = "Write it with torch.export.save(torch.export.export(model.eval(), example_inputs), path)."
    if not path.is_file():
        raise Error(f"{path} does not exist. Check the path.")
    import torch

    logging.disable(logging.WARNING)  # torch logs a traceback for each format that it tries.
    try:
        with path.open("rb") as file:
            return LoadedModel(torch.export.load(file))
    except Exception as error:
        raise Error(f"{path} is damaged, or not an exported program that torch can load. {advice}") from error
    finally:
        logging.disable(logging.NOTSET)


def _from_timm(name: str) -> LoadedModel:
    with needs_extra("timm", "A timm: model"):
        import timm
        from timm.data import resolve_model_data_config

    if ":" not in name and not timm.is_model(name):
        raise Error(f"timm has no model {name!r}.{suggest(name, timm.list_models())}")
    try:
        model = timm.create_model(name, pretrained=True).eval()
    except Exception as error:
        raise Error(f"timm could not load {name} with its weights: {error}\nCheck the name and the network.") from error
    data = resolve_model_data_config(model)
    resize = "stretch" if data["crop_mode"] == "squash" else "crop"
    resample = data["interpolation"] if data["interpolation"] in FILTERS else "bicubic"
    pixels = Pixels(data["mean"], data["std"], 1.0, resize, min(data["crop_pct"], 1.0), resample)
    return LoadedModel(model, shapes=((1, *data["input_size"]),), pixels=pixels)


def _from_factory(source: str) -> LoadedModel:
    made = resolve(source)
    import torch

    kinds = (torch.nn.Module, torch.export.ExportedProgram)
    if callable(made) and not isinstance(made, kinds):
        with users_code(f"Calling {source}"):
            made = made()
    model, examples = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, kinds):
        what = "a state_dict" if isinstance(model, Mapping) else type(model).__name__
        raise Error(f"{source} gives {what}, not a model. {_WRITE_A_FACTORY}")
    if examples is not None:
        examples = tuple(examples) if isinstance(examples, tuple | list) else (examples,)
        if not all(isinstance(example, torch.Tensor) for example in examples):
            raise Error(f"The example inputs that {source} gives are not all tensors. Return a tuple of tensors.")
    return LoadedModel(model.eval() if isinstance(model, torch.nn.Module) else model, examples)
