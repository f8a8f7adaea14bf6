"""What one call of compile is to do, once its arguments are checked and its model is captured."""

from dataclasses import dataclass

import torch

from edgequant._capture import Captured
from edgequant._quantize.selection import Selection
from edgequant._targets import Target


@dataclass(frozen=True)
class Problem:
    captured: Captured
    target: Target
    selection: Selection
    effort: str
    io: str
    layout: str
    device: torch.device
    seed: int
    dynamic_shapes: object = None
    notes: tuple[str, ...] = ()
