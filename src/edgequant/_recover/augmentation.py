"""More inputs from a few. The float model answers each anew, so they need only look like the real ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .evidence import Chunk

_SMALLEST_PHOTO, _LEAST_CROP = 32, 0.6
_SHORTEST_SIGNAL, _MOST_SHIFT = 16, 0.25
_MOST_BLEND = 0.5


def augmented(chunk: Chunk, generator: torch.Generator) -> Chunk:
    """Only a model's sole float input is changed. Several inputs, or ids, must agree in ways that cannot be seen."""
    if len(chunk) > 1 or not chunk[0].is_floating_point() or not chunk[0].isfinite().all():
        return chunk
    [x] = chunk

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator).to(x.device)

    if x.ndim == 5 and x.shape[2] == 3 and min(x.shape[3:]) >= _SMALLEST_PHOTO:
        return (_cropped(x.flatten(0, 1), draw(x.shape[:2].numel(), 5)).reshape(x.shape),)
    if x.ndim > 3 and (length := max(x.shape[3:])) >= _SHORTEST_SIGNAL:
        shifts = ((draw(len(x)) - 0.5) * 2 * _MOST_SHIFT * length).round().long().tolist()
        x = torch.stack([run.roll(shift, x.shape[3:].index(length) + 2) for run, shift in zip(x, shifts, strict=True)])
    return (x.lerp(x.roll(1, 0), draw(len(x), *[1] * (x.ndim - 1)) * _MOST_BLEND),)


def _cropped(photos: Tensor, draws: Tensor) -> Tensor:
    """A part of each, brought to the full size, and mirrored half of the time."""
    sizes = _LEAST_CROP + (1 - _LEAST_CROP) * draws[:, :2]
    places = (1 - sizes) * (2 * draws[:, 2:4] - 1)
    sizes[:, 0] *= (draws[:, 4] - 0.5).sign()
    grid = F.affine_grid(torch.cat([sizes.diag_embed(), places[..., None]], 2), list(photos.shape), align_corners=False)
    return F.grid_sample(photos, grid, padding_mode="border", align_corners=False)
