"""NumPy's files, read a piece at a time and without pickle. `numpy.load` would hold a .npz's whole array."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from edgequant._errors import Error

LARGEST_READ = 2**30


@dataclass(frozen=True)
class StoredArray:
    """An array in a .npy file or, under `key`, in a .npz file."""

    path: Path
    key: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    column_major: bool
    offset: int

    def __str__(self) -> str:
        return str(self.path) if self.key is None else f"Array {self.key!r} of {self.path}"

    def pieces(self, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """The array's elements in order, cut into pieces of this shape."""
        piece_bytes, total_bytes = (math.prod(s) * self.dtype.itemsize for s in (shape, self.shape))
        if (total_bytes if self.column_major else piece_bytes) > LARGEST_READ:
            raise Error(f"{self} needs over 1 GiB at a time. Save smaller samples, through numpy.ascontiguousarray.")
        with _reading(self.path), _opened(self.path, self.key) as (file, _):
            file.read(self.offset)
            if self.column_major:  # Each sample is spread over the whole file.
                whole = np.frombuffer(file.read(total_bytes), self.dtype).reshape(self.shape, order="F")
                yield from whole.reshape(-1, *shape)
                return
            for _ in range(total_bytes // piece_bytes):
                yield np.frombuffer(file.read(piece_bytes), self.dtype).reshape(shape)


def stored_arrays(path: Path) -> list[StoredArray]:
    """The file's arrays, from their headers alone."""
    with _reading(path):
        if not zipfile.is_zipfile(path) or path.suffix.lower() == ".npy":
            return [_header(path, None)]
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not keys:
            raise Error(f"{path} holds no arrays. Save the samples with numpy.savez.")
        return [_header(path, key) for key in keys]


def _header(path: Path, key: str | None) -> StoredArray:
    with _opened(path, key) as (file, length):
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, column_major, dtype = read(file)
        offset = file.tell()
    if min(shape, default=0) < 0 or (not dtype.hasobject and length < offset + math.prod(shape) * dtype.itemsize):
        raise ValueError(f"it is too short for its shape, {list(shape)}")
    return StoredArray(path, key, shape, dtype, column_major, offset)


@contextmanager
def _opened(path: Path, key: str | None) -> Iterator[tuple[IO[bytes], int]]:
    if key is None:
        with path.open("rb") as file:
            yield file, path.stat().st_size
    else:
        with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as member:
            yield member, archive.getinfo(f"{key}.npy").file_size


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # The header's parser, zipfile and zlib raise many types.
        raise Error(f"{path} is damaged or is not a NumPy file: {error}. Save it again with numpy.save.") from error
