"""TOSA: a writer from the integer graph, and Arm's reference model to run what it writes."""

from .reference import open_reference
from .writer import write

__all__ = ["open_reference", "write"]
