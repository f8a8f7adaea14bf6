"""Which files a path stands for."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from edgequant._errors import Error

_NETPBM = (".ppm", ".pgm", ".pbm")
# A folder is read for the first kind that it holds, since a table often lies beside the data that it describes.
ENDINGS = {
    "arrays": (".npy", ".npz"),
    "images": (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", *_NETPBM),
    "sounds": (".wav", ".flac"),
    "tables": (".csv", ".tsv"),
}
_PICKLE_ENDINGS = (".pt", ".pth", ".pkl", ".pickle")
_HIDDEN = (".", "__MACOSX")
_WHAT_TO_GIVE = "Give a .npy, .npz, .csv or .wav file, an image, or a folder of one of these."


class Found(NamedTuple):
    """Files of one kind, in the order of their names. `notes` count those that were passed over."""

    files: list[Path]
    kind: str
    notes: tuple[str, ...] = ()


def kind_of(path: Path) -> str | None:
    return next((kind for kind, endings in ENDINGS.items() if path.suffix.lower() in endings), None)


def find_files(path: Path) -> Found:
    if not os.path.exists(path):  # noqa: PTH110 (unlike Path's, it never raises)
        raise Error(f"{path} does not exist. {_WHAT_TO_GIVE}")
    if not path.is_dir():
        if path.suffix.lower() in _PICKLE_ENDINGS:
            raise Error(f"{path} is a pickle, which could run code, so it is not read. Save the data with numpy.save.")
        if not (kind := kind_of(path)):
            raise Error(f"{path} is not a kind of data file that can be read. {_WHAT_TO_GIVE}")
        return Found([path], kind)
    files = sorted(_walk(path), key=_counting_order)
    examples = {kind_of(file): file for file in reversed(files)}
    if "images" in examples and "arrays" in examples:
        both = f"{examples['images']} and {examples['arrays']}"
        raise Error(f"{path} holds both images and arrays, such as {both}. Keep one kind in it.")
    kind = next((kind for kind in ENDINGS if kind in examples), None)
    others = Counter(file.suffix.lower() or "with no ending" for file in files if not kind or kind_of(file) != kind)
    counts = ", ".join(f"{count} {ending}" for ending, count in others.most_common())
    if kind is None:
        raise Error(f"{path} holds no data{f' that can be read ({counts})' if counts else ''}. {_WHAT_TO_GIVE}")
    notes = (f"The {kind} in {path} were read, and {others.total()} other file(s) passed over: {counts}.",)
    return Found([file for file in files if kind_of(file) == kind], kind, notes if others else ())


def _walk(root: Path) -> Iterator[Path]:
    """Every file that is not hidden. Links to folders are followed, once each."""
    seen = set()
    for folder, folders, names in os.walk(root, onerror=_unlisted, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith(_HIDDEN))
        yield from (Path(folder, name) for name in names if is_new and not name.startswith(_HIDDEN))


def _unlisted(error: OSError) -> None:
    raise Error(f"Could not list {error.filename}: {error.strerror}. Check its permissions.") from error


def _counting_order(path: Path) -> list[tuple[str, str]]:
    """2.npy comes before 10.npy."""
    return [(re.sub(r"\d+", lambda number: number[0].zfill(20), part), part) for part in path.parts]
