"""What a model takes, and what one file gives."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgequant._build.manifest import Manifest, PortSpec

Sample = tuple[np.ndarray, ...]
LABEL_NAMES = ("label", "labels", "target", "targets", "class")  # Of a key, an array or a column.


@dataclass(frozen=True)
class Input:
    """One of a model's inputs. The shape includes the batch axis, and the type has NumPy's name."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"

    @classmethod
    def of(cls, port: PortSpec) -> "Input":
        """What a build takes. Integers are read at full width, so that the build can refuse one that does not fit."""
        real = port.scale is not None or port.dtype.startswith("float")
        return cls(port.name, port.model_shape, "float32" if real else "bool" if port.dtype == "bool" else "int64")

    @classmethod
    def all_of(cls, manifest: Manifest) -> list["Input"]:
        """A build for raw pixels is given what its float model takes, and turns that back into bytes."""
        if manifest.pixels and manifest.pixels.raw:
            return [cls(port.name, port.model_shape) for port in manifest.stream_inputs]
        return list(map(cls.of, manifest.stream_inputs))

    @staticmethod
    def without(state: Collection[str | int], inputs: Sequence["Input"]) -> list["Input"]:
        """Those that data holds. `state` has the others' names or indices."""
        return [x for index, x in enumerate(inputs) if not {x.name, index, index - len(inputs)} & set(state)]


@dataclass(frozen=True)
class StoredArray:
    """A file's array, or one of several under a `key`. Only `values` reads more than its header."""

    path: Path
    key: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    values: Callable[[], np.ndarray]
    notes: tuple[str, ...] = ()
    labels: Sequence[str] | None = None  # One for each entry of the first axis.

    def __str__(self) -> str:
        return str(self.path) if self.key is None else f"Array {self.key!r} of {self.path}"


@dataclass(frozen=True)
class Recording(StoredArray):
    """A sound or a table, of shape [frames, channels]. Only a sound has a `rate`."""

    channels: str = ""  # In words.
    rate: int | None = None


@dataclass(frozen=True)
class DataFile:
    """A file whose header has been checked. `read` gives samples by index: an array an input, with a batch axis."""

    path: Path
    count: int
    holds_pixels: bool
    read: Callable[[list[int]], Iterator[Sample]]
    notes: tuple[str, ...] = ()
    labels: Callable[[], Sequence[Any] | None] = lambda: None
    form: str = ""  # In words, what all the files of a folder must have in common.
