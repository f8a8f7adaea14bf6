"""Runs of the model, and how near a file's outputs are to theirs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgequant._build.manifest import PortSpec
from edgequant._ir import Port

_BEST_DB = 200.0  # Stands for no error at all: JSON has no infinity.


@dataclass(frozen=True)
class Run:
    """One call of the model: its inputs, and the outputs that the file should give. A decoder's are not kept."""

    inputs: tuple[np.ndarray, ...]
    outputs: tuple[np.ndarray, ...]
    number: int = 0  # Its place in the calibration data.

    @classmethod
    def of(cls, inputs: Sequence[Any], outputs: Sequence[Any], index: int, number: int = 0) -> "Run":
        """A copy of one among stacked tensors."""
        given, results = (tuple(each[index].cpu().numpy().copy() for each in side) for side in (inputs, outputs))
        return cls(given, results, number)


def sqnr_db(exact: np.ndarray, got: np.ndarray) -> float:
    exact = exact.astype(np.float64)
    return float(decibels(np.square(exact).sum(), np.square(exact - got).sum()))


def decibels(signal: Any, noise: Any) -> np.ndarray:
    """Of powers, or of arrays of them."""
    with np.errstate(all="ignore"):
        ratio = np.nan_to_num(10 * np.log10(np.divide(signal, noise)), nan=-_BEST_DB)
    return np.where(noise == 0, _BEST_DB, ratio.clip(-_BEST_DB, _BEST_DB))


def port_spec(port: Port, example: np.ndarray) -> PortSpec:
    """A tensor that the model itself has as integers is passed through as it is."""
    spec = PortSpec.of(port)
    return spec if example.dtype.kind == "f" else replace(spec, scale=None, zero_point=None)


def encoded(ports: Sequence[PortSpec], run: Run) -> list[np.ndarray]:
    return [port.encode(values) for port, values in zip(ports, run.inputs, strict=True)]
