"""NumPy's files, mapped into memory and never unpickled."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import numpy as np

from edgequant._errors import Error

from .inputs import StoredArray


def numpy_arrays(path: Path) -> list[StoredArray]:
    """The file's arrays, from their headers alone."""
    with _reading(path):
        if not zipfile.is_zipfile(path) or path.suffix.lower() == ".npy":
            return [_header(path, None, path.open("rb"), path.stat().st_size)]
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            if not members:
                raise ValueError("it holds no arrays")
            return [_header(path, m.filename.removesuffix(".npy"), archive.open(m), m.file_size) for m in members]


def _header(path: Path, key: str | None, file: IO[bytes], length: int) -> StoredArray:
    with file:
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(file)
        needed = file.tell() + math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or (length < needed and not dtype.hasobject):
        raise ValueError(f"it is too short for its shape, {list(shape)}")
    return StoredArray(path, key, shape, dtype, partial(_mapped, path, key))


def _mapped(path: Path, key: str | None) -> np.ndarray:
    """numpy.load would hold a .npz's whole array, so that is unpacked first. A map outlives its file's name."""
    with _reading(path):
        if key is None:
            return np.load(path, mmap_mode="r")
        with zipfile.ZipFile(path) as archive, TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return np.load(archive.extract(f"{key}.npy", folder), mmap_mode="r")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The header's parser, zipfile and zlib raise many types.
        raise Error(f"{path} could not be read as a NumPy file: {error}. Save it again with numpy.save.") from error
