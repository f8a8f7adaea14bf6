"""How an affine operator's block size tiles its input, decided without adding guards to symbolic sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

Size = int | torch.SymInt | None  # None where the graph does not record it.


@dataclass(frozen=True)
class Blocks:
    """The elements that share one scale: a block of `sizes` in a tensor of `shape`."""

    sizes: tuple[Size, ...]
    shape: tuple[Size, ...]

    @classmethod
    def of(cls, block_size: Sequence[int | fx.Node], tensor: fx.Node) -> Blocks:
        sizes = tuple(size.meta.get("val") if isinstance(size, fx.Node) else size for size in block_size)
        return cls(sizes, shape_of(tensor) or (None,) * len(sizes))

    @property
    def per_tensor(self) -> bool:
        return all(self._whole)

    @property
    def per_token(self) -> bool:
        """One block for each row of the last axis."""
        return bool(self.sizes) and all(self._single[:-1]) and self._whole[-1]

    @property
    def channel_axis(self) -> int | None:
        """The axis along which each slice is one block, if the tensor is cut that way and no other."""
        cut = [axis for axis, whole in enumerate(self._whole) if not whole]
        return cut[0] if len(cut) == 1 and self._single[cut[0]] else None

    @property
    def per_channel_group(self) -> bool:
        """Runs within each row of a matrix of fixed size, as weights are grouped. A run may be the whole row."""
        fixed = not any(isinstance(size, torch.SymInt) for size in (*self.shape, *self.sizes))
        return fixed and len(self.sizes) == 2 and self._single[0]

    @property
    def _whole(self) -> list[bool]:
        return [_same(size, extent) for size, extent in zip(self.sizes, self.shape, strict=True)]

    @property
    def _single(self) -> list[bool]:
        return [_same(size, 1) for size in self.sizes]


def shape_of(node: fx.Node) -> tuple[int | torch.SymInt, ...] | None:
    """A node's recorded shape. convert_pt2e records none for the nodes that it adds, so constants are looked up."""
    value = node.meta.get("val")
    if value is None and node.op == "get_attr" and node.graph.owning_module is not None:
        value = attrgetter(str(node.target))(node.graph.owning_module)
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def _same(a: Size, b: Size) -> bool:
    return a is not None and b is not None and statically_known_true(a == b)
