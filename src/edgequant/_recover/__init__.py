"""Accuracy recovery: what is fitted to the calibration data beyond ranges."""
