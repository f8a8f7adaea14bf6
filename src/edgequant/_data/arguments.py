"""How an item of calibration data becomes the model's arguments: found by trying the sensible ways on the model."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from edgequant._errors import Error
from edgequant._torch import pytree

from .doubts import key_notes, mixes_rows, require_stateless, scale_notes
from .files.inputs import LABEL_NAMES
from .models import outputs_of
from .tensors import Arguments, plain, tensors_of

Pick = Callable[[Any], Arguments]
_TURNED = "The calibration images fit the model only with their channels moved first, so they were."
Arrange = Callable[[torch.Tensor], torch.Tensor]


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

    def arguments(self, tensors: Iterable[torch.Tensor]) -> Arguments:
        """The example, with these in place of its tensors."""
        waiting = iter(tensors)
        return pytree.tree_map_only(torch.Tensor, lambda _: next(waiting), (self.args, self.kwargs))

    def feed(self, item: Any) -> tuple[torch.Tensor, ...]:
        try:
            return tuple(map(self.arrange, tensors_of(self.pick(plain(item)))))
        except (KeyError, IndexError, TypeError) as error:
            raise Error(f"A calibration item is built differently from the first one ({error!r}).") from error


def fits(shape: torch.Size, example: torch.Size) -> bool:
    """Whether a tensor is a batch of samples, one sample without its batch axis, or a stack of whole batches."""
    return example[1:] in (shape[1:], shape) or shape[1:] == example


def bind(
    model: nn.Module,
    item: Any,
    example: Any,
    program: ExportedProgram | None,
    *,
    any_shape: bool = False,
    is_sample: bool = False,
) -> Binding:
    """With `any_shape`, for dynamic shapes, the item need not have the example's. A Dataset's item `is_sample`."""
    ambiguous, item = getattr(item, "ambiguous", False), plain(item)
    if not tensors_of(item):
        raise Error(f"The calibration data must hold tensors or arrays of numbers, but its first item is {item!r:.80}.")
    if any(tensor.numel() == 0 for tensor in tensors_of(item)[:1]):
        raise Error("The calibration data is empty. Pass about a hundred real samples.")
    given = given_example(model, example, program)
    parameters = _parameters(model, program)
    failures = []
    for pick in _picks(item, parameters, given, ambiguous):
        for arrange, notes in _arrangements(tensors_of(fed := pick(item)), given, any_shape):
            whole = pytree.tree_map_only(torch.Tensor, arrange, fed)
            for args, kwargs in [given] if given else map(_float32, _examples(whole)):
                try:
                    result = outputs_of(model, (args, kwargs))
                except Exception as error:
                    failures.append((tensors_of((args, kwargs)), error))
                    continue
                require_stateless(model, (args, kwargs), result)
                notes += (
                    *key_notes(item, fed, list(parameters)),
                    *scale_notes(tensors_of(fed), tensors_of((args, kwargs))),
                )
                binding = Binding(args, kwargs, result, pick, arrange, notes)
                return binding if given else _with_first_axis_settled(model, binding, whole, is_sample)
    raise _mismatch(model, item, given, failures)


def _with_first_axis_settled(model: nn.Module, binding: Binding, item: Arguments, is_sample: bool) -> Binding:
    """A model may run on one row of an item though the rows are no batch, but the steps of a sequence."""
    shape, taken = (list(tensors[0].shape) for tensors in (tensors_of(item), binding.tensors))
    if len(shape) != len(taken) or shape == taken or not ((mixes := mixes_rows(model, _first_rows(item))) or is_sample):
        return binding
    if mixes and is_sample:
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor[None].contiguous(), _float32(item))
        with suppress(Exception):
            return replace(binding, args=args, kwargs=kwargs, result=outputs_of(model, (args, kwargs)))
    note = (
        f"The first axis of the data's shape {shape} was taken for a batch, so the file takes {taken}"
        f"{', though the model mixes values along that axis' if mixes else ''}. "
        "If it is time, or another axis of one sample, pass example_inputs with the shape to deploy."
    )
    return replace(binding, notes=(*binding.notes, note))


def _first_rows(item: Arguments) -> Arguments:
    return _float32(pytree.tree_map_only(torch.Tensor, lambda tensor: tensor[:2], item))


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


def given_example(model: nn.Module, example: Any, program: ExportedProgram | None) -> Arguments | None:
    if example is None:
        if program is None:
            return None
        if program.example_inputs is None:
            raise Error("The ExportedProgram holds no example inputs. Pass example_inputs.")
        return _float32(plain(program.example_inputs))
    example = _float32(plain(example))
    if not tensors_of(example):
        raise Error(
            f"example_inputs must be a tensor like torch.zeros(1, 4), or a tuple or dict of them, not {example!r:.80}."
        )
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
        keys = [key for key in parameters if key in item and (parameters[key] or key not in LABEL_NAMES)]
        if given:
            keys = [key for key in keys if key in (*list(parameters)[: len(given[0])], *given[1])]
        if keys:
            yield lambda item: ((), {key: item[key] for key in keys})
        if given and len(given[0]) == 1 and isinstance(wanted := given[0][0], dict) and set(wanted) <= set(item):
            yield lambda item: (({key: item[key] for key in wanted},), {})
        order = [key for key in item if key not in LABEL_NAMES]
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


def _examples(arguments: Arguments) -> Iterator[Arguments]:
    """The item's first sample; the item as a sample that lacks its batch axis; the item as it is."""
    ways: list[Arrange] = [lambda tensor: tensor[None], lambda tensor: tensor]
    if len({tensor.shape[:1] for tensor in tensors_of(arguments)}) == 1 and tensors_of(arguments)[0].ndim > 1:
        ways.insert(0, lambda tensor: tensor[:1])
    for way in ways:
        taken = pytree.tree_map_only(torch.Tensor, way, arguments)
        yield pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, taken)
