"""How convolutions and pools move over an image: kernels/window.c gathers a few outputs' inputs at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgequant._ir import Node

from .layer import Layer, Rows, code, round_up

_WINDOW_BYTES = 1024  # A larger window saves few instructions.


@dataclass(frozen=True)
class Window:
    """With `rows_held`, the input is a ring of so many rows, and a call writes one row of the result."""

    node: Node
    padding: int  # The byte that stands outside the image.
    rows_held: int | None
    fewest_pixels: int = 1  # Gather at least so many outputs' inputs at a time,
    tile: int = 1  # and a multiple of this.

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.node.attrs.get("kernel") or self.node.inputs[1].shape[1:3])

    @property
    def dilation(self) -> tuple[int, ...]:
        return tuple(self.node.attrs.get("dilation", (1, 1)))

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def step(self) -> int:
        """The elements from one output's inputs to the next one's."""
        shares_columns = self.kernel[1] > 1 and self.dilation[1] == 1
        columns = self.node.attrs["stride"][1] if shares_columns else self.kernel[1]
        return int(columns * self.kernel[0] * self.node.inputs[0].shape[3])

    @property
    def pixels(self) -> int:
        """The outputs of one gathering: equal shares of a row."""
        width, fitting = (
            self.node.output.shape[2],
            (_WINDOW_BYTES - self._bytes(0)) // (self._bytes(1) - self._bytes(0)),
        )
        most = max(fitting // self.tile * self.tile, self.fewest_pixels, self.tile)
        return min(round_up(-(-width // -(-width // most)), self.tile), width)

    @property
    def bytes(self) -> int:
        return round_up(self._bytes(self.pixels), 4)

    def _bytes(self, pixels: int) -> int:
        x = self.node.inputs[0]
        return ((pixels - 1) * self.step + self.taps * x.shape[3]) * np.dtype(x.dtype).itemsize

    def layer(self, work: str, operands: dict[str, Any], *kernels: str, helper: str = "", scratch: int = 0) -> Layer:
        """`work` is the C that makes `pixels` results from `window`. Its own scratch memory follows the window."""
        x, body = self.node.inputs[0], code("windows", "over_windows", self, work)
        operands, kernels = {"x": x, **operands}, ("copy", "window", *kernels)
        return Layer(self.node, body, operands, kernels, helper, self.bytes + scratch, {x: self._lead()}, self._rows())

    def _starts(self, axis: int) -> np.ndarray:
        attrs = self.node.attrs
        return np.arange(self.node.output.shape[1 + axis]) * attrs["stride"][axis] - attrs["padding"][axis][0]

    def _rows(self) -> Rows:
        height, span = self.node.inputs[0].shape[1], (self.kernel[0] - 1) * self.dilation[0] + 1
        return Rows(self._starts(0).clip(0, height), (self._starts(0) + span).clip(0, height), span)

    def _lead(self) -> int:
        """Each gathering must find its inputs beyond all the results that come before it."""
        x, y = self.node.inputs[0], self.node.output
        images, rows, columns = np.ix_(*map(range, y.shape[:2]), range(0, y.shape[2], self.pixels))
        read = (images * x.shape[1] + self._rows().first[rows]) * x.shape[2] + self._starts(1).clip(0)[columns]
        written = (images * y.shape[1] + rows) * y.shape[2] + columns
        return int(
            (written * (y.nbytes * y.shape[3] // y.size) - read * (x.nbytes * x.shape[3] // x.size)).max(initial=0)
        )
