"""From the user's model to a canonical FX graph, in which every node is an operator that has a record."""

from .canonical import canonicalize, require_supported
from .edits import add_constant, constant_value, set_constant
from .execution import run_node, run_stacked
from .export import Captured, capture, flat_copy
from .marks import COMPOSITE, FLOAT, STATE_OUTPUT, WIDE

__all__ = [
    "COMPOSITE",
    "FLOAT",
    "STATE_OUTPUT",
    "WIDE",
    "Captured",
    "add_constant",
    "canonicalize",
    "capture",
    "constant_value",
    "flat_copy",
    "require_supported",
    "run_node",
    "run_stacked",
    "set_constant",
]
