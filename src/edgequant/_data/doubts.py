"""What binding the data had to guess, said in notes, and the one thing about a model that no export can see."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from edgequant._errors import Error
from edgequant._torch import pytree

from .files.inputs import LABEL_NAMES
from .models import outputs_of
from .tensors import Arguments, tensors_of


def require_stateless(model: nn.Module, example: Arguments, result: Any) -> None:
    """Export takes a plain attribute for a constant. So the example must give the same after another input."""
    with suppress(Exception):  # The model may refuse made-up values.
        outputs_of(model, _each(example, lambda tensor: tensor.flip(-1) / 2 if tensor.is_floating_point() else tensor))
    try:
        again = tensors_of(outputs_of(model, example))
    except Exception:
        again = ()
    first = tensors_of(result)
    if len(first) != len(again) or not all(map(_close, first, again)):
        raise Error(
            f"{type(model).__name__} gives another result for the same input when it has run before, so it keeps a "
            "state in a plain attribute, which a file would lose. Make it a buffer of a fixed shape, with "
            "self.register_buffer(name, zeros) in __init__. Or take it as an argument, return it, and pass state=."
        )


def mixes_rows(model: nn.Module, batch: Arguments) -> bool:
    """Whether the second row's outputs all depend on the first row, as the steps of a sequence do."""
    try:
        both, alone = (tensors_of(outputs_of(model, _each(batch, lambda t, n=n: t[n:2]))) for n in (0, 1))
    except Exception:  # It may be written for one sample at a time.
        return False
    return bool(alone) and not any(map(_ends_with, both, alone))


def key_notes(item: Any, fed: Arguments, parameters: Sequence[str]) -> Iterator[str]:
    """Of the keys of a dict that feed an argument by their place alone, and of those that feed none."""
    if not isinstance(item, dict):
        return
    keys = {id(value): key for key, value in item.items() if key not in LABEL_NAMES and tensors_of(value)}
    placed = [f"{keys[id(arg)]!r} as {name}" for arg, name in zip(fed[0], parameters, strict=False) if id(arg) in keys]
    if len(placed) > 1:
        yield f"The data's keys name no argument of forward, so they were taken in order: {', '.join(placed)}."
    used = set(map(id, tensors_of(fed)))
    if idle := [key for key in keys.values() if not used & set(map(id, tensors_of(item[key])))]:
        yield f"The data's keys {idle} feed no argument of forward, and were passed over."


def scale_notes(given: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> Iterator[str]:
    for tensor, example in zip(given, wanted, strict=True):
        if example.is_floating_point() and not tensor.is_floating_point() and tensor.dtype != torch.bool:
            yield (
                f"The data holds {str(tensor.dtype).removeprefix('torch.')} where the model takes floats, and was not "
                "scaled. If training scaled it, as for 16-bit sound, pass those floats."
            )


def _each(arguments: Arguments, change: Any) -> Arguments:
    return pytree.tree_map_only(torch.Tensor, change, arguments)


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    a, b = (tensor.float().nan_to_num(0, 0, 0) for tensor in (a, b))
    return a.shape == b.shape and bool((a - b).norm() <= 1e-4 * b.norm())


def _ends_with(whole: torch.Tensor, part: torch.Tensor) -> bool:
    return whole.ndim == part.ndim and _close(whole[tuple(slice(-size, None) for size in part.shape)], part)
