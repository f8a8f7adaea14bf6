"""A model's inputs. Where nothing states their shapes, the model is tried on each way of reading the data."""

import inspect
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgequant._build.manifest import leaves
from edgequant._errors import Error

from .arrays import choose_arrays
from .folders import find_files
from .images import image_size
from .inputs import Input, Recording, StoredArray
from .recordings import sound_recording

Shape = tuple[int, ...]
_STATE_THE_SHAPE = "State the shape, batch axis included, with --input-shape (in Python, example_inputs)."


def inputs_of(
    model: Any,
    path: str | os.PathLike[str],
    *,
    example_inputs: Any = None,
    shapes: Sequence[Shape] = (),
    keys: Sequence[str] = (),
) -> tuple[Input, ...]:
    """The inputs of a module or an exported program: as `example_inputs` or `shapes` say, or as the data suggests."""
    import torch

    from edgequant._data.arguments import given_example
    from edgequant._data.models import runnable

    if isinstance(model, torch.export.ExportedProgram):
        return _exported_inputs(model, shapes)
    model = runnable(model)
    if given := given_example(model, example_inputs, None):
        args, kwargs = given
        names = [*_argument_names(model, len(args))[: len(args)], *kwargs]
        return tuple(
            _like("_".join((name, *map(str, keys))), leaf)
            for name, argument in zip(names, (*args, *kwargs.values()), strict=True)
            for keys, leaf in leaves(argument)
            if isinstance(leaf, torch.Tensor)
        )
    names = _argument_names(model, len(shapes) or len(keys))
    files, kind, _ = find_files(Path(path))
    if kind == "images":
        readings: list[Sequence[Shape]] = [shapes] if shapes else [[shape] for shape in _image_shapes(files)]
        dtypes = [["float32"]] * len(readings[0])
        names, first_is_usual = names[: len(dtypes)], True
    else:
        arrays = choose_arrays(files[0], names, keys)
        each = [_sound_shapes(files) if kind == "sounds" and not shapes else _array_shapes(a.shape) for a in arrays]
        readings = [shapes] if shapes else list(dict.fromkeys(zip(*each, strict=True)))
        dtypes = [_dtypes(array) for array in arrays]
        # One file is a stack. In a folder, a file is as likely to be one sample.
        first_is_usual = len(files) == 1 or kind == "sounds"
    accepted: dict[tuple[Shape, ...], tuple[Input, ...]] = {}  # By their shapes without the axes of size 1.
    failures = []
    for reading in readings:
        for types in itertools.islice(itertools.product(*dtypes), 16):
            inputs = tuple(map(Input, names, reading, types))
            if failure := _failure(model, inputs):
                failures.append(failure)
            elif first_is_usual:
                return inputs
            else:
                accepted.setdefault(tuple(tuple(n for n in shape if n != 1) for shape in reading), inputs)
                break
    if len(accepted) == 1:
        return accepted.popitem()[1]
    if accepted:
        options = " and as ".join(_describe(inputs) for inputs in accepted.values())
        raise Error(f"The model runs on the samples of {path} both as {options}. {_STATE_THE_SHAPE}")
    advice = "Check the input shapes." if shapes else f"Check that this data is for it. {_STATE_THE_SHAPE}"
    raise Error(f"The model does not run on the samples of {path}: {failures[0]}. {advice}")


def _exported_inputs(program: Any, shapes: Sequence[Shape]) -> tuple[Input, ...]:
    import torch

    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    names = [name for name in program.graph_signature.user_inputs if isinstance(values.get(name), torch.Tensor)]
    inputs = tuple(_like(name, values[name]) for name in names)
    if not shapes:
        return inputs
    if list(map(len, shapes)) != [len(each.shape) for each in inputs] or any(
        isinstance(exported, int) and exported != size
        for name, shape in zip(names, shapes, strict=True)
        for exported, size in zip(values[name].shape, shape, strict=True)
    ):
        raise Error(
            f"Exporting fixed the model's inputs as {_describe(inputs)}. Leave out --input-shape, or export it again."
        )
    return tuple(Input(each.name, shape, each.dtype) for each, shape in zip(inputs, shapes, strict=True))


def _like(name: str, tensor: Any) -> Input:
    # A dynamic axis has the size that it was exported with.
    shape = tuple(size if isinstance(size, int) else size.node.hint or 1 for size in tensor.shape)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Input(name, shape, "float32" if "float" in dtype else dtype)


def _argument_names(model: Any, count: int) -> list[str]:
    """The names of forward's first `count` arguments, or if that is 0 of those that it requires."""
    positional = [
        parameter
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    count = count or sum(parameter.default is parameter.empty for parameter in positional) or 1
    return [positional[index].name if index < len(positional) else f"input_{index}" for index in range(count)]


def _image_shapes(files: list[Path]) -> list[Shape]:
    size = image_size(files[0])
    for file in files[1:]:
        if (other := image_size(file)) != size:
            raise Error(
                f"The images differ in size: {files[0]} is {size[0]} high and {size[1]} wide, and {file} is {other[0]} "
                f"by {other[1]}. They are resized to the model's input. {_STATE_THE_SHAPE}"
            )
    return [(1, 3, *size), (1, 1, *size), (1, *size, 3), (1, *size, 1)]


def _sound_shapes(files: list[Path]) -> list[Shape]:
    (frames, channels), *others = dict.fromkeys(sound_recording(file).shape for file in files)
    if others:
        raise Error(
            f"The sounds differ in (frames, channels): {(frames, channels)} and {others[0]}. {_STATE_THE_SHAPE}"
        )
    return [(1, frames)] * (channels == 1) + [(1, channels, frames), (1, frames, channels)]


def _array_shapes(stored: Shape) -> list[Shape]:
    """What one call's input might be: the array as a stack and as one sample, each also with its channels moved."""
    stack = stored[1:]
    return [
        *((1, *sample) for sample in (stack, stored)),
        *((1, *sample[-1:], *sample[:-1]) for sample in (stack, stored)),
        *((1, 1, *sample) for sample in (stack, stored)),
        (1, *stack[1:]) if stack[:1] == (1,) else (1, *stack),  # A stack of batches of one.
    ]


def _dtypes(array: StoredArray) -> list[str]:
    if array.dtype.kind == "f":
        return ["float32", "int64"] if isinstance(array, Recording) else ["float32"]
    if array.dtype.kind == "b":
        return ["bool", "float32"]
    return ["int64", "float32"] if array.dtype.itemsize > 2 else ["float32", "int64"]


def _describe(inputs: Sequence[Input]) -> str:
    return ", ".join(f"{wanted.dtype}{list(wanted.shape)}" for wanted in inputs)


def _failure(model: Any, inputs: Sequence[Input]) -> str | None:
    import torch

    from edgequant._data.models import evaluating

    try:
        with evaluating(model):
            model(*(torch.zeros(each.shape, dtype=getattr(torch, each.dtype)) for each in inputs))
    except Exception as error:  # It is the user's code.
        return f"given {_describe(inputs)}, it raised {type(error).__name__}: {str(error).strip().rstrip('.')}"
    return None
