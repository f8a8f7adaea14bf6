"""Operators without a record, written in plain PyTorch in terms of those with one."""

from . import (
    arithmetic,
    forms,
    losses,
    normalization,
    ordering,
    products,
    rounding,
    sampling,
    scatters,
    shapes,
    spectra,
    volumes,
    windows,
)  # They register their rules.
from .recurrent import mark_states
from .registry import FORMS, Rule, decomposition_of, is_always_rewritten
from .spectra import touches_complex
