"""What each target requires, as data: one TOML file a target, read into a frozen schema."""

from .files import builtin_targets, load_target
from .precision import Precision
from .schema import Target, Vela

__all__ = ["Precision", "Target", "Vela", "builtin_targets", "load_target"]
