"""What a core's kernel library registers, and the cases that its kernels get wrong."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from edgequant._errors import Error, suggest
from edgequant._targets import Target, load_target
from edgequant._torch import aten, schema_of


class Fault(StrEnum):
    """The target files say what each is, and which upstream file shows it."""

    GROUPED_CONV = auto()
    CONV_GAIN = auto()
    CONV_WEIGHT_OFFSET = auto()
    PLAIN_MATMUL = auto()
    WIDE_MATMUL = auto()
    NEGATIVE_AXES = auto()
    LONG_CAT = auto()
    DEEP_BMM = auto()
    INTEGER_ADD = auto()
    INT32_INDICES = auto()


# What a program calls for each ATen operator that we write. ExecuTorch makes copies of views.
_CALLED = {
    aten.reshape.default: "view_copy.out",
    aten.permute.default: "permute_copy.out",
    aten.expand.default: "expand_copy.out",
    aten.slice.Tensor: "slice_copy.Tensor_out",
    aten.select.int: "select_copy.int_out",
    aten.div.Tensor_mode: "div.out_mode",
    aten.where.self: "where.self_out",
    aten.sum.dim_IntList: "sum.IntList_out",
    aten.mean.dim: "mean.out",
    aten.mean.default: "mean.dtype_out",
    **{getattr(aten, name).Tensor: f"{name}.out" for name in ("add", "sub", "mul", "div")},
}


@dataclass(frozen=True)
class Library:
    target: str
    operators: frozenset[str]
    faults: frozenset[Fault]

    @classmethod
    def of(cls, target: Target) -> "Library":
        """A target file that names no library has the generic one."""
        given = target.library or load_target("cadence").library
        assert given
        for name in set(given.faults) - set(Fault):
            raise Error(f"Target {target.name}: library.faults cannot hold {name!r}.{suggest(name, map(str, Fault))}")
        names = (name.removeprefix("aten::") for name in (*given.operators, *given.also))
        return cls(target.name, frozenset(names), frozenset(map(Fault, given.faults)))

    def has(self, operator: Any) -> bool:
        """Whether it registers what a program calls for this overload."""
        if (schema := schema_of(operator)) is None:
            return False
        overload = f"{schema.overload_name}_out".removeprefix("_")
        return _CALLED.get(operator, f"{schema.name.removeprefix('aten::')}.{overload}") in self.operators

    def first(self, *operators: Any) -> Any:
        """The first of them that it has, or None."""
        return next(filter(self.has, operators), None)
