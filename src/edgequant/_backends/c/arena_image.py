"""A model's C files, and its arena as firmware fills and reads it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgequant._build.manifest import PortSpec
from edgequant._errors import Error

_PAINT = 0xA5  # What the arena holds apart from the inputs. The model must not depend on it.


@dataclass(frozen=True)
class CModel:
    """All that it knows of the arena is what the header says."""

    source: bytes
    header: bytes
    outputs: Sequence[PortSpec]

    @cached_property
    def name(self) -> str:
        return self._find(r"void (\w+)_run\(")

    @cached_property
    def arena_bytes(self) -> int:
        return self._macro("ARENA_BYTES")

    @property
    def definitions(self) -> list[str]:
        """For the compiler of a harness."""
        return [f"-DRUN={self.name}_run", f"-DARENA_BYTES={self.arena_bytes}"]

    def arena_with(self, inputs: Sequence[np.ndarray]) -> bytes:
        arena = np.full(self.arena_bytes, _PAINT, np.uint8)
        for index, array in enumerate(inputs):
            arena[self._macro(f"INPUT_{index}_OFFSET") :][: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        return arena.tobytes()

    def outputs_in(self, arena: bytes) -> list[np.ndarray]:
        return [
            np.ndarray(port.shape, port.dtype, arena, self._macro(f"OUTPUT_{index}_OFFSET")).copy()
            for index, port in enumerate(self.outputs)
        ]

    def _macro(self, name: str) -> int:
        return int(self._find(rf"#define {self.name.upper()}_{name} (\d+)"))

    def _find(self, pattern: str) -> str:
        if not (found := re.search(f"(?m)^{pattern}".encode(), self.header)):
            raise Error(f"The build's C header has no line like {pattern!r}. Compile and save again.")
        return found[1].decode()
