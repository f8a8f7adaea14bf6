"""Image files, of whatever colour model, size and orientation."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from edgequant._build.pixels import Pixels
from edgequant._errors import Error

from .inputs import DataFile, Input, Sample

MOST_PIXELS = 80_000_000
# By content, whatever the ending. Some of Pillow's other formats start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


def image_file(path: Path, inputs: Sequence[Input], pixels: Pixels) -> DataFile:
    if len(inputs) != 1:
        raise Error(
            f"{path} is an image, and the model takes {len(inputs)} inputs. Give a .npz with an array for each."
        )
    (wanted,) = inputs
    channel_axis = channel_axis_of(wanted)
    height, width = (size for axis, size in enumerate(wanted.shape) if axis not in (0, channel_axis))
    grey = channel_axis is None or wanted.shape[channel_axis] == 1
    # Refuse a bad header, or statistics that do not fit the input, before any work is done.
    with _opened(path):
        normalized(np.zeros((1,) * len(wanted.shape)), 255, wanted, pixels)

    def read(_: list[int]) -> Iterator[Sample]:
        with _opened(path) as image:
            plain = _plain(ImageOps.exif_transpose(image) or image, grey, path)
            values = np.asarray(_resized(plain, width, height, pixels), np.float32).clip(0, 255)
        values = np.broadcast_to(values.reshape(1, height, width, -1), (1, height, width, 1 if grey else 3))
        values = values[..., 0] if channel_axis is None else np.moveaxis(values, -1, channel_axis)
        yield (normalized(values, 255, wanted, pixels),)

    return DataFile(path, 1, True, read)


def image_size(path: Path) -> tuple[int, int]:
    """Height and width, the right way up."""
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.width, image.height) if turned else (image.height, image.width)


def plain_pixels(inputs: Sequence[Input]) -> Pixels:
    """Where nothing says how to prepare them: from 0 to 1 for floats, and bytes for integers."""
    return Pixels(white=1.0 if np.dtype(inputs[0].dtype).kind == "f" else 255.0)


def channel_axis_of(wanted: Input) -> int | None:
    """Where an input that is a picture has its channels: None if it is grey and has no axis for them."""
    if len(wanted.shape) == 3:
        return None
    if len(wanted.shape) == 4 and (axes := [axis for axis in (1, 3) if wanted.shape[axis] in (1, 3)]):
        return axes[0]
    raise Error(
        f"Input {wanted.name!r} has shape {list(wanted.shape)}, which is not that of images with 1 or 3 channels. "
        "Give float arrays that are ready for the model."
    )


def normalized(values: np.ndarray, brightest: int, wanted: Input, pixels: Pixels) -> np.ndarray:
    """Pixels in the model's layout, from 0 to `brightest`, as the model takes them."""
    if np.dtype(wanted.dtype).kind != "f":
        if wanted.dtype in ("bool", "int8") or (*set(pixels.mean), *set(pixels.std), pixels.white) != (0, 1, 255):
            raise Error(
                f"Input {wanted.name!r} is {wanted.dtype}, and images go to an integer input only as they are, from 0 "
                "to 255. Leave out --mean, --std and --white, or give arrays of that type."
            )
        return np.rint(values).astype(wanted.dtype)
    statistics = []
    for name, numbers in (("mean", pixels.mean), ("std", pixels.std)):
        shape = [1] * values.ndim
        if len(numbers) > 1:
            axis = channel_axis_of(wanted)
            if axis is None or wanted.shape[axis] != len(numbers):
                raise Error(
                    f"The {name} has {len(numbers)} values, and input {wanted.name!r} has shape {list(wanted.shape)}. "
                    "Give one value, or one for each channel."
                )
            shape[axis] = len(numbers)
        statistics.append(np.array(numbers, np.float32).reshape(shape))
    mean, std = statistics
    return ((values.astype(np.float32) / (brightest / pixels.white) - mean) / std).astype(wanted.dtype)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our limit is the lower.
            image = Image.open(path, formats=_FORMATS)
        with image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise Error(f"{path} has more than {MOST_PIXELS:,} pixels, the limit. Shrink it or take it out.") from error
    except Error:
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        raise Error(f"{path} could not be read as an image: {error}. Replace it or take it out.") from error


def _plain(image: Image.Image, grey: bool, path: Path) -> Image.Image:
    """Grey or RGB, from 0 to 255, without alpha. 16-bit grey becomes float, to keep its precision."""
    if image.mode.startswith("I;16") or (image.mode == "I" and path.suffix.lower() not in (".tif", ".tiff")):
        return Image.fromarray(np.asarray(image).astype(np.float32) / 257)
    if image.mode in ("I", "F"):
        raise Error(f"{path} has 32-bit or signed pixels, so what stands for white is unknown. Give float arrays.")
    if image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("L" if grey else "RGB")


def _resized(image: Image.Image, width: int, height: int, pixels: Pixels) -> Image.Image:
    resample = Image.Resampling[pixels.filter.upper()]
    if pixels.resize == "stretch":
        return image.resize((width, height), resample)
    least_width, least_height = (int(side / pixels.crop_fraction + 1e-6) for side in (width, height))
    zoom = max(least_width / image.width, least_height / image.height)
    wide, high = int(image.width * zoom + 1e-6), int(image.height * zoom + 1e-6)
    if wide * high > MOST_PIXELS:
        raise ValueError(f"it is so narrow that resizing it for the crop would pass {MOST_PIXELS:,} pixels")
    left, top = round((wide - width) / 2), round((high - height) / 2)
    return image.resize((wide, high), resample).crop((left, top, left + width, top + height))
