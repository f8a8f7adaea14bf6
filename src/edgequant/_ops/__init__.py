"""One record an operator. `read(node)` turns any of its ATen spellings into the same `Call`."""

from . import elementwise, integers, movers, reductions, weighted, windows  # They register their records.
from .nodes import (
    arguments,
    dtype_of,
    example_shape,
    is_complex,
    is_constant,
    is_float,
    module_of,
    module_stack,
    shape_of,
    size_of,
    source_line,
)
from .record import OPS, Call, Layout, Op, Range, Unsupported, Weighted, maker_of, read
