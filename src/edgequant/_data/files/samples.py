"""Samples on disk as an iterable of batches."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgequant._build.pixels import Pixels
from edgequant._errors import Error

from .arrays import array_file, share_a_batch_axis
from .folders import find_files, is_image
from .images import image_file
from .inputs import DataFile, Input, Sample

_BATCH_SIZE = 16


@dataclass(frozen=True)
class Samples:
    """Batches, each a tuple with an array for each input. Every pass reads the files again and holds one batch.

    `pixels` is how the files' pixels are scaled, or None if they hold none.
    """

    files: tuple[DataFile, ...]
    count: int
    batch_size: int
    pixels: Pixels | None

    @property
    def holds_images(self) -> bool:
        return is_image(self.files[0].path)

    def __len__(self) -> int:
        return math.ceil(self.count / self.batch_size)

    def __iter__(self) -> Iterator[Sample]:
        samples = (sample for file, rows in self._taken() for sample in file.read(rows))
        while batch := list(itertools.islice(samples, self.batch_size)):
            yield batch[0] if len(batch) == 1 else tuple(map(np.concatenate, zip(*batch, strict=True)))

    def example(self, inputs: Sequence[Input]) -> Sample:
        """One call's arguments: the first samples, repeated if there are too few."""
        return tuple(np.resize(array, wanted.shape) for array, wanted in zip(next(iter(self)), inputs, strict=True))

    def names(self) -> list[str]:
        """Where each sample is from."""
        return [
            str(file.path) if file.count == 1 else f"{file.path}[{row}]" for file, rows in self._taken() for row in rows
        ]

    def _taken(self) -> Iterator[tuple[DataFile, list[int]]]:
        """Each file with its rows. They are spread evenly, since data is often sorted by class."""
        total, start = sum(file.count for file in self.files), 0
        for file in self.files:
            first, stop = (-(-edge * self.count // total) for edge in (start, start + file.count))
            if first < stop:
                yield file, [pick * total // self.count - start for pick in range(first, stop)]
            start += file.count


def read_samples(
    path: str | os.PathLike[str],
    inputs: Sequence[Input],
    *,
    pixels: Pixels | None = None,
    keys: Sequence[str] = (),
    limit: int | None = None,
) -> Samples:
    """Open a .npy, a .npz, an image or a folder of them for a model with these `inputs` (see `inputs_of`).

    `pixels` prepares images and unsigned 8- and 16-bit arrays, `keys` names a .npz's array for each input, and
    `limit` is the most samples to take. Every file's header is checked here, so that a bad one stops the work early.
    """
    paths = find_files(Path(path))
    if is_image(paths[0]):
        if keys:
            raise Error(f"{path} holds images, which have no array {keys[0]!r}. Leave out --array.")
        pixels = pixels or Pixels()
        files = tuple(image_file(file, inputs, pixels) for file in paths)
    else:
        files = tuple(array_file(file, inputs, pixels, keys) for file in paths)
    total = sum(file.count for file in files)
    deployed = inputs[0].shape[0] if share_a_batch_axis(inputs) else None
    batch_size = max(_BATCH_SIZE // deployed, 1) * deployed if deployed else 1
    used = pixels if any(file.holds_pixels for file in files) else None
    return Samples(files, min(total, limit or total), batch_size, used)
