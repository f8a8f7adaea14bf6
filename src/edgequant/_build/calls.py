"""Calling a build as its model is called: from forward's arguments to the file's inputs, and back."""

import itertools
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from edgequant._errors import Error, suggest
from edgequant._numerics import integer_range

from .manifest import Manifest, PortSpec, Results, leaves
from .pixel_bytes import to_bytes
from .pixels import Pixels

Arrays = list[np.ndarray]
Runner = Callable[[Arrays], Arrays]


def bind(
    ports: Sequence[PortSpec], args: Sequence[Any], kwargs: Mapping[str, Any], pixels: Pixels | None = None
) -> Arrays:
    """One array for each input. Keywords and the keys of dicts find theirs by name, and the rest go in order."""
    names = [port.name for port in ports]
    named: dict[str, Any] = {}
    for keyword, value in kwargs.items():
        for path, leaf in leaves(value, (keyword,)):
            name = _label(path) if _label(path) in names else _name_by_keys(path, names, whole=True)
            if name is None:
                raise Error(f"The build has no input {_label(path)!r}: it takes {names}.{suggest(keyword, names)}")
            named[name] = leaf
    positional = [list(leaves(value)) for value in args]
    if (given := len(named) + sum(map(len, positional))) != len(names):
        raise Error(
            f"The build takes {len(names)} tensor(s), {names}, and was given {given}. "
            "Pass each once, and leave out arguments that are not tensors: compiling fixed their values."
        )
    waiting = iter(names)
    for tensors in positional:
        # An argument's tensors are the next inputs, but a dict may hold its keys in another order than it did.
        mine = list(itertools.islice(waiting, len(tensors)))
        if twice := [name for name in mine if name in named]:
            raise Error(f"Input {twice[0]!r} is given both by position and by name. The build takes {names}.")
        keyed = len(tensors) > 1 and any(isinstance(part, str) for path, _ in tensors for part in path)
        order = [
            _name_by_keys(path, mine, whole=False) if keyed else n for (path, _), n in zip(tensors, mine, strict=True)
        ]
        if set(order) != set(mine):
            keys = [_label(path) for path, _ in tensors]
            raise Error(f"The keys {keys} do not name the inputs {mine}. Correct them, or pass a tuple in that order.")
        named |= {str(name): leaf for name, (_, leaf) in zip(order, tensors, strict=True)}
    return [_as_array(named[port.name], port, pixels) for port in ports]


def run(manifest: Manifest, runner: Runner, arrays: Arrays) -> Arrays:
    """The outputs for arrays in the model's layout: one call of the file, or as many as a stack of samples needs."""

    def once(values: Arrays) -> Arrays:
        stored = runner([port.encode(value) for port, value in zip(manifest.inputs, values, strict=True)])
        return [port.decode(value) for port, value in zip(manifest.outputs, stored, strict=True)]

    batches = [_batch_of_stack(port, array) for port, array in zip(manifest.inputs, arrays, strict=True)]
    stacks = {(len(array), batch) for array, batch in zip(arrays, batches, strict=True) if batch is not None}
    if not stacks:
        return once(arrays)
    if len(stacks) > 1:
        shapes = {port.name: list(array.shape) for port, array in zip(manifest.inputs, arrays, strict=True)}
        raise Error(f"The inputs hold different numbers of samples: {shapes}. Give each the same number.")
    ((count, batch),) = stacks
    batched = [batch > 0 and port.model_shape[:1] == (batch,) for port in manifest.outputs]
    if batch and count % batch and not all(batched):
        raise Error(f"The build takes {batch} samples at a time, and was given {count}. Give a multiple of {batch}.")
    calls = []
    for start in range(0, count, batch or 1):
        # The last sample fills up a short batch. An input that is not a stack serves every call.
        rows = np.arange(start, start + batch).clip(max=count - 1) if batch else start
        calls.append(once([a if b is None else a[rows] for a, b in zip(arrays, batches, strict=True)]))
    return [
        np.concatenate(parts)[:count] if joins else np.stack(parts)
        for parts, joins in zip(zip(*calls, strict=True), batched, strict=True)
    ]


def nest(results: Results, outputs: Sequence[Any] | Mapping[int, Any]) -> Any:
    """The outputs in the structure that forward returns."""
    if isinstance(results, list):
        return tuple(nest(branch, outputs) for branch in results)
    if isinstance(results, dict):
        return {key: nest(branch, outputs) for key, branch in results.items()}
    return None if results is None else outputs[results]


def _label(path: tuple[str | int, ...]) -> str:
    return "_".join(map(str, path))


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


def _name_by_keys(path: tuple[str | int, ...], names: list[str], *, whole: bool) -> str | None:
    """Key `b` of argument `a` is the input `a_b`. A path that is not `whole` lacks the argument's name."""
    ending = f"_{_plain(_label(path))}"
    spelled = {name: f"_{_plain(name)}" for name in names}
    matches = (name for name in names if (spelled[name] == ending if whole else spelled[name].endswith(ending)))
    return min(matches, key=len, default=None)


def _as_array(value: Any, port: PortSpec, pixels: Pixels | None) -> np.ndarray:
    torch = sys.modules.get("torch")  # Whoever passes a tensor has imported it.
    if torch and isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise Error(f"Input {port.name!r} must be a tensor or an array of real numbers, not {type(value).__name__}.")
    if np.dtype(port.dtype).kind == "f":
        return array
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise Error(f"Input {port.name!r} holds NaN, which {port.dtype} cannot stand for. Check how it was prepared.")
    if port.scale is not None and array.dtype.kind in "iu" and array.size:
        low, high = ((limit - (port.zero_point or 0)) * port.scale for limit in integer_range(port.dtype))
        if array.min() < 2 * low - high or array.max() > 2 * high - low:
            warnings.warn(
                f"Input {port.name!r} is given {array.dtype} values far outside {low:.3g} to {high:.3g}, which the "
                "build clips. Scale them as the calibration data was scaled.",
                stacklevel=1,
            )
    if pixels and pixels.raw and array.dtype.kind == "f":  # What the float model takes.
        _batch_of_stack(port, array)
        return to_bytes(array, pixels, port.model_shape)
    if port.scale is None and array.size:
        low, high = (0, 1) if port.dtype == "bool" else integer_range(port.dtype)
        if array.min().item() < low or array.max().item() > high or (array.dtype.kind == "f" and (array % 1).any()):
            raise Error(f"Input {port.name!r} is {port.dtype} in the file. Give whole numbers from {low} to {high}.")
    return array


def _batch_of_stack(port: PortSpec, array: np.ndarray) -> int | None:
    """How many rows of a stack one call takes: 0 if it takes a row without its axis, None if this is no stack."""

    def fits(shape: tuple[int, ...]) -> bool:
        return len(shape) == len(port.model_shape) and all(
            size == wanted or axis in port.dynamic_axes
            for axis, (size, wanted) in enumerate(zip(shape, port.model_shape, strict=True))
        )

    if fits(array.shape):
        return None
    if array.size and array.ndim:
        if port.model_shape and fits((port.model_shape[0], *array.shape[1:])):
            return port.model_shape[0]
        if fits(array.shape[1:]):
            return 0
    wanted = ", ".join("any" if axis in port.dynamic_axes else str(n) for axis, n in enumerate(port.model_shape))
    advice = "Give that shape or a stack of such samples, or compile again with other example_inputs."
    if fits((1, *array.shape)):
        advice = "Add the batch axis."
    elif array.shape[1:] == port.shape[1:] and array.size:
        advice = "That is the file's layout: give the model's own, which the build converts."
    raise Error(f"Input {port.name!r} has shape {list(array.shape)}, and the build takes [{wanted}]. {advice}")
