"""What the rest of the project knows about an operator."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from torch import fx

from .nodes import arguments

Attrs = dict[str, Any]
Reader = Callable[..., Attrs]


class Unsupported(Exception):
    """This use of an operator cannot be lowered. The message says what about it."""


class Range(Enum):
    """Where the quantization parameters of a result come from, unless the target says otherwise."""

    OWN = auto()
    SHARED = auto()  # The same as its inputs'.


class Layout(Enum):
    """Which orders of its axes an operator can run in."""

    ANY = auto()
    CHANNELS_LAST = auto()
    LAST_AXIS = auto()  # The axis that it works along is stored last.
    MATRIX = auto()  # The last two axes stay last.
    RESHAPE = auto()
    TRANSPOSE = auto()


@dataclass(frozen=True)
class Op:
    name: str
    range: Range = Range.OWN
    layout: Layout = Layout.ANY
    commutes: bool = False  # A positive scale on each channel passes through it.
    monotone: bool = False  # Clamping its inputs is the same as clamping its result.
    flat_beyond: tuple[float, float] | None = None  # Inputs outside these bounds give what the bounds give.
    operands: int | None = None  # Only so many of its tensors are quantized, if not all.
    kind: str = ""  # Its kind in the integer graph, if that is not its name.

    def spelled(
        self, *overloads: Any, when: Callable[[fx.Node], bool] | None = None, roles: "Roles | None" = None
    ) -> Callable[[Reader], Reader]:
        """Register a reader, which takes the node and its ATen arguments and gives the attributes."""

        def register(reader: Reader) -> Reader:
            OPS[self.name] = self
            for overload in overloads:
                _SPELLINGS[overload].append(_Spelling(self, reader, when, roles))
            return reader

        return register

    def plainly(self, *overloads: Any) -> "Op":
        """Register spellings that have no attributes."""
        self.spelled(*overloads)(lambda *_: {})
        return self


@dataclass(frozen=True)
class Roles:
    """The positions of a weighted operator's arguments, and the output channel's axis in its weight."""

    input: int = 0
    weight: int = 1
    bias: int | None = 2
    channel_axis: int = 0


@dataclass(frozen=True)
class _Spelling:
    op: Op
    reader: Reader
    when: Callable[[fx.Node], bool] | None
    roles: Roles | None


@dataclass(eq=False)
class Call:
    """One use of an operator. `inputs` are its tensor operands, other than a weight and a bias."""

    node: fx.Node
    op: Op
    reader: Reader = lambda *_: {}
    roles: Roles | None = None
    inputs: tuple[fx.Node, ...] = field(init=False)
    weight: fx.Node | None = field(init=False, default=None)
    bias: fx.Node | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        given = arguments(self.node)
        if roles := self.roles:
            self.inputs, self.weight = (given[roles.input],), given[roles.weight]
            self.bias = None if roles.bias is None else given[roles.bias]
        else:
            operands: list[fx.Node] = []
            fx.map_arg(given, operands.append)
            self.inputs = tuple(x for x in operands if hasattr(x.meta.get("val"), "shape"))[: self.op.operands]

    @cached_property
    def attrs(self) -> Attrs:
        """The attributes, as the integer graph names them. Needs static shapes, and may raise Unsupported."""
        return self.reader(self.node, *arguments(self.node))


OPS: dict[str, Op] = {}
_SPELLINGS: dict[Any, list[_Spelling]] = defaultdict(list)


def read(node: fx.Node) -> Call | None:
    """The node as a known operator, or None."""
    for spelling in _SPELLINGS.get(node.target, ()) if node.op == "call_function" else ():
        if spelling.when is None or spelling.when(node):
            return Call(node, spelling.op, spelling.reader, spelling.roles)
    return None
