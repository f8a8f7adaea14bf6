"""Verification and its presentation. Only `verification` needs torch, so that a saved report opens without it."""

from .report import Check, CpuOperator, LayerCost, Npu, OutputQuality, Placement, Report

__all__ = ["Check", "CpuOperator", "LayerCost", "Npu", "OutputQuality", "Placement", "Report"]
