"""Which operators an NPU takes, by its target's limits, and the graph cut into what runs where."""

from .legality import check_limits, operator_name, why_on_cpu
from .stages import Stage, partition
