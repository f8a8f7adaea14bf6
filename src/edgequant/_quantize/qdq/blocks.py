"""How an affine operator's block size tiles its input, decided without adding guards to symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

Size = int | torch.SymInt | None  # None where the graph does not record it.
Shape = tuple[Size, ...]


@dataclass(frozen=True)
class Blocks:
    """The elements that share one scale: a block of `sizes` in a tensor of `shape`."""

    sizes: Shape
    shape: Shape
    scale_count: Size

    @classmethod
    def of(cls, block_size: Sequence[int | fx.Node], shape: Shape | None, scale_shape: Shape | None) -> Blocks:
        sizes = tuple(size.meta.get("val") if isinstance(size, fx.Node) else size for size in block_size)
        if shape is None or len(shape) != len(sizes):
            shape = (None,) * len(sizes)
        return cls(sizes, shape, None if scale_shape is None else _product(scale_shape))

    @property
    def per_tensor(self) -> bool:
        return all(self._whole) and self._scales_fit

    @property
    def per_token(self) -> bool:
        """One block for each row of the last axis."""
        return bool(self.sizes) and all(self._single[:-1]) and self._whole[-1] and self._scales_fit

    @property
    def channel_axis(self) -> int | None:
        """The axis of fixed size along which each slice is one block, if the tensor is cut that way and no other."""
        cut = [axis for axis, whole in enumerate(self._whole) if not whole]
        if len(cut) == 1 and self._single[cut[0]] and isinstance(self.shape[cut[0]], int) and self._scales_fit:
            return cut[0]
        return None

    @property
    def per_channel_group(self) -> bool:
        """Runs within each row of a matrix of fixed size, as weights are grouped. A run may be the whole row."""
        fixed = not any(isinstance(size, torch.SymInt) for size in (*self.shape, *self.sizes, self.scale_count))
        return fixed and len(self.sizes) == 2 and self._single[0] and self._scales_fit

    @property
    def _whole(self) -> list[bool]:
        return [_same(size, extent) for size, extent in zip(self.sizes, self.shape, strict=True)]

    @property
    def _single(self) -> list[bool]:
        return [_same(size, 1) for size in self.sizes]

    @property
    def _scales_fit(self) -> bool:
        """False where the scales are known not to be one a block."""
        covered, elements = _product((self.scale_count, *self.sizes)), _product(self.shape)
        return covered is None or elements is None or not statically_known_true(covered != elements)


def _same(a: Size, b: Size) -> bool:
    return a is not None and b is not None and statically_known_true(a == b)


def _product(sizes: Shape) -> Size:
    known = [size for size in sizes if size is not None]
    return math.prod(known) if len(known) == len(sizes) else None
