"""Arrays as a model's inputs: which array is for which input, how its axes lie, and what its numbers mean."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgequant._build.pixels import Pixels
from edgequant._errors import Error, suggest

from .folders import kind_of
from .images import normalized
from .inputs import LABEL_NAMES, DataFile, Input, Recording, Sample, StoredArray
from .npy import numpy_arrays
from .recordings import as_samples, sound_recording
from .tables import table_recordings


def array_file(path: Path, inputs: Sequence[Input], pixels: Pixels | None, keys: Sequence[str]) -> DataFile:
    stored = choose_arrays(path, [wanted.name for wanted in inputs], keys)
    chosen = [
        as_samples(a, wanted) if isinstance(a, Recording) else a for a, wanted in zip(stored, inputs, strict=True)
    ]
    pairs = list(zip(chosen, inputs, strict=True))
    # Inputs whose first axes differ, such as a sequence and a recurrent state, are read a whole call at a time.
    whole_calls = not share_a_batch_axis(inputs)
    rows = [wanted.shape[0] if whole_calls and wanted.shape else 1 for wanted in inputs]
    layouts = [_layout(array, wanted) for array, wanted in pairs]
    holds_pixels = [_holds_pixels(array, wanted, pixels) for array, wanted in pairs]
    counts = {math.prod(array.shape) / math.prod(s) / n for array, (s, _), n in zip(chosen, layouts, rows, strict=True)}
    count = counts.pop()
    if counts or not count.is_integer():
        shapes = {array.key: list(array.shape) for array in chosen}
        raise Error(f"The arrays of {path} hold different numbers of samples: {shapes}. Give each the same number.")

    def read_input(index: int, picks: list[int]) -> Iterator[np.ndarray]:
        (array, wanted), (stored_shape, order) = pairs[index], layouts[index]
        stack = array.values().reshape(-1, rows[index], *stored_shape)
        for pick in picks:
            values = (
                np.asarray(stack[pick])
                .transpose(order)
                .reshape((rows[index], *wanted.shape[1:]) if wanted.shape else ())
            )
            if pixels and holds_pixels[index]:
                values = normalized(values, np.iinfo(array.dtype).max, wanted, pixels)
            with np.errstate(over="ignore"):  # It becomes infinity, which calibration reports.
                values = values.astype(wanted.dtype, order="C")
            yield values

    def read(picks: list[int]) -> Iterator[Sample]:
        return zip(*(read_input(index, picks) for index in range(len(inputs))), strict=True)

    def labels() -> Any:
        if isinstance(stored[0], Recording):
            return chosen[0].labels
        others = {array.key.lower(): array for array in numpy_arrays(path) if array.key}
        names = [name for name in (*LABEL_NAMES, "y") if name in others and others[name].key not in keys_read]
        return others[names[0]].values() if names else None

    form = " and ".join(
        f"{a.rate:,} frames a second" if a.rate else a.channels for a in stored if isinstance(a, Recording)
    )
    keys_read = [array.key for array in chosen]
    notes = tuple(dict.fromkeys(note for array in chosen for note in array.notes))
    return DataFile(path, int(count), any(holds_pixels), read, notes, labels, form)


def share_a_batch_axis(inputs: Sequence[Input]) -> bool:
    return len({wanted.shape[:1] for wanted in inputs}) == 1 and bool(inputs[0].shape)


def choose_arrays(path: Path, names: Sequence[str], keys: Sequence[str]) -> list[StoredArray]:
    """The array for each input: by the user's `keys`, else by the inputs' names, else the only ones that can be."""
    readers = {"tables": lambda: table_recordings(path, keys), "sounds": lambda: [sound_recording(path)]}
    stored: Sequence[StoredArray] = readers[kind]() if (kind := kind_of(path)) in readers else numpy_arrays(path)
    by_key = {array.key: array for array in stored if array.key is not None}
    if keys:
        if missing := [key for key in keys if key not in by_key]:
            raise Error(f"{path} has no array {missing[0]!r}: it names {list(by_key)}.{suggest(missing[0], by_key)}")
        chosen = [by_key[key] for key in keys]
    elif all(name in by_key for name in names):
        chosen = [by_key[name] for name in names]
    elif all(key == f"arr_{index}" for index, key in enumerate(by_key)):  # Saved without names, so in order.
        chosen = list(stored[: len(names)])
    elif len(names) == 1:  # Labels have one number a sample.
        chosen = [array for array in stored if len(stored) == 1 or sum(n > 1 for n in array.shape) > 1]
    else:
        chosen = []
    if len(chosen) != len(names):
        raise Error(
            f"The model takes {list(names)}, and {path} holds {list(by_key) or 'one array'}. Save a .npz with an array "
            "named after each input, or say which to take with one --array (or --columns) for each input."
        )
    for array in chosen:
        if array.dtype.hasobject:
            raise Error(f"{array} holds pickled objects, which could run code. Save one array of numbers instead.")
        if array.dtype.kind not in "biuf":
            raise Error(f"{array} has type {array.dtype}. Save real numbers instead.")
        if 0 in array.shape:
            raise Error(f"{array} is empty: its shape is {list(array.shape)}. Give at least one sample.")
    return chosen


def _layout(array: StoredArray, wanted: Input) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """One sample's shape as stored, and the order that takes a batch of them to the model's layout.

    Axes of size 1 may be there or not, since they move no element. The model's own layout is tried first.
    """
    sample = wanted.shape[1:]
    axes = tuple(range(1, len(sample) + 1))
    stored = tuple(size for size in array.shape if size != 1)
    for order in (axes, axes[1:] + axes[:1], axes[-1:] + axes[:-1]):  # As it is; channels last; channels first.
        shape = tuple(wanted.shape[axis] for axis in order)
        ending = tuple(size for size in shape if size != 1)
        start = len(stored) - len(ending)
        samples, batches = start in (0, 1), start == 2 and stored[1:2] == wanted.shape[:1]
        # Moving an axis past others that are all of size 1, or the reverse, must not swap height and width.
        moves_channels = order == axes or (len(sample) > 1 and array.shape[-len(shape) :] == shape)
        if (samples or batches) and stored[start:] == ending and moves_channels:
            return shape, (0, *(order.index(axis) + 1 for axis in axes))
    raise Error(
        f"{array} has shape {list(array.shape)}, and a sample for input {wanted.name!r} has shape {list(sample)}. "
        "Give one such sample or a stack of them, with the channels first or last."
    )


def _holds_pixels(array: StoredArray, wanted: Input, pixels: Pixels | None) -> bool:
    """Whether the numbers are pixels, to be scaled as an image's are. Where their meaning is unclear, an error."""
    if np.dtype(wanted.dtype).kind != "f":
        if array.dtype.kind == "f":
            raise Error(f"{array} holds floats, and input {wanted.name!r} is {wanted.dtype}. Save it as that type.")
        return False
    if array.dtype.kind not in "iu" or array.dtype.itemsize > 2:
        return False
    brightest = np.iinfo(array.dtype).max
    problem = f"{array} is {array.dtype.name}, and input {wanted.name!r} takes floats, so its scale is unknown."
    if array.dtype.kind == "i":
        raise Error(f"{problem} Save the floats that the model takes.")
    if pixels is None:
        raise Error(
            f"{problem} Give --white 1 to read it as 0 to 1, --white {brightest} to keep its values, or the --mean and "
            "--std of training. Or save the floats that the model takes."
        )
    return True
