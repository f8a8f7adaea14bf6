"""What a model takes, and what one file gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Sample = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Input:
    """One of a model's inputs. The shape includes the batch axis, and the type has NumPy's name."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"


@dataclass(frozen=True)
class DataFile:
    """A file whose header has been checked. `read` gives its samples in turn: an array an input, with a batch axis."""

    path: Path
    count: int
    holds_pixels: bool
    read: Callable[[], Iterator[Sample]]
