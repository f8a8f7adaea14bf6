"""The user's model as something that samples can be tried on, without changing it."""

import copy
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from edgequant._errors import Error
from edgequant._torch import pytree, version_of

from .tensors import Arguments

_CONTAINERS = (dict, list, set, deque)
_MOST_BYTES_COPIED = 256 << 20


def runnable(model: object) -> nn.Module:
    """The model as a float32 module on the CPU that needs no call of eval(): itself if it is one, otherwise a copy."""
    if isinstance(model, ExportedProgram):
        model = model.module()
    if isinstance(model, Mapping):
        raise Error(
            "The model is a dictionary, such as a state_dict, which holds weights but no code. Build the model, "
            "call model.load_state_dict(weights), and pass the model."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise Error("The model is TorchScript, which torch.export cannot read. Pass the nn.Module it was made from.")
    if not isinstance(model, nn.Module):
        advice = " Call it to make an instance." if isinstance(model, type) else ""
        raise Error(f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}.{advice}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.is_meta for tensor in tensors):
        raise Error("The model's weights are on the meta device, so they have no values. Load them first.")
    if lazy := [name for name, tensor in model.state_dict(keep_vars=True).items() if nn.parameter.is_lazy(tensor)]:
        raise Error(f"{lazy[0]} is lazy and not yet initialized, so it has no values. Load the trained weights first.")
    is_foreign = any(t.device.type != "cpu" or (t.is_floating_point() and t.dtype != torch.float32) for t in tensors)
    # Such a train() may do anything, such as merging adapters into the weights.
    has_own_modes = any(m.training and type(m).train is not nn.Module.train for m in model.modules())
    if is_foreign or has_own_modes:
        model = _copy(model).cpu().float()
    if has_own_modes:
        model.eval()
    return model


def _copy(model: nn.Module) -> nn.Module:
    """Attributes that are no part of the network are shared, since many cannot be copied."""
    values = [value for module in model.modules() for value in vars(module).values()]
    shared = {id(v): v for v in values if not isinstance(v, (*_CONTAINERS, tuple, torch.Tensor, MethodType))}
    derived = {id(v): v.detach() for v in values if isinstance(v, torch.Tensor) and not v.is_leaf}  # By weight_norm.
    try:
        return copy.deepcopy(model, shared | derived)
    except Exception as error:
        raise Error(f"The model could not be copied ({error}). Pass model.cpu().float().eval().") from error


@contextmanager
def borrowed(model: object) -> Iterator[None]:
    """Work in float32 whatever the caller's autocast, and put back whatever running the model changes in it.

    A large model's parameters are not copied, so only those that forward replaces come back, not those it writes into.
    """
    attributes = [vars(module) for module in model.modules()] if isinstance(model, nn.Module) else []
    containers = [*attributes, *(v for held in attributes for v in held.values() if isinstance(v, _CONTAINERS))]
    contents = [copy.copy(container) for container in containers]
    held = (value for container in containers for value in _values(container))
    tensors = {id(t): t for t in held if isinstance(t, torch.Tensor) and not (nn.parameter.is_lazy(t) or t.is_meta)}
    dense = [tensor for tensor in tensors.values() if tensor.layout == torch.strided]
    is_small = sum(tensor.nbytes for tensor in dense) <= _MOST_BYTES_COPIED
    values = [(t, t.data, t.data.clone() if is_small or not isinstance(t, nn.Parameter) else None) for t in dense]
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False), _with_graphs():
            yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            if _identities(container) != _identities(content):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(content)
        for tensor, memory, saved in values:
            if not tensor.is_set_to(memory):
                tensor.data = memory
            if saved is not None and not torch.equal(memory, saved):
                memory.copy_(saved)


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _identities(container: Any) -> list[int]:
    return list(map(id, _values(container)))


def outputs_of(model: nn.Module, arguments: Arguments) -> Any:
    """One call, which leaves its arguments and the random state as they were."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
    with evaluating(model), torch.random.fork_rng(devices=[]):
        return model(*args, **kwargs)


def changed_buffers(model: nn.Module, arguments: Arguments) -> list[str]:
    """Those that a call writes, even if with the values that they had."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
    with evaluating(model), torch.random.fork_rng(devices=[]):
        before = {name: (buffer, version_of(buffer), buffer.clone()) for name, buffer in model.named_buffers()}
        model(*args, **kwargs)
        after = dict(model.named_buffers())
        return [
            name
            for name, (buffer, version, values) in before.items()
            if after.get(name) is not buffer or version_of(buffer) != version or not torch.equal(buffer, values)
        ]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Every submodule gets its own mode back, and every buffer its values."""
    modes = {module: module.training for module in model.modules()}
    buffers = {(m, name): (b, b.clone()) for m in modes for name, b in m.named_buffers(recurse=False)}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for (module, name), (buffer, values) in buffers.items():
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
            if buffer.shape != values.shape:
                buffer.data = values
            elif not torch.equal(buffer, values):
                buffer.data.copy_(values)


@contextmanager
def _with_graphs() -> Iterator[None]:
    """No gradient can pass a tensor that was made in inference mode. Leaving that would also turn gradients on."""
    has_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
        yield
