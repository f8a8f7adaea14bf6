"""Which operators an NPU or a kernel takes, by its target's limits, and the graph cut into what runs where."""

from .legality import MEASURES, broken_limits, buffers_of, check_limits, operator_name, why_on_cpu
from .stages import Stage, partition
