"""The MODEL argument: where a model comes from."""

import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from edgequant._build.pixels import FILTERS, Pixels
from edgequant._errors import Error, needs_extra, suggest, users_code
from edgequant._progress import step

from .checkpoints import load_weights, read_checkpoint, weights_for
from .console import note
from .references import is_reference, resolve

_SOURCES = "Give a .pt2 file, package.module:factory, file.py:factory, timm:NAME, torchvision:NAME or hf:NAME."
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


def load_model(source: str, weights: Path | None = None) -> LoadedModel:
    with step("Loading the model"):
        library, _, name = source.partition(":")
        if library == "timm":
            return _from_timm(name, weights)
        if library == "hf":
            return _from_hugging_face(name, weights)
        if library == "torchvision" and not name.startswith("models."):
            return _from_torchvision(name, weights)
        if source.lower().endswith(".pt2"):
            loaded = _from_archive(Path(source))
        elif is_reference(source):
            loaded = _from_factory(source)
        elif source.lower().endswith(_WEIGHTS_ENDINGS):
            raise Error(
                f"{source} is a checkpoint, which does not say what the model computes. Give it as --weights, and as "
                "the model timm:NAME, torchvision:NAME or file.py:factory."
            )
        else:
            raise Error(f"{source} is not a model. {_SOURCES}")
        if weights and loaded.is_exported:
            raise Error(f"{source} is exported, so it holds its weights. Leave out --weights, or export it again.")
        if weights:
            load_weights(loaded.model, weights_for(loaded.model, read_checkpoint(weights), weights), weights)
        return loaded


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


def _from_timm(name: str, weights: Path | None) -> LoadedModel:
    with needs_extra("timm", "A timm: model"):
        import timm
        from timm.data import resolve_model_data_config

    if ":" not in name and not timm.is_model(name):
        raise Error(f"timm has no model {name!r}.{suggest(name, timm.list_models())}")
    model = _classifier(f"timm:{name}", partial(timm.create_model, name, pretrained=weights is None), weights)
    data = resolve_model_data_config(model)
    resize = "stretch" if data["crop_mode"] == "squash" else "crop"
    resample = data["interpolation"] if data["interpolation"] in FILTERS else "bicubic"
    pixels = Pixels(data["mean"], data["std"], 1.0, resize, min(data["crop_pct"], 1.0), resample)
    return LoadedModel(model, shapes=((1, *data["input_size"]),), pixels=pixels)


def _from_torchvision(source: str, weights: Path | None) -> LoadedModel:
    """NAME, or NAME.TAG for other weights than the default ones, as in resnet50.IMAGENET1K_V1."""
    with needs_extra("torchvision", "A torchvision: model"):
        from torchvision import models

    (name, _, tag), names = source.partition("."), models.list_models(models)
    if name.lower() not in names:
        raise Error(f"torchvision has no classifier {name!r}.{suggest(name, names)}")
    releases = models.get_model_weights(name).__members__
    if (release := releases.get(tag.upper() or "DEFAULT")) is None:
        raise Error(f"torchvision has no weights {tag!r} for {name}. It has {', '.join(releases)}.")
    create = partial(models.get_model, name, weights=None if weights else release)
    model, data = _classifier(f"torchvision:{name}", create, weights), release.transforms()
    if weights and hasattr(model, "transform_input"):
        model.transform_input = True
        note(f"{name} was given transform_input=True, as with its pretrained weights. If yours differ, use a factory.")
    (side,), (resized,) = data.crop_size, data.resize_size
    pixels = Pixels(data.mean, data.std, 1.0, "crop", min(side / resized, 1.0), data.interpolation.value)
    return LoadedModel(model, shapes=((1, 3, side, side),), pixels=pixels)


def _from_hugging_face(name: str, weights: Path | None) -> LoadedModel:
    """A decoder, by its name on the hub or its folder. No code that comes with it is run."""
    with needs_extra("transformers", "An hf: model"):
        import torch
        import transformers

    transformers.logging.disable_progress_bar()
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise Error(
            f"Could not load hf:{name} as a decoder: {cause}\nFor another kind, give file.py:factory."
        ) from error
    model, found = loaded
    if weights:
        load_weights(model, weights_for(model, read_checkpoint(weights), weights), weights)
    elif found["missing_keys"]:
        raise Error(f"hf:{name} lacks {min(found['missing_keys'])}, so it is no decoder. Give it as file.py:factory.")
    return LoadedModel(model.eval())


def _classifier(source: str, create: Callable[..., Any], path: Path | None) -> Any:
    """A library's model. A checkpoint's may have been trained for another number of classes."""
    tensors = read_checkpoint(path) if path else {}
    try:
        model = create()
    except Exception as error:
        raise Error(f"Could not load {source}: {error}\nCheck the name and the network, or give --weights.") from error
    if path:
        weights, (last, scores) = weights_for(model, tensors, path), list(model.state_dict().items())[-1]
        if last in weights and weights[last].shape[:1] != scores.shape[:1]:
            model = create(num_classes=len(weights[last]))
        load_weights(model, weights, path)
    return model.eval()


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
    if isinstance(model, torch.nn.Module):
        model.eval()  # A train() of the user's may return nothing.
    return LoadedModel(model, examples)
