"""The user's float model as the twin of a build with state: called with its inputs, and started from its state."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from edgequant._build.build import Build, manifest_of
from edgequant._build.manifest import Manifest, leaves, shown_outputs
from edgequant._build.stream import Loop, initial_state
from edgequant._data.arguments import Binding
from edgequant._data.files import Input
from edgequant._data.models import evaluating
from edgequant._data.streams import Frames
from edgequant._data.tensors import tensors_of
from edgequant._errors import Error, users_code


def example_for(manifest: Manifest, model: nn.Module) -> dict[str, Any]:
    """Arguments of forward in the build's shapes. The input `a_0` is the first item of the argument `a`."""
    own = sum(pair.output >= len(list(leaves(manifest.results))) for pair in manifest.state)
    inputs = map(Input.of, manifest.inputs[: len(manifest.inputs) - own])
    tensors = {each.name: torch.zeros(each.shape, dtype=getattr(torch, each.dtype)) for each in inputs}

    def argument(name: str) -> Any:
        if name in tensors or not (keys := [key[len(name) + 1 :] for key in tensors if key.startswith(f"{name}_")]):
            return tensors.get(name)
        if not all(key[0].isdecimal() for key in keys):
            return {key: tensors[f"{name}_{key}"] for key in keys}
        return tuple(argument(f"{name}_{index}") for index in dict.fromkeys(key.partition("_")[0] for key in keys))

    example = {name: x for name in inspect.signature(model.forward).parameters if (x := argument(name)) is not None}
    if len(tensors_of(example)) != len(tensors):
        raise Error(f"The build's inputs {list(tensors)} are not those of the model. Give the one that was compiled.")
    return example


def float_steps(build: Build, model: nn.Module, binding: Binding, frames: Frames) -> Iterator[Sequence[torch.Tensor]]:
    """What the model shows at each step of a stream. Its buffers are put back when that ends."""
    manifest, own = manifest_of(build), len(binding.tensors)
    initial = {
        pair: torch.from_numpy(manifest.inputs[pair.input].decode(stored))
        for pair, stored in initial_state(manifest, build.files).items()
    }

    def call(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        args, kwargs = binding.arguments(
            x.to(like.dtype, copy=True) for x, like in zip(inputs, binding.tensors, strict=True)
        )
        return [y.clone() for y in tensors_of(model(*args, **kwargs))]

    loop = Loop(call, {pair: value for pair, value in initial.items() if pair.input < own})
    with evaluating(model), users_code("The float model"):
        for pair in (pair for pair in initial if pair.input >= own):
            model.get_buffer(manifest.inputs[pair.input].name.removeprefix("self.")).copy_(initial[pair])
        for step in zip(*frames, strict=True):
            outputs = loop(step)
            yield [outputs[index] for index in shown_outputs(len(manifest.outputs), manifest.state)]
