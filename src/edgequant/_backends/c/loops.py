"""Nested loops over arrays, each with its own strides."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from edgequant._ir import Tensor


@dataclass(frozen=True)
class Loops:
    """The counters are `counter` and a number."""

    sizes: tuple[int, ...]
    strides: Mapping[str, tuple[int, ...]]
    counter: str = "i"

    @classmethod
    def over(cls, shape: Sequence[int], strides: Mapping[str, Sequence[int]], counter: str = "i") -> "Loops":
        """With as few loops as the arrays allow."""
        axes: list[tuple[int, list[int]]] = []
        for axis, size in enumerate(shape):
            steps = [each[axis] for each in strides.values()]
            if axes and axes[-1][1] == [step * size for step in steps]:
                axes[-1] = axes[-1][0] * size, steps
            elif size != 1:
                axes.append((size, steps))
        merged = {name: tuple(steps[index] for _, steps in axes) for index, name in enumerate(strides)}
        return cls(tuple(size for size, _ in axes), merged, counter)

    def index(self, name: str) -> str:
        steps = enumerate(self.strides[name])
        return " + ".join(f"{self.counter}{i}" + f" * {step}" * (step != 1) for i, step in steps if step) or "0"

    def place(self, name: str, offset: int = 0) -> str:
        """As a pointer."""
        return " + ".join(term for term in (name, self.index(name), str(offset)) if term != "0")

    def runs(self) -> tuple["Loops", int]:
        """The loops around runs that lie together in every array, and their length."""
        if not self.sizes or any(steps[-1] != 1 for steps in self.strides.values()):
            return self, 1
        outer = {name: steps[:-1] for name, steps in self.strides.items()}
        return Loops(self.sizes[:-1], outer, self.counter), self.sizes[-1]


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def broadcast_strides(tensor: Tensor) -> list[int]:
    return [stride * (size != 1) for stride, size in zip(strides_of(tensor.shape), tensor.shape, strict=True)]
