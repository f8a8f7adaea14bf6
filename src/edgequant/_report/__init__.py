"""Frozen findings, and their text, JSON and HTML. It needs no torch."""

from .report import (
    Check,
    Core,
    CpuOperator,
    Goal,
    Layer,
    LayerCost,
    Npu,
    OutputQuality,
    Placement,
    Port,
    Report,
    State,
    Tried,
)

__all__ = [
    "Check",
    "Core",
    "CpuOperator",
    "Goal",
    "Layer",
    "LayerCost",
    "Npu",
    "OutputQuality",
    "Placement",
    "Port",
    "Report",
    "State",
    "Tried",
]
