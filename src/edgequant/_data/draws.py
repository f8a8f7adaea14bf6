"""Even, seeded choices from data that is read once, and whose length is not known."""

import heapq
import random
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
_LEAST_KEPT = 2


def one_in(stretch: int, rng: random.Random) -> Iterator[bool]:
    """Anywhere in each stretch, since data that takes its classes in turn has a period. Two are enough for a pick."""
    chosen = 1
    while True:
        yield from (place == chosen for place in range(stretch))
        chosen = rng.randrange(stretch)


class Reservoir(Generic[T]):
    """Every item offered has the same chance to stay. More than `enough` stay only within half of the bytes."""

    def __init__(self, most: int, enough: int, size: int, rng: random.Random) -> None:
        self._most, self._enough, self._most_bytes, self._rng = most, enough, size, rng
        self._heap: list[tuple[float, int, int, T]] = []
        self._offered = self._bytes = 0

    def offer(self, item: T, size: int) -> None:
        heapq.heappush(self._heap, (self._rng.random(), self._offered, size, item))
        self._offered, self._bytes = self._offered + 1, self._bytes + size
        while len(self._heap) > self._room():
            self._bytes -= heapq.heappop(self._heap)[2]

    def _room(self) -> int:
        if self._bytes > self._most_bytes:
            return _LEAST_KEPT
        return self._enough if self._bytes > self._most_bytes / 2 else self._most

    def items(self) -> list[T]:
        """In a random order, so that the first few are an even choice too."""
        return [entry[-1] for entry in sorted(self._heap)]
