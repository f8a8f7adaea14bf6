"""What was measured on a build's files, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from edgequant._targets.typed import typed


@dataclass(frozen=True)
class OutputQuality:
    """One output of the file against the float model's. Agreement is None for an output that is not scores."""

    name: str
    sqnr_db: float
    top1_agreement: float | None = None


@dataclass(frozen=True)
class Check:
    """A file against the simulation in one runtime, operator by operator on identical inputs."""

    file: str
    runtime: str
    tensors: int
    worst_steps: int


@dataclass(frozen=True)
class CpuOperator:
    operator: str
    module: str
    reason: str


@dataclass(frozen=True)
class Placement:
    """Where one operator runs. On the CPU, `reason` gives the limit that it broke."""

    module: str
    operator: str
    place: str
    reason: str = ""


@dataclass(frozen=True)
class LayerCost:
    """What one module's own operators take, as the NPU's compiler estimates it."""

    module: str
    cycles: int
    flash_bytes: int = 0
    sram_bytes: int = 0  # The most that is in use while they run.


@dataclass(frozen=True)
class Npu:
    """Vela's estimates. Nothing here was measured on hardware, and operators on the CPU count no cycles."""

    accelerator: str
    system_config: str
    memory_mode: str
    cycles: int
    milliseconds: float
    sram_kib: float
    flash_kib: float
    delegates: int
    cpu_operators: tuple[CpuOperator, ...] = ()


@dataclass(frozen=True)
class Report:
    """Saved reports must keep opening, so a new field needs a default."""

    target: str
    precision: str
    effort: str | None = None  # None for a graph that came already quantized.
    measured_in: str | None = None  # The runtime that `outputs` were measured in; None if none was run.
    measured_on: str = ""  # Which samples, in words.
    outputs: tuple[OutputQuality, ...] = ()
    checks: tuple[Check, ...] = ()
    file_bytes: Mapping[str, int] = field(default_factory=dict)
    operators: Mapping[str, int] = field(default_factory=dict)
    float_operators: tuple[str, ...] = ()
    arena_bytes: int | None = None
    npu: Npu | None = None
    placement: tuple[Placement, ...] = ()
    layer_costs: tuple[LayerCost, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def sqnr_db(self) -> float | None:
        """Of the worst output."""
        return min((output.sqnr_db for output in self.outputs), default=None)

    @property
    def top1_agreement(self) -> float | None:
        """Of the worst output that holds scores."""
        return min((o.top1_agreement for o in self.outputs if o.top1_agreement is not None), default=None)

    def to_dict(self) -> dict[str, Any]:
        return _plain(self)

    @classmethod
    def from_dict(cls, data: Any) -> "Report":
        return typed(cls, data, "report.json")

    def pages(self) -> dict[str, str]:
        """The files that show the report to a person, by name."""
        return {"report.txt": f"{self}\n"}

    def __str__(self) -> str:
        from .text import as_text

        return as_text(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Report.from_dict, (self.to_dict(),)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {entry.name: _plain(getattr(value, entry.name)) for entry in fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value
