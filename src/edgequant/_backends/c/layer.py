"""One node as a C function, with what the memory plan needs to know of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from edgequant._ir import Node, Tensor

NAME = "@"  # Stands for the function's name in its text, so that equal functions can be written once.


def c_type(dtype: Any) -> str:
    return {"bool": "uint8_t", "float32": "float"}.get(str(dtype), f"{dtype}_t")


def c_float(value: float) -> str:
    largest = np.finfo(np.float32).max
    return f"{np.clip(value, -largest, largest):.8e}f"


TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters |= {"c_type": c_type, "c_float": c_float}
TEMPLATES.globals["NAME"] = NAME


def code(template: str, macro: str, /, *arguments: Any, **fields: Any) -> str:
    """The text that a macro of a template gives."""
    return str(getattr(TEMPLATES.get_template(f"{template}.c.j2").module, macro)(*arguments, **fields)).strip()


@dataclass(frozen=True)
class Rows:
    """Row r of the result reads the input's rows from first[r] up to end[r]."""

    first: np.ndarray
    end: np.ndarray
    span: int


@dataclass(frozen=True, eq=False)
class Layer:
    """The function takes the result `y`, then `operands` by their names, then `scratch` if it has any."""

    node: Node
    body: str
    operands: Mapping[str, Tensor | np.ndarray]
    kernels: tuple[str, ...] = ()  # The files that it calls into, each after those that it needs.
    helper: str = ""  # A kernel that is specialized for it.
    scratch_bytes: int = 0
    # The result may overlap these inputs, if it starts at least so many bytes before them.
    leads: Mapping[Tensor, int] = field(default_factory=dict)
    rows: Rows | None = None  # Of a kernel that moves over its first operand.

    @property
    def inputs(self) -> list[Tensor]:
        """Those that are in the arena."""
        return [x for x in self.operands.values() if isinstance(x, Tensor) and x.data is None]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
