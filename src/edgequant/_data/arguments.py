"""How an item of calibration data becomes the model's arguments: found by trying the sensible ways on the model."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from edgequant._errors import Error
from edgequant._torch import pytree

from .models import evaluating

Arguments = tuple[tuple, dict[str, Any]]
Pick = Callable[[Any], Arguments]
_TURNED = "The calibration images fit the model only with their channels moved first, so they were."
Arrange = Callable[[torch.Tensor], torch.Tensor]
_LABEL_KEYS = ("label", "labels", "target", "targets")


@dataclass(frozen=True)
class Binding:
    """`args` and `kwargs` are the example to export with, and `result` is what the model gives for it."""

    args: tuple
    kwargs: dict[str, Any]
    result: Any
    pick: Pick
    arrange: Arrange
    notes: tuple[str, ...]

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tensors_of((self.args, self.kwargs))

    def feed(self, item: Any) -> tuple[torch.Tensor, ...]:
        try:
            return tuple(map(self.arrange, tensors_of(self.pick(_plain(item)))))
        except (KeyError, IndexError, TypeError) as error:
            raise Error(f"A calibration item is built differently from the first one ({error!r}).") from error


def tensors_of(tree: Any) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in pytree.tree_leaves(_plain(tree)) if isinstance(leaf, torch.Tensor))


def fits(shape: torch.Size, example: torch.Size) -> bool:
    """Whether a tensor is a batch of samples, one sample without its batch axis, or a stack of whole batches."""
    return example[1:] in (shape[1:], shape) or shape[1:] == example


def _plain(value: Any) -> Any:
    """Arrays become tensors, and mappings of any class dictionaries."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The array may be read-only, and is only read.
            usable = value.dtype.isnative and min(value.strides, default=0) >= 0
            return torch.as_tensor(value if usable else value.astype(value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_plain(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items if isinstance(value, list) else tuple(items)
    return value.detach() if isinstance(value, torch.Tensor) else value


def bind(
    model: nn.Module, item: Any, example: Any, program: ExportedProgram | None, *, any_shape: bool = False
) -> Binding:
    """With `any_shape`, for dynamic shapes, the item need not have the example's."""
    ambiguous, item = getattr(item, "ambiguous", False), _plain(item)
    if not tensors_of(item):
        raise Error(f"The calibration data must hold tensors or arrays of numbers, but its first item is {item!r:.80}.")
    if any(tensor.numel() == 0 for tensor in tensors_of(item)[:1]):
        raise Error("The calibration data is empty. Pass about a hundred real samples.")
    given = _given_example(model, example, program)
    parameters = _parameters(model, program)
    failures = []
    for pick in _picks(item, parameters, given, ambiguous):
        for arrange, note in _arrangements(tensors_of(pick(item)), given, any_shape):
            for args, kwargs in [given] if given else _examples(pick(item), arrange):
                try:
                    with evaluating(model):
                        copied_args, copied_kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
                        result = model(*copied_args, **copied_kwargs)
                except Exception as error:
                    failures.append((tensors_of((args, kwargs)), error))
                else:
                    return Binding(args, kwargs, result, pick, arrange, note)
    raise _mismatch(model, item, given, failures)


def _mismatch(model: nn.Module, item: Any, given: Arguments | None, failures: list) -> Error:
    def shapes(tensors: Any) -> str:
        return ", ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors)

    if not failures:
        wanted = f"the inputs to deploy, {shapes(tensors_of(given))}" if given else "the arguments of forward"
        return Error(f"The calibration data ({shapes(tensors_of(item))}) does not match {wanted}.")
    tensors, error = failures[0]
    is_pixels = any(tensor.dtype == torch.uint8 for tensor in tensors)
    advice = (
        "If it takes floats, preprocess the uint8 data as in training, for example x.float() / 255."
        if is_pixels
        else "Pass data of the shapes and types that it was trained on, or give example_inputs."
    )
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    return Error(f"{type(model).__name__} does not run on inputs of shape {shapes(tensors)}: {cause}\n{advice}")


def _float32(tree: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda t: (t.float() if t.is_floating_point() else t).cpu(), tree)


def _given_example(model: nn.Module, example: Any, program: ExportedProgram | None) -> Arguments | None:
    if example is None:
        if program is None:
            return None
        if program.example_inputs is None:
            raise Error("The ExportedProgram holds no example inputs. Pass example_inputs.")
        return _float32(_plain(program.example_inputs))
    example = _float32(_plain(example))
    if not tensors_of(example):
        raise Error(f"example_inputs must be a tensor, or a tuple or dict of tensors, not {example!r:.80}.")
    if isinstance(example, dict) and set(example) <= set(_parameters(model, program)):
        return (), {name: example[name] for name in _parameters(model, program) if name in example}
    return (tuple(example) if isinstance(example, tuple | list) else (example,)), {}


def _parameters(model: nn.Module, program: ExportedProgram | None) -> dict[str, bool]:
    """Whether each named argument of forward is required."""
    parameters = inspect.signature(model.forward).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {p.name: program is not None or p.default is p.empty for p in named}


def _is_label(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim <= 1 and not value.is_floating_point()
    return not tensors_of(value)


def _picks(item: Any, parameters: dict[str, bool], given: Arguments | None, ambiguous: bool) -> Iterator[Pick]:
    """The ways to take arguments from an item, likeliest first."""
    if isinstance(item, torch.Tensor):
        yield lambda item: ((item[0] if isinstance(item, tuple | list) else item,), {})
        return
    if isinstance(item, dict):
        keys = [key for key in parameters if key in item and (parameters[key] or key not in _LABEL_KEYS)]
        if given:
            keys = [key for key in keys if key in (*list(parameters)[: len(given[0])], *given[1])]
        if keys:
            yield lambda item: ((), {key: item[key] for key in keys})
        if given and len(given[0]) == 1 and isinstance(wanted := given[0][0], dict) and set(wanted) <= set(item):
            yield lambda item: (({key: item[key] for key in wanted},), {})
        order = [key for key in item if key not in _LABEL_KEYS]
        yield lambda item: (({key: item[key] for key in order},), {})
        if not keys:
            yield from _within(item, lambda item: [item[key] for key in order], parameters, given)
        return
    counts = range(len(item), max(sum(parameters.values()), 1) - 1, -1)
    for count in sorted(counts, key=lambda count: _is_label(item[count - 1])):
        if not (ambiguous and any(part.shape[1:] == item[0].shape[1:] for part in item[count:])):
            yield lambda item, count=count: (tuple(item[:count]), {})  # type: ignore[misc]
    if not ambiguous:
        if isinstance(item[0], tuple | list | dict):  # (inputs, label)
            yield from _within(item, lambda item: item[0], parameters, given)
        yield lambda item: ((item,), {})


def _within(item: Any, part: Callable, parameters: dict[str, bool], given: Arguments | None) -> Iterator[Pick]:
    for pick in _picks(part(item), parameters, given, False):
        yield lambda item, pick=pick: pick(part(item))  # type: ignore[misc]


def _channels_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(-1, -3) if tensor.ndim >= 3 else tensor


def _arrangements(
    tensors: tuple[torch.Tensor, ...], given: Arguments | None, any_shape: bool
) -> Iterator[tuple[Arrange, tuple]]:
    options: dict[Arrange, tuple] = {lambda tensor: tensor: ()}
    if any(tensor.ndim >= 3 and tensor.shape[-1] <= 4 for tensor in tensors):
        options[_channels_first] = (_TURNED,)
    examples = tensors_of(given)
    for arrange, note in options.items():
        if not given or (
            len(tensors) == len(examples)
            and all(any_shape or fits(arrange(t).shape, e.shape) for t, e in zip(tensors, examples, strict=True))
        ):
            yield arrange, note


def _examples(arguments: Arguments, arrange: Arrange) -> Iterator[Arguments]:
    """The item's first sample; the item as a sample that lacks its batch axis; the item as it is."""
    arguments = pytree.tree_map_only(torch.Tensor, arrange, arguments)
    ways: list[Arrange] = [lambda tensor: tensor[None], lambda tensor: tensor]
    if len({tensor.shape[:1] for tensor in tensors_of(arguments)}) == 1 and tensors_of(arguments)[0].ndim > 1:
        ways.insert(0, lambda tensor: tensor[:1])
    for way in ways:
        taken = pytree.tree_map_only(torch.Tensor, way, arguments)
        yield _float32(pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, taken))
