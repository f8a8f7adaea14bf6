"""Cadence's operators in an ExecuTorch program."""
