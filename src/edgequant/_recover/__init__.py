"""Accuracy recovery: what is fitted to the calibration data beyond ranges. docs/accuracy.md describes the method."""

from .evidence import Collector, Evidence
from .recovery import Fit, nearest, recover
