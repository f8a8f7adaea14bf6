"""Training as one of several processes, as `torchrun` starts them, or alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from edgequant._capture import constant_value
from edgequant._errors import Error
from edgequant._quantize.parameters import Parameters

from .fit import Fit


@dataclass(frozen=True)
class Ranks:
    own: int = 0
    count: int = 1

    def in_step(self, student: nn.Module) -> nn.Module:
        if self.count == 1:
            return student
        return nn.parallel.DistributedDataParallel(student, find_unused_parameters=True)

    def from_all(self, value: Any) -> list[Any]:
        found = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(found, value)
        return found

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        if self.count > 1:
            dist.all_reduce(values)
        return values / self.count

    def that_of_the_first(self, fit: Fit) -> Fit:
        """Each process has recovered a fit of its own, and the smallest difference would grow."""
        if self.count == 1:
            return fit
        groups, weights, stored = fit.plan.groups, fit.parameters.weights, fit.module.graph.find_nodes(op="get_attr")
        outline = str(fit.plan), [len(group.members) for group in groups], [node.target for node in stored]
        if any(other != outline for other in self.from_all(outline)):
            raise Error("The processes came to different builds. Give each the same model, calibration and options.")
        scales = [fit.parameters.activations[group] for group in groups]
        numbers: list[Any] = [scales, [*weights.values()], [*fit.masks.values()], [*map(constant_value, stored)]]
        dist.broadcast_object_list(numbers)
        for node, value in zip(stored, numbers[3], strict=True):
            setattr(fit.module, str(node.target), value)
        parameters = Parameters(dict(zip(groups, numbers[0], strict=True)), dict(zip(weights, numbers[1], strict=True)))
        return replace(fit, parameters=parameters, masks=dict(zip(fit.masks, numbers[2], strict=True)))


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """The script's own process group is used if it has one. One that is made here stays, for later calls."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if (
            int(os.environ.get("WORLD_SIZE", 1)) > 1
            and "TORCHELASTIC_RUN_ID" in os.environ
            and not dist.is_initialized()
        ):
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        yield (
            Ranks(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else Ranks()
        )
