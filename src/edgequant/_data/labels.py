"""The right answers that come with the data, as indices of classes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from edgequant._errors import Error, suggest

from .files.inputs import LABEL_NAMES
from .tensors import Arguments, tensors_of


def labels_in(item: Any, fed: Arguments, rows: int) -> list[Any] | None:
    """One for each row, from the first part of an item that the model does not take and that can be labels."""
    used = set(map(id, tensors_of(fed)))
    if isinstance(item, dict):
        parts: Iterable[Any] = (item[key] for key in (*LABEL_NAMES, "y") if key in item)
    else:
        parts = item if isinstance(item, tuple | list) else ()
    for part in parts:
        if not isinstance(part, dict) and not used & set(map(id, tensors_of(part))):
            values = np.asarray(part.cpu() if isinstance(part, torch.Tensor) else part, object)
            if values.size == rows or (values.ndim <= 2 and rows in (1, *values.shape[:1])):
                return list(values.reshape(rows, -1))
    return None


def class_indices(labels: Sequence[Any], classes: Sequence[str] | None, count: int | None) -> tuple[list[int], str]:
    """Each label's index among a model's `count` classes, and a note of how names were numbered."""
    words = [_word(label, count) for label in labels]
    found, note, is_text = sorted(set(words)), "", isinstance(np.ravel(labels[0])[0], str | bytes)
    if classes is not None:
        places = {str(name): index for index, name in enumerate(classes)}
        if count is not None and len(classes) != count:
            raise Error(f"{len(classes)} classes are named, and the model scores {count}. Name each, in its order.")
        places = {str(index): index for index in range(len(classes))} | places
        if unknown := [word for word in found if word not in places]:
            raise Error(f"The label {unknown[0]!r} is not among the classes.{suggest(unknown[0], map(str, classes))}")
    elif all(word.isdecimal() and (count is None or int(word) < count) for word in found):
        places = {word: int(word) for word in found}
        if len(found) == count and list(places.values()) != sorted(places.values()) and is_text:
            note = "Labels that are numbers were taken as the classes' indices. ImageFolder would put 10 before 2."
    elif len(found) == count and is_text:
        places = {word: index for index, word in enumerate(found)}
        note = f"Classes were numbered in the order of their names, as ImageFolder does: {', '.join(found):.100}."
    else:
        raise Error(
            f"The data has {len(found)} different labels, such as {found[-1]!r}, which do not say which of the model's "
            f"{count or 'own'} classes they are. Give indices from 0, or name all the classes in order with --classes "
            "(in Python, classes=)."
        )
    return [places[word] for word in words], note


def _word(label: Any, count: int | None) -> str:
    values = np.ravel(label)
    if values.size > 1:
        is_share = not isinstance(values[0], str | bytes) and values.min() >= 0 and abs(values.sum() - 1) < 0.01
        if not (is_share and values.size == count and np.count_nonzero(values == values.max()) == 1):
            raise Error(f"A label has {values.size} values that do not mark one of the model's classes. Give indices.")
        return str(values.argmax())
    return str(values[0].decode() if isinstance(values[0], bytes) else values[0]).removesuffix(".0")
