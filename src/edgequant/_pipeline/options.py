"""Checks of the arguments, made before any work."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from edgequant._errors import Error, suggest
from edgequant._quantize.selection import Selection
from edgequant._targets import Precision, Target, load_target

_ARENA_FLAG = "--arena-cache-size"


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


def target_with(
    target: str | os.PathLike[str],
    system_config: str | None = None,
    memory_mode: str | None = None,
    vela_config: str | os.PathLike[str] | None = None,
    vela_flags: Sequence[str] | None = None,
) -> Target:
    """The target, with the user's settings for Vela in place of its own."""
    chosen = load_target(target)
    if isinstance(vela_flags, str):
        raise Error(f"vela_flags must be a list of words, such as {vela_flags.split()!r}, not one string.")
    settings: dict[str, Any] = {
        "system_config": system_config,
        "memory_mode": memory_mode,
        "config_file": None if vela_config is None else os.fspath(vela_config),
        "flags": None if vela_flags is None else tuple(vela_flags),
    }
    if not (settings := {name: value for name, value in settings.items() if value is not None}):
        return chosen
    if chosen.vela is None:
        raise Error(
            f"Target {chosen.name} does not use Vela, so its settings ({', '.join(settings)}) would do nothing."
        )
    return replace(chosen, vela=replace(chosen.vela, **settings))


def arena_cache_of(target: Target) -> int | None:
    """The bytes of SRAM that Vela is told to plan for, if it is told."""
    found = re.search(rf"{_ARENA_FLAG}[= ](\d+)", " ".join(target.vela.flags)) if target.vela else None
    return int(found[1]) if found else None


def with_arena_cache(target: Target, size: int) -> Target:
    """Vela spends all the SRAM that it is given on speed. A size that the user gave it stands."""
    if target.vela is None or arena_cache_of(target) is not None:
        return target
    return replace(target, vela=replace(target.vela, flags=(*target.vela.flags, f"{_ARENA_FLAG}={size}")))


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


def interface_for(selection: Selection, io: str | None, layout: str) -> str:
    """The type of the inputs and outputs, which the selection is told of."""
    is_dynamic = selection.default is not None and selection.default.dynamic
    io = one_of("io", ("float" if is_dynamic else "integer") if io is None else io, ("integer", "uint8", "float"))
    one_of("layout", layout, ("auto", "model"))
    if is_dynamic and io != "float":
        raise Error(f"Precision {selection.default} keeps activations in float, so io must be 'float', not {io!r}.")
    if io == "float":
        selection.io = None
    return io
