"""The user's model as something that samples can be tried on, without changing it."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn
from torch.export import ExportedProgram

from edgequant._errors import Error


def runnable(model: object) -> nn.Module:
    """The model as a float32 module on the CPU: itself if it is one, otherwise a copy."""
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
    if any(t.device.type != "cpu" or (t.is_floating_point() and t.dtype != torch.float32) for t in tensors):
        return copy.deepcopy(model).cpu().float()
    return model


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
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)
