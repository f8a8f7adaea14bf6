"""What the rest of the project knows about an operator."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from torch import fx

from .nodes import arguments, is_constant, shape_of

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
    kind: str = ""  # Its kind in the integer graph, if that is not its name.
    operands: int | None = None  # Only so many of its tensors are quantized, if not all.
    # What it computes.
    signs: tuple[int, ...] = ()  # It sums its operands, element by element, with these signs.
    multiplies: bool = False  # Element by element.
    chooses: bool = False  # Each element is that of one operand, so a constant among them may saturate.
    masks: bool = False  # Its first operand is a mask, which does the choosing.
    clamps: bool = False  # Between the bounds of its `clamp` attribute.
    pads: bool = False  # With its `value` attribute.
    joins: bool = False  # It lays its operands side by side.
    casts: bool = False  # From integers. Bytes that keep their steps as floats have a `grid` attribute.
    moves: bool = False  # Each value of its result is one of its first operand's, whatever those are.
    rearranges: bool = False  # Its result is all of its one operand's values, in other places.
    averages: bool = False  # It sums along its `axes` attribute, with or without dividing.
    divides: bool = False  # By their count.
    whole: bool = False  # It gives whole numbers, which its result's scale must then hold exactly.
    weighs: bool = False  # It turns the scores along its `axis` attribute into weights.
    table: "Roles | None" = None  # It looks up rows of a table, which has these roles where it counts as a weight.
    along: Callable[["Call"], Sequence[int]] = lambda _: ()  # The axes of its operand that it mixes, cuts or extends.
    # What passes through it.
    commutes: bool = False  # A positive scale on each channel of its first operand.
    monotone: bool = False  # A clamp: that of its inputs is the same as that of its result.
    flat_beyond: tuple[float, float] | None = None  # Inputs outside these bounds give what the bounds give.
    ignores: tuple[int, float] | None = None  # Values on one side (-1 is below) that lie so far beyond the others.
    # What quantizing it takes.
    heavy: bool = False  # Its integer kernel is worth a conversion from float and back.
    dynamic: bool = False  # It has a form with an integer weight and no fixed range for its input.
    rescales: Callable[[Sequence[float]], float] | None = None  # From its operands' scales, that of its own sums.
    reads_extremes: bool = False  # Its result hangs on the rare values that a range would give up.
    slack: float = 0.0  # Its integer form takes several operators, and is within this share of its result.
    decides: bool = False  # One close call can make all of its error.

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
        if not self.is_stored:
            raise Unsupported("its weight or bias depends on the input")
        return self.reader(self.node, *arguments(self.node))

    @property
    def is_stored(self) -> bool:
        """Whether no weight or bias of it depends on the input."""
        return all(map(is_constant, filter(None, (self.weight, self.bias))))

    @property
    def brings_values(self) -> bool:
        """Whether it pads with anything but zeros."""
        return self.op.pads and self.attrs["value"] != 0


class Weighted(Call):
    """A call that has a weight."""

    weight: fx.Node
    roles: Roles

    @property
    def axis(self) -> int:
        """Of the channels in its input and its result, counted from the end."""
        return 1 - len(shape_of(self.weight))

    @property
    def groups(self) -> int:
        return self.attrs.get("groups", 1)


OPS: dict[str, Op] = {}
_SPELLINGS: dict[Any, list[_Spelling]] = defaultdict(list)


def read(node: fx.Node) -> Call | None:
    """The node as a known operator, or None."""
    for spelling in _SPELLINGS.get(node.target, ()) if node.op == "call_function" else ():
        if spelling.when is None or spelling.when(node):
            return (Weighted if spelling.roles else Call)(node, spelling.op, spelling.reader, spelling.roles)
    return None


def maker_of(node: fx.Node) -> Call | None:
    """The call that computed the node's values, wherever they have been put since."""
    call = read(node)
    return maker_of(call.inputs[0]) if call and call.op.rearranges else call
