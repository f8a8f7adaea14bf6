"""From the user's model to an FX graph of our own, and the means to edit and run such a graph."""

from .edits import add_constant, constant_value, set_constant
from .execution import run_node, run_stacked
from .export import Captured, capture, flat_copy
from .marks import FLOAT, STATE_OUTPUT, WIDE, widen
from .spelling import require_supported
