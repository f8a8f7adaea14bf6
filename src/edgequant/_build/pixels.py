"""How a picture becomes a model's input. A build records it, since firmware has to do the same."""

from dataclasses import dataclass
from typing import Any

from edgequant._errors import Error

RESIZES = ("stretch", "crop")
FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")


@dataclass(frozen=True)
class Pixels:
    """Pixels run from 0 to `white`, and the model gets (pixel - mean) / std, with one value or one for each channel.

    "stretch" resizes the whole picture. "crop" keeps its proportions and takes `crop_fraction` of it from the middle.
    With `raw`, the file normalizes by itself: its input is the camera's bytes, as uint8.
    """

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    white: float = 1.0
    resize: str = "stretch"
    crop_fraction: float = 1.0
    filter: str = "bicubic"
    raw: bool = False

    def __post_init__(self) -> None:
        for name, low in (("mean", -1e30), ("std", 0.0)):
            values = getattr(self, name)
            if not (isinstance(values, tuple | list) and values and all(_between(low, v, 1e30) for v in values)):
                kind = "positive" if low == 0 else "finite"
                raise Error(f"The images' {name} is {values!r}. Give one {kind} number, or one for each channel.")
            object.__setattr__(self, name, tuple(values))
        if not _between(0, self.white, 1e30):
            raise Error(f"The value of white is {self.white!r}. Give a positive number, such as 1 or 255.")
        if not _between(0.01, self.crop_fraction, 1):
            raise Error(f"The images' crop fraction is {self.crop_fraction!r}. Give a number above 0.01, up to 1.")
        if not isinstance(self.raw, bool):
            raise Error(f"The images' raw is {self.raw!r}. Give True or False.")
        for name, choices in (("resize", RESIZES), ("filter", FILTERS)):
            if getattr(self, name) not in choices:
                raise Error(f"The images' {name} is {getattr(self, name)!r}. Give one of {', '.join(choices)}.")


def _between(low: float, value: Any, high: float) -> bool:
    return type(value) in (int, float) and low < value <= high
