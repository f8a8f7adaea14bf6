"""Checks that scales and zero points are ones that a runtime can use."""

import torch

from edgequant._errors import Error

_ZERO_POINT_RANGES = {
    torch.int8: (-128, 127),
    torch.qint8: (-128, 127),
    torch.uint8: (0, 255),
    torch.quint8: (0, 255),
    torch.int16: (-32768, 32767),
    torch.int32: (0, 0),  # Biases, which runtimes add to the accumulator as they are.
    torch.qint32: (0, 0),
}


class InvalidValue(Error, ValueError):
    """An Error that code written for ExecuTorch catches too."""


def validate_quant_scales(scales: float | torch.Tensor) -> None:
    """Raise a ValueError unless each scale is finite, normal and positive, in its own type and as a file's float32."""
    values = _as_tensor(scales)
    smallest = torch.finfo(torch.float32).smallest_normal
    if values.is_floating_point():
        smallest = max(smallest, torch.finfo(values.dtype).smallest_normal)
    stored = values.float()
    if found := _first_failure(values, stored.isfinite() & (stored >= smallest)):
        raise InvalidValue(
            f"Scales must be finite and normal, and above zero, but there is a scale of {found}. "
            "Look for NaN, infinite or all-zero values in the weights and the calibration data."
        )


def validate_quant_zeropoints(zp: float | torch.Tensor, dtype: torch.dtype, is_4bit: bool = False) -> None:
    """Raise a ValueError unless each zero point is an integer that `dtype` allows. 4-bit ones are unsigned: 0 to 15."""
    if dtype not in _ZERO_POINT_RANGES:
        raise InvalidValue(f"Unsupported dtype {dtype} for a zero point. Use int8, uint8, int16 or int32.")
    low, high = _ZERO_POINT_RANGES[dtype]
    if is_4bit:
        low, high = 0, min(high, 15)
    values = _as_tensor(zp)
    wide = values.double()  # Compared in a narrow type, the bounds would wrap.
    if found := _first_failure(values, (wide >= low) & (wide <= high) & (wide == wide.round())):
        kind = f"4-bit {dtype}" if is_4bit else dtype
        raise InvalidValue(f"There is an invalid zeropoint {found}. For {kind}, use an integer in [{low}, {high}].")


def _as_tensor(values: float | torch.Tensor) -> torch.Tensor:
    # A Python float stays a double, so that a message shows the number that was given.
    return torch.atleast_1d(torch.as_tensor(values, dtype=torch.float64 if isinstance(values, float) else None))


def _first_failure(values: torch.Tensor, valid: torch.Tensor) -> str | None:
    if valid.all():
        return None
    index = tuple((~valid).nonzero()[0].tolist())
    return f"{values[index].item()} at index: {index}"
