"""Running a build step by step, with its own state fed back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from edgequant._errors import Error

from .calls import Arrays, Runner, bind, nest
from .manifest import Manifest, Results, StatePair, shown_outputs

T = TypeVar("T")


class Loop(Generic[T]):
    """Any function from all inputs to all outputs, as one that takes what is not state. `inputs` are its last."""

    def __init__(self, function: Callable[[list[T]], Sequence[T]], initial: Mapping[StatePair, T]) -> None:
        self._function, self._state = function, dict(initial)
        self.inputs: list[T] = []

    def __call__(self, frames: Sequence[T]) -> Sequence[T]:
        self.inputs = with_state(frames, self._state)
        outputs = self._function(self.inputs)
        self._state = {pair: outputs[pair.output] for pair in self._state}
        return outputs


def with_state(frames: Sequence[T], state: Mapping[StatePair, T]) -> list[T]:
    """All inputs, in their order."""
    held, waiting = {pair.input: value for pair, value in state.items()}, iter(frames)
    return [held[index] if index in held else next(waiting) for index in range(len(frames) + len(held))]


class Stream:
    """A build with a state of its own. Call it as the model is called, but without the state, once for each step."""

    def __init__(self, manifest: Manifest, files: Mapping[str, bytes], runner: Runner) -> None:
        self._manifest, self._runner, self._ports = manifest, runner, manifest.stream_inputs
        self._shown = shown_outputs(len(manifest.outputs), manifest.state)
        self._initial = initial_state(manifest, files)
        self.reset()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """What forward returns, without the state. If that leaves one item of a tuple, it is that item."""
        import torch

        outputs = {index: torch.from_numpy(array) for index, array in step_arrays(self, args, kwargs).items()}
        own = _only(self._manifest.results, self._shown)
        return nest(own, outputs)

    def reset(self) -> None:
        """Go back to the initial state, as before a new recording."""
        self._loop = Loop(self._runner, self._initial)


def step_arrays(stream: Stream, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, np.ndarray]:
    """One step's outputs, by their indices. It needs no torch."""
    manifest, ports = stream._manifest, stream._ports
    arrays: Arrays = bind(ports, args, kwargs, manifest.pixels)
    for port, array in zip(ports, arrays, strict=True):
        if array.shape != port.model_shape and not port.dynamic_axes:
            raise Error(
                f"Input {port.name!r} has shape {list(array.shape)}, and a step takes {list(port.model_shape)}. "
                "Call the stream once for each step, with the batch axis."
            )
    stored = stream._loop([port.encode(array) for port, array in zip(ports, arrays, strict=True)])
    return {index: manifest.outputs[index].decode(stored[index]) for index in stream._shown}


def initial_state(manifest: Manifest, files: Mapping[str, bytes]) -> dict[StatePair, np.ndarray]:
    """As the file takes it."""
    return {
        pair: np.frombuffer(files[pair.role], port.dtype).reshape(port.shape).copy()
        if pair.role in files
        else port.encode(np.zeros(port.model_shape, np.float32))
        for pair in manifest.state
        for port in [manifest.inputs[pair.input]]
    }


def _only(results: Results, shown: Collection[int]) -> Results:
    """The structure without the other outputs, and without the branches that they alone filled."""
    if not isinstance(results, list | dict):
        return results if results in shown else None
    branches = dict(enumerate(results)) if isinstance(results, list) else results
    left = {
        key: kept for key, branch in branches.items() if (kept := _only(branch, shown)) is not None or branch is None
    }
    if isinstance(results, dict):
        return left or None  # type: ignore[return-value]
    items = list(left.values())
    return items[0] if len(items) == 1 < len(results) else items or None
