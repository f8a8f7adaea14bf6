"""What was measured on a build's files, as plain data."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_jsonable_python

from edgequant._targets.typed import typed


@dataclass(frozen=True)
class SliceQuality:
    """A part of an output whose values are far smaller than the rest's. `where` is an index, such as [:, 4:84]."""

    where: str
    sqnr_db: float
    times_smaller: float


@dataclass(frozen=True)
class OutputQuality:
    """One output of the file against the float model's. Agreement is None for an output that is not class scores.

    The intervals are for other data of the same kind, at 95%. docs/report.md says how each figure is taken.
    """

    name: str
    sqnr_db: float
    top1_agreement: float | None = None
    drowned: SliceQuality | None = None
    sqnr_interval: tuple[float, float] | None = None
    agreement_interval: tuple[float, float] | None = None
    typical_db: float | None = None  # Of the median sample.
    varying_db: float | None = None  # Of what is left without the mean over the samples.
    with_rare_db: float | None = None  # With the samples that a long tail may bring.
    is_constant: bool = False  # In the float model.
    over_time_db: tuple[float, ...] = ()  # For a model with state: in each quarter of the streams.
    perplexity: float | None = None  # For a decoder, whose agreement is that of the next token.
    float_perplexity: float | None = None

    @property
    def grows_worse(self) -> bool:
        """Whether the error rises from each quarter to the next, and at least doubles in all."""
        falls = [before - after for before, after in itertools.pairwise(self.over_time_db)]
        return sum(falls) >= 6 and min(falls) > 0


@dataclass(frozen=True)
class State:
    """An input, and the output that feeds it. One that `accumulates` is computed from its own last value."""

    input: str
    output: str
    dtype: str
    accumulates: bool


@dataclass(frozen=True)
class Check:
    """A file against the simulation in one runtime, operator by operator on identical inputs.

    With `sqnr_db`, only the outputs were compared; if they are float, there are no steps.
    """

    file: str
    runtime: str
    tensors: int
    worst_steps: int | None
    sqnr_db: float | None = None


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
    """What one module's own operators take, as the NPU's compiler estimates it. On a `Core`, instructions."""

    module: str
    cycles: int
    sram_bytes: int = 0  # The most that is in use while they run.


@dataclass(frozen=True)
class Layer:
    """Those of a module's own operators that have one precision. The errors are shares of the output's, estimated."""

    module: str
    operators: str
    precision: str
    reason: str
    flash_bytes: int = 0  # Estimated from its weights.
    weight_error: float = 0.0
    activation_error: float = 0.0

    @property
    def error(self) -> float:
        return self.weight_error + self.activation_error


@dataclass(frozen=True)
class Port:
    """An input or an output, as the file has it."""

    side: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    permutation: tuple[int, ...]
    scale: float | None = None
    zero_point: int | None = None


@dataclass(frozen=True)
class Goal:
    """One field of a budget, and what the file reached."""

    name: str
    limit: float
    reached: float
    is_floor: bool = False

    @property
    def is_met(self) -> bool:
        return self.reached >= self.limit if self.is_floor else self.reached <= self.limit

    def __str__(self) -> str:
        reached, limit = (f"{round(n, 2 if abs(n) > 10 else 4):,.12g}" for n in (self.reached, self.limit))
        return f"{self.name} {reached}, for at {'least' if self.is_floor else 'most'} {limit}"


@dataclass(frozen=True)
class Tried:
    """A candidate that a budget's search built in full, with its SQNR on the validation samples."""

    means: str
    sqnr_db: float | None
    flash_kib: float | None
    cycles: float | None
    sram_kib: float | None
    is_chosen: bool = False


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
    dram_kib: float = 0.0  # Working memory outside SRAM, which is then only a cache.
    weights_in_sram: bool = False  # Whether `flash_kib` must be in SRAM too, beside `sram_kib`.


@dataclass(frozen=True)
class Core:
    """What plain C took on a core in QEMU, where it gave the host's bits. Instructions are not cycles."""

    name: str
    instructions: int
    stack_bytes: int
    flash_bytes: int  # Code and weights.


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
    undelegated: tuple[str, ...] = ()  # Operators that run outside a program's delegate, each with the reason.
    arena_bytes: int | None = None
    npu: Npu | None = None
    placement: tuple[Placement, ...] = ()
    layer_costs: tuple[LayerCost, ...] = ()
    layers: tuple[Layer, ...] = ()
    interface: tuple[Port, ...] = ()
    goals: tuple[Goal, ...] = ()
    warnings: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    recipe: str | None = None  # The text of recipe.toml.
    core: Core | None = None
    state: tuple[State, ...] = ()
    candidates: tuple[Tried, ...] = ()

    @property
    def sqnr_db(self) -> float | None:
        """Of the worst output."""
        return min((output.sqnr_db for output in self.outputs), default=None)

    @property
    def sqnr_interval(self) -> tuple[float, float] | None:
        """For the worst output on other data of the same kind, at 95%."""
        intervals = [output.sqnr_interval for output in self.outputs if output.sqnr_interval]
        return (min(low for low, _ in intervals), min(high for _, high in intervals)) if intervals else None

    @property
    def top1_agreement(self) -> float | None:
        """Of the worst output that holds scores."""
        return min((o.top1_agreement for o in self.outputs if o.top1_agreement is not None), default=None)

    @property
    def perplexity(self) -> float | None:
        """Of a decoder, through its cache."""
        return self.outputs[0].perplexity if self.outputs else None

    @property
    def ranking(self) -> list[Layer]:
        """The layers by their share of the output error, the largest first. Empty if that was not estimated."""
        return sorted((layer for layer in self.layers if layer.error > 0), key=lambda layer: -layer.error)

    def to_dict(self) -> dict[str, Any]:
        return to_jsonable_python(self)

    @classmethod
    def from_dict(cls, data: Any) -> "Report":
        return typed(cls, data, "report.json", unknown_fields="ignore")

    def pages(self) -> dict[str, str]:
        """The files that show the report to a person, by name."""
        from .page import as_html

        pages = {"report.txt": f"{self}\n", "report.html": as_html(self)}
        return pages | ({"recipe.toml": self.recipe} if self.recipe else {})

    def __str__(self) -> str:
        from .text import as_text

        return as_text(self)
