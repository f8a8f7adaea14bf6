"""Operators without a record, written in plain PyTorch in terms of those with one."""

from . import arithmetic, forms, normalization, products, shapes, volumes, windows  # noqa: F401  (they register their rules)
from .recurrent import mark_states
from .registry import FORMS, decomposition_of

__all__ = ["FORMS", "decomposition_of", "mark_states"]
