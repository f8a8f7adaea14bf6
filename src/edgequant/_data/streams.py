"""Data for a model with state: streams, in which each input that is not state has an axis of time in front."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from edgequant._errors import Error
from edgequant._torch import pytree

from .arguments import Binding, bind, given_example
from .models import changed_buffers
from .tensors import as_type, plain, require_finite, tensors_of

Frames = tuple[torch.Tensor, ...]  # One stream: for each input, [steps, *its shape].
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)  # In eval mode they write nothing.


def bind_example(model: nn.Module, example: Any, program: Any) -> Binding:
    """From the example alone, which is one step."""
    args, kwargs = given_example(model, example, program) or ((), {})
    return bind(model, list(tensors_of((args, kwargs))), example, program)


def bind_buffered(model: nn.Module, item: Any, example: Any, program: Any) -> Binding | None:
    """One step's arguments, if the model writes a buffer when it runs. Without an example, the item's first step."""
    if all(isinstance(part, _NORMS) or not list(part.buffers(recurse=False)) for part in model.modules()):
        return None
    with suppress(Error):  # Binding it as plain samples says what is wrong.
        if example is None and program is None:
            step = pytree.tree_map_only(torch.Tensor, lambda t: t[0] if t.ndim > 1 and len(t) else t, plain(item))
            binding = bind(model, step, None, None)
        else:
            binding = bind_example(model, example, program)
        return binding if changed_buffers(model, (binding.args, binding.kwargs)) else None
    return None


def streams_in(items: Iterable[Any], examples: Mapping[str, torch.Tensor]) -> Iterator[Frames]:
    """Each item is one stream, or a stack of them. What follows its inputs, such as labels, is passed over."""
    count = 0
    for item in items:
        stacks = [
            _stack(t, e, name, count) for t, (name, e) in zip(_inputs(item, examples), examples.items(), strict=False)
        ]
        if len(stacks) < len(examples) or len({stack.shape[:2] for stack in stacks}) > 1:
            shapes = [list(tensor.shape) for tensor in tensors_of(item)]
            raise Error(f"Stream {count} holds {shapes}. Give it as many steps of each of the inputs {list(examples)}.")
        for stream in zip(*stacks, strict=True):
            frames = tuple(
                as_type(t.cpu(), e.dtype, name) for t, (name, e) in zip(stream, examples.items(), strict=True)
            )
            for tensor, name in zip(frames, examples, strict=True):
                require_finite(tensor, name, 0, f"In stream {count}, step")
            yield frames
            count += 1


def _inputs(item: Any, names: Iterable[str]) -> Sequence[torch.Tensor]:
    item = plain(item)
    return tensors_of([item[name] for name in names] if isinstance(item, dict) and set(names) <= set(item) else item)


def _stack(tensor: torch.Tensor, example: torch.Tensor, name: str, number: int) -> torch.Tensor:
    """As [streams, steps, *shape]. A batch axis of 1 may be left out."""
    for shape in (example.shape, example.shape[1:])[: 1 + (example.shape[:1] == (1,))]:
        axes = tensor.ndim - len(shape)
        if axes in (1, 2) and tensor.shape[axes:] == shape and tensor.numel():
            return tensor.reshape(-1, tensor.shape[axes - 1], *example.shape)
    raise Error(
        f"The model has a state, so its data must be streams. Stream {number} gives the input {name!r} the shape "
        f"{list(tensor.shape)}, and needs [steps, {', '.join(map(str, example.shape))}]: torch.stack its frames."
    )
