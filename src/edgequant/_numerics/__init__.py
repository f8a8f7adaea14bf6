"""Quantization parameters, fixed-point multipliers and lookup tables."""

from .fixed_point import fixed_point
from .qparams import ChannelQParams, QParams, integer_range, qparams_for_range
from .tables import lookup_table

__all__ = ["ChannelQParams", "QParams", "fixed_point", "integer_range", "lookup_table", "qparams_for_range"]
