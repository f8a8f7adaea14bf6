"""TFLite files, for LiteRT, TFLite Micro and the vendor compilers that read them."""

from .legalize import legalize
from .writer import operator_counts, write

__all__ = ["legalize", "operator_counts", "write"]
