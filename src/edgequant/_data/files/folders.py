"""Which files a path stands for."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from edgequant._errors import Error

ARRAY_ENDINGS = (".npy", ".npz")
IMAGE_ENDINGS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm")
_PICKLE_ENDINGS = (".pt", ".pth", ".pkl", ".pickle")
_HIDDEN = (".", "__MACOSX")
_WHAT_TO_GIVE = "Give a .npy or .npz file, an image, or a folder of either."


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_ENDINGS


def find_files(path: Path) -> list[Path]:
    """All images or all arrays, in the order of their names. Hidden files and those of other kinds are passed over."""
    if not os.path.exists(path):  # noqa: PTH110 (unlike Path's, it never raises)
        raise Error(f"{path} does not exist. {_WHAT_TO_GIVE}")
    if not path.is_dir():
        if path.suffix.lower() in _PICKLE_ENDINGS:
            raise Error(f"{path} is a pickle, which could run code, so it is not read. Save the data with numpy.save.")
        if not _is_data(path):
            raise Error(f"{path} is not a kind of data file that can be read. {_WHAT_TO_GIVE}")
        return [path]
    files = sorted(filter(_is_data, _walk(path)), key=_counting_order)
    if not files:
        raise Error(f"{path} holds no data. It needs files that end in {', '.join(ARRAY_ENDINGS + IMAGE_ENDINGS)}.")
    if other := next((file for file in files if is_image(file) != is_image(files[0])), None):
        raise Error(f"{path} holds both images and arrays, such as {files[0]} and {other}. Keep one kind in it.")
    return files


def _is_data(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_ENDINGS + IMAGE_ENDINGS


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
