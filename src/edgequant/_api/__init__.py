"""Orchestration, and nothing else."""
