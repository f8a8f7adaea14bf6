"""Accuracy recovery: what is fitted to the calibration data beyond ranges. docs/accuracy.md describes the method."""

from .evidence import Collector, Evidence
from .fit import Fit, nearest
from .recovery import recover
from .thinning import Thinning
