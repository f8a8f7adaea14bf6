"""Verification and its presentation. Only `verification` needs torch, so that a saved report opens without it."""

from .report import Check, CpuOperator, Goal, Layer, LayerCost, Npu, OutputQuality, Placement, Port, Report

__all__ = ["Check", "CpuOperator", "Goal", "Layer", "LayerCost", "Npu", "OutputQuality", "Placement", "Port", "Report"]
