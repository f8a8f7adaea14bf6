"""Keeping the processes of a distributed run in agreement."""

import torch
from torch import distributed, nn

from edgequant._torch import running_data_parallel


class ShareBuffers(nn.Module):
    """The last node of a graph in training.

    DistributedDataParallel hands out the first process's buffers before each step. Without the same after it, every
    process would end with the ranges and statistics of its own last batch, and convert to a different model.
    """

    _is_impure = True  # Or torch.fx would remove it as dead code.

    def forward(self) -> None:
        wrapper = running_data_parallel()
        if wrapper is None or not self.training:
            return
        buffers = [buffer.data for buffer in wrapper.module.buffers() if buffer.numel() and buffer.is_contiguous()]
        parts = [buffer.reshape(-1).view(torch.uint8) for buffer in buffers]
        packed = torch.cat(parts)
        distributed.broadcast(packed, group=wrapper.process_group, group_src=0)
        for part, received in zip(parts, packed.split([len(part) for part in parts]), strict=True):
            part.copy_(received)
