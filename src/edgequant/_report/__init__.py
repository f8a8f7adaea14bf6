"""Verification and its presentation."""
