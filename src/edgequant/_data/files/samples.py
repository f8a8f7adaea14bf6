"""Samples on disk as an iterable of batches."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgequant._build.pixels import Pixels
from edgequant._errors import Error

from .arrays import array_file, share_a_batch_axis
from .folders import find_files, kind_of
from .images import image_file, plain_pixels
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
    root: Path
    notes: tuple[str, ...]

    @property
    def holds_images(self) -> bool:
        return kind_of(self.files[0].path) == "images"

    def __len__(self) -> int:
        return math.ceil(self.count / self.batch_size)

    def __iter__(self) -> Iterator[Sample]:
        samples = (sample for file, rows in self._taken() for sample in file.read(rows))
        while batch := list(itertools.islice(samples, self.batch_size)):
            yield batch[0] if len(batch) == 1 else tuple(map(np.concatenate, zip(*batch, strict=True)))

    def streams(self) -> Iterator[Sample]:
        """Each file's samples together."""
        for file, rows in self._taken():
            if rows != list(range(file.count)):
                raise Error("A limit would leave gaps in the streams. Leave it out, and give fewer or shorter files.")
            yield tuple(map(np.concatenate, zip(*file.read(rows), strict=True)))

    def example(self, inputs: Sequence[Input]) -> Sample:
        """One call's arguments: the first samples, repeated if there are too few."""
        return tuple(np.resize(array, wanted.shape) for array, wanted in zip(next(iter(self)), inputs, strict=True))

    def names(self) -> list[str]:
        """Where each sample is from."""
        return [
            str(file.path) if file.count == 1 else f"{file.path}[{row}]" for file, rows in self._taken() for row in rows
        ]

    def labels(self) -> list[Any] | None:
        """Each sample's, from its own file or else from the name of its folder, if every sample has one."""
        found = []
        for file, rows in self._taken():
            stored, folders = file.labels(), file.path.relative_to(self.root).parts[:-1]
            if stored is None and not folders:
                return None
            if stored is not None and len(stored := np.atleast_1d(stored)) != file.count:
                raise Error(f"{file.path} has {file.count} sample(s) and {len(stored)} label(s). Give each sample one.")
            found += [folders[0] if stored is None else stored[row] for row in rows]
        return found

    def taken_from(self, labels: Sequence[Any]) -> list[Any]:
        """Of one label for each sample on disk, those of the samples that are read."""
        if len(labels) != (total := sum(file.count for file in self.files)):
            raise Error(f"{self.root} has {total} samples, and there are {len(labels)} labels. Give each sample one.")
        return [labels[pick * total // self.count] for pick in range(self.count)]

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
    """Open a data file or a folder of them for a model with these `inputs` (see `inputs_of`).

    `pixels` prepares images and unsigned 8- and 16-bit arrays, `keys` names each input's array or columns,
    and `limit` is the most samples to take. Every header is checked here, so that a bad one stops the work early.
    """
    paths, kind, notes = find_files(Path(path))
    if kind == "images":
        if keys:
            raise Error(f"{path} holds images, which have no array {keys[0]!r}. Leave out --array.")
        pixels = pixels or plain_pixels(inputs)
        files = tuple(image_file(file, inputs, pixels) for file in paths)
    else:
        files = tuple(array_file(file, inputs, pixels, keys) for file in paths)
    if other := next((file for file in files if file.form.lower() != files[0].form.lower()), None):
        advice = "Resample all to the model's rate." if kind == "sounds" else "Choose the columns with --columns."
        raise Error(f"{files[0].path} has {files[0].form:.200}, and {other.path} has {other.form:.200}. {advice}")
    said = Counter(note for file in files for note in file.notes)
    notes += tuple(
        note + f" ({count} of {len(files)} files)" * (count < len(files)) for note, count in said.most_common(8)
    )
    total = sum(file.count for file in files)
    deployed = inputs[0].shape[0] if share_a_batch_axis(inputs) else None
    batch_size = max(_BATCH_SIZE // deployed, 1) * deployed if deployed else 1
    used = pixels if any(file.holds_pixels for file in files) else None
    return Samples(files, min(total, limit or total), batch_size, used, Path(path), notes)
