"""TOSA: a writer from the integer graph."""

from .writer import write

__all__ = ["write"]
