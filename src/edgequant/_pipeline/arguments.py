"""Checks of single arguments, whether from a call or from a recipe."""

from collections.abc import Mapping, Sequence

import torch

from edgequant._errors import Error, suggest
from edgequant._quantize.selection import Selection
from edgequant._targets import Precision, Target


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise Error(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.{suggest(str(value), choices)}")
    return value


def usable_device(device: str | torch.device) -> torch.device:
    try:
        chosen = torch.device(device)
        float(torch.zeros(1, device=chosen))
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise Error(f"device={device!r} cannot be used here ({str(error).splitlines()[0]}). Use 'cpu'.") from error
    return chosen


def whole_number(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise Error(f"{name} must be a whole number of at least {least}, not {value!r}.")


def selection_for(
    target: Target, precision: str, overrides: Mapping | None, group_size: int | None = None, *, lenient: bool = False
) -> Selection:
    """If `lenient`, a group size may be for precisions that are chosen later."""
    size = 32 if group_size is None else group_size
    whole_number("group_size", size, 32)
    if size % 32:
        raise Error(f"group_size must be a multiple of 32, not {size}.")
    selection = Selection.parse(Precision.parse(precision, size), overrides, size)
    for each in selection.precisions():
        target.require(each)
    if group_size is not None and not lenient and not any(each.group_size for each in selection.precisions()):
        raise Error("group_size applies only to the precision '8da4w', which nothing here has.")
    return selection
