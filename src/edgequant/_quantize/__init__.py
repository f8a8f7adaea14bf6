"""The Plan, calibration, the PT2E quantizer and the Q/DQ graph."""
