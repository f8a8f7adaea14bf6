"""From the user's model to an FX graph of our own, and the means to edit and run such a graph."""

from .edits import add_constant, constant_value, set_constant
from .execution import run_node, run_stacked
from .export import Captured, capture, flat_copy
from .marks import COMPOSITE, FLOAT, STATE_OUTPUT, WIDE
from .spelling import require_supported

__all__ = [
    "COMPOSITE",
    "FLOAT",
    "STATE_OUTPUT",
    "WIDE",
    "Captured",
    "add_constant",
    "capture",
    "constant_value",
    "flat_copy",
    "require_supported",
    "run_node",
    "run_stacked",
    "set_constant",
]
