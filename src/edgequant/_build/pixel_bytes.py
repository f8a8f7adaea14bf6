"""Between a camera's bytes and the normalized values that a model takes."""

import numpy as np

from edgequant._errors import Error

from .pixels import Pixels

_OVERSHOOT = 64  # Resizing or noise may take a pixel a little past black or white.


def normalization(pixels: Pixels, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The model takes `bytes * scale + shift`. Both broadcast over an input of the shape, and over a stack of them."""

    def by_channel(name: str, numbers: tuple[float, ...]) -> np.ndarray:
        axis = next((axis for axis in (1, 3) if len(shape) == 4 and shape[axis] == len(numbers)), None)
        if axis is None and len(numbers) > 1:
            raise Error(
                f"The {name} has {len(numbers)} values, and the input has shape {list(shape)}. "
                "Give one value, or one for each channel."
            )
        return np.reshape(numbers, () if axis is None else (-1, *[1] * (3 - axis)))

    mean, std = by_channel("mean", pixels.mean), by_channel("std", pixels.std)
    return np.asarray(pixels.white / 255 / std), np.asarray(-mean / std)


def to_bytes(values: np.ndarray, pixels: Pixels, shape: tuple[int, ...]) -> np.ndarray:
    scale, shift = (term.astype("float32") for term in normalization(pixels, shape))
    levels = np.rint((values - shift) / scale)
    if not -_OVERSHOOT <= levels.min() <= levels.max() <= 255 + _OVERSHOOT:
        raise Error(
            f"Floats from {values.min():.3g} to {values.max():.3g} are not pixels with the mean {list(pixels.mean)}, "
            f"the std {list(pixels.std)} and white at {pixels.white:g}. "
            "Give the values that the float model takes, or the bytes as uint8."
        )
    return levels.clip(0, 255).astype("uint8")
