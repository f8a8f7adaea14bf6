"""The fields of a target file. docs/targets.md describes them for users."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from edgequant._errors import Error

from .precision import Precision

KERNEL_BUILDS = ("reference", "helium", "dsp", "armclang", "plain")


@dataclass(frozen=True)
class Vela:
    accelerator: str
    system_config: str
    memory_mode: str
    config_file: str | None = None
    flags: tuple[str, ...] = ()
    takes_bool: bool = True  # Whether Vela compiles a file with a boolean input or output for this NPU.

    @property
    def arena_cache_bytes(self) -> int | None:
        """The SRAM that Vela is told to plan for, if it is told."""
        found = re.search(r"--arena-cache-size[= ](\d+)", " ".join(self.flags))
        return int(found[1]) if found else None


@dataclass(frozen=True)
class Limits:
    """When an NPU takes one operator. The keys are the measures in _lower/placement/measures.py."""

    types: tuple[str, ...] | None = None  # If not those of the NPU as a whole.
    most: Mapping[str, int] = field(default_factory=dict)
    among: Mapping[str, tuple[float, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class NpuLimits:
    """An operator that is not listed runs on the CPU."""

    types: tuple[str, ...]
    operators: Mapping[str, Limits]
    takes_scalars: bool = True  # Whether a tensor may have no axes.
    takes_lone_reshapes: bool = True  # Whether a partition may do nothing but reshape.


@dataclass(frozen=True, kw_only=True)
class KernelFact:
    """What an upstream file, `source`, shows of the kernels for some operators and types."""

    operators: tuple[str, ...]
    types: tuple[str, ...]
    source: str


@dataclass(frozen=True, kw_only=True)
class KernelLimit(KernelFact):
    """Beyond the bounds, or always if there are none, the kernel has the `effect`. `form` is a rewrite to avoid it."""

    effect: str
    most: Mapping[str, int] = field(default_factory=dict)
    among: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    form: str | None = None


@dataclass(frozen=True)
class Size:
    """So many bytes for each unit of a measure, which is first rounded up to a multiple."""

    bytes: int = 1
    per: str | None = None
    multiple: int = 1


@dataclass(frozen=True, kw_only=True)
class KernelBuffer(KernelFact):
    """Memory that a kernel takes from the arena: while it runs, or if `kept` for good."""

    size: Size
    builds: tuple[str, ...] = KERNEL_BUILDS
    kept: bool = False


@dataclass(frozen=True)
class Kernels:
    """The kernels that run a TFLite file on the device, which are not the host's. Each entry has a name."""

    limits: Mapping[str, KernelLimit] = field(default_factory=dict)
    slow: Mapping[str, KernelLimit] = field(default_factory=dict)
    buffers: Mapping[str, KernelBuffer] = field(default_factory=dict)


@dataclass(frozen=True)
class PlainC:
    kernels: Literal["portable", "dsp", "helium"]
    core: Literal["cortex-m3", "cortex-m4", "cortex-m55"]  # What QEMU runs it on.


@dataclass(frozen=True)
class Library:
    """A kernel library of ExecuTorch's. A program that calls any other operator does not load."""

    operators: tuple[str, ...]  # As its list names them: "add.out", "cadence::quantized_linear.per_tensor_out".
    also: tuple[str, ...] = ()  # Those that a user's firmware registers besides.
    faults: tuple[str, ...] = ()  # The wrong cases to avoid, by their names in _backends/cadence/library.py.


@dataclass(frozen=True)
class Target:
    name: str
    summary: str
    formats: tuple[str, ...]
    runtime: str | None = None  # What verifies a build and runs it on the host.
    precisions: tuple[str, ...] = ("a8w8",)
    dynamic_shapes: bool = False
    # Before calibration:
    decompose: tuple[str, ...] = ()  # Operators to write in terms of others.
    # In the Plan:
    quantizes: tuple[str, ...] | None = None  # If given, the only operators with integer kernels: the rest stay float.
    keeps_whole: tuple[str, ...] = ()  # Composite operators that it has kernels for.
    fusions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Operator -> the activations that it absorbs.
    fixed: Mapping[str, Mapping[str, tuple[float, int]]] = field(
        default_factory=dict
    )  # Operator -> type -> parameters.
    shared_range: tuple[str, ...] = ()  # Operators whose result keeps its input's parameters, beyond the data movers.
    per_tensor_weights: tuple[str, ...] = ()
    symmetric_inputs: tuple[str, ...] = ()  # As "matmul", or for its second operand alone "matmul:1".
    int8_only: tuple[str, ...] = ()  # Operators that stay at 8 bits inside a 16-bit composite.
    # On the integer graph:
    lacks: tuple[str, ...] = ()  # Kernels that the runtime does not have, as "gelu" or "gelu:int16".
    rewrites: tuple[str, ...] = ()  # The forms that run fastest.
    channel_multiple: int = 4  # Channels are removed so that a width which is a multiple of this stays one.
    sums_in_32_bits: bool = False  # Its 16-bit layers are far faster with an int32 bias, as LiteRT's are.
    tosa: str | None = None
    vela: Vela | None = None
    npu: NpuLimits | None = None
    neutron: str | None = None  # The chip, as NXP's converter names it.
    c: PlainC | None = None
    library: Library | None = None
    kernels: Kernels | None = None
    cpu: str | None = None  # The built-in target whose kernels run what the NPU leaves.

    def require(self, precision: Precision) -> None:
        if str(precision) not in self.precisions:
            raise Error(f"Target {self.name} does not run {precision}. It runs {', '.join(self.precisions)}.")

    def with_sram(self, size: int) -> "Target":
        """Vela spends all the SRAM that it is given on speed. A size that the user gave it stands."""
        if self.vela is None or self.vela.arena_cache_bytes is not None:
            return self
        return replace(self, vela=replace(self.vela, flags=(*self.vela.flags, f"--arena-cache-size={size}")))

    def has_kernel(self, operator: str, dtype: str) -> bool:
        return operator not in self.lacks and f"{operator}:{dtype}" not in self.lacks
