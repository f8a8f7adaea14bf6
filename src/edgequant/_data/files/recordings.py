"""Sounds and tables: a value for each channel at each moment. The model's input says how they become samples."""

import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from edgequant._errors import Error

from .inputs import Input, Recording, StoredArray


def sound_recording(path: Path) -> Recording:
    """From -1 to 1, whatever the file's number of bits."""
    import soundfile

    def values() -> np.ndarray:
        with _reading(path), path.open("rb") as file:
            return soundfile.read(file, about.frames, dtype="float32", always_2d=True, fill_value=0)[0]

    with _reading(path), path.open("rb") as file:
        about = soundfile.info(file)
    note = f"Sound was read at {about.samplerate:,} Hz, as values from -1 to 1."
    shape, channels = (about.frames, about.channels), f"{about.channels} channel(s)"
    return Recording(path, None, shape, np.dtype("float32"), values, (note,), None, channels, about.samplerate)


def as_samples(recording: Recording, wanted: Input) -> StoredArray:
    """A stack in the model's layout: a sample from each row if it fills the input, or else from each window of rows."""
    (frames, channels), sample, notes = recording.shape, wanted.shape[1:], recording.notes
    sizes, is_sound = [size for size in sample if size != 1], recording.rate is not None
    if is_mixed := is_sound and channels > 1 and len(sizes) == 1:
        channels, notes = 1, (*notes, "The channels of a sound were averaged, since the model takes one.")
    length, spare = divmod(math.prod(sample), channels)
    if spare or not (length == 1 or channels == 1 == len(sizes) or (len(sizes) == 2 and channels in sizes)):
        advice = "Give sound with as many channels as it takes." if is_sound else "Choose its columns with --columns."
        raise Error(
            f"{recording.path} has {recording.channels:.200}, and a sample for input {wanted.name!r} has shape "
            f"{list(sample)}. {advice}"
        )
    if frames < length and not is_sound:
        raise Error(
            f"{recording.path} has {frames} row(s) of {recording.channels:.200}, and a sample for input "
            f"{wanted.name!r} takes {length}. Give longer recordings, or choose other --columns."
        )
    count = max(frames // length, 1)
    if frames < length:
        notes += (f"Silence was added after sounds of under {length:,} frames.",)
    elif frames > length > 1:
        notes += (f"Recordings were cut into samples of {length:,} frames, and any rest was left out.",)
    is_turned = length > 1 and len(sizes) == 2 and (sizes[0] == channels if is_sound else sizes[1] != channels)
    # A table does not say whether its numbers are integers.
    is_whole = np.dtype(wanted.dtype).kind != "f" and not is_sound and not (recording.values() % 1).any()
    dtype = np.dtype("int64") if is_whole else recording.dtype

    def values() -> np.ndarray:
        rows = recording.values()[: count * length]
        rows = rows.mean(1, keepdims=True) if is_mixed else rows
        windows = np.pad(rows, ((0, count * length - len(rows)), (0, 0))).reshape(count, length, channels)
        return (windows.swapaxes(1, 2) if is_turned else windows).reshape(count, *sample).astype(dtype)

    labels = recording.labels and [
        statistics.mode(recording.labels[n * length : (n + 1) * length]) for n in range(count)
    ]
    return StoredArray(recording.path, recording.key, (count, *sample), dtype, values, notes, labels)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "error_string", error)
        raise Error(f"{path} could not be read as sound: {cause} Replace it or take it out.") from error
