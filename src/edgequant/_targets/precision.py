"""How finely an operator is quantized."""

import re
from dataclasses import dataclass

from edgequant._errors import Error


@dataclass(frozen=True)
class Precision:
    """The fields that default to None are left to the bit widths and the target."""

    activation_bits: int = 8
    weight_bits: int = 8
    dynamic: bool = False  # Activations stay float, and are quantized token by token on their way into a weight.
    group_size: int | None = None
    per_channel: bool | None = None
    activation_range: tuple[int, int] | None = None
    weight_range: tuple[int, int] | None = None

    @classmethod
    def parse(cls, name: "str | Precision", group_size: int = 32) -> "Precision":
        if isinstance(name, Precision):
            return name
        if name == "dynamic":
            return cls(dynamic=True)
        if name == "8da4w":
            return cls(weight_bits=4, dynamic=True, group_size=group_size)
        if isinstance(name, str) and (match := re.fullmatch(r"a(8|16)w([2-8])", name)):
            return cls(int(match[1]), int(match[2]))
        raise Error(
            f"{name!r} is not a precision. Use 'a8w8', 'a16w8', 'a8w4' and so on (8 or 16 activation bits, "
            "2 to 8 weight bits), 'dynamic' or '8da4w'."
        )

    @property
    def activation_limits(self) -> tuple[int, int]:
        return self.activation_range or ((-128, 127) if self.activation_bits == 8 else (-32767, 32767))

    @property
    def weight_limits(self) -> tuple[int, int]:
        top = 2 ** (self.weight_bits - 1) - 1
        return self.weight_range or (-top - (self.group_size is not None), top)

    def __str__(self) -> str:
        if self.dynamic:
            return "dynamic" if self.weight_bits == 8 else f"8da{self.weight_bits}w"
        return f"a{self.activation_bits}w{self.weight_bits}"
