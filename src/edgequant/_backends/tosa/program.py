"""A list of TOSA operators in the making. Each is checked against the specification as it is added."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgequant._errors import Error
from edgequant._ir import Origin, Tensor
from edgequant._targets.tosa_spec import TosaSpecification

# The limit of level 8k, and at any level of Arm's reference model.
MAX_RANK = 6

_STORAGE = {"int4": "int8", "int48": "int64", "shape": "int64"}
_TYPES = {"bool", "uint8", "int8", "int16", "int32", "float32", *_STORAGE}
_INTEGERS_IN_EVERY_PROFILE = {"CAST", "ADD", "SUB", "MUL"}
_INT16_IS_AN_EXTENSION = {
    *("CONV2D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D", "MATMUL", "AVG_POOL2D", "MAX_POOL2D"),
    *("ARGMAX", "CLAMP", "CONCAT", "RESIZE", "TABLE"),
}
_ABSENT_FROM_U55 = {
    *("EQUAL", "GREATER", "GREATER_EQUAL", "SELECT", "GATHER"),
    *("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT"),
}


@dataclass(frozen=True, eq=False)
class Value:
    """A TOSA tensor, or a constant if it has `data`. Beside NumPy's types there are int4, int48 and shape."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    data: np.ndarray | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Operator:
    """`attrs` has the serializer's names; a string stands for the member of an enumeration."""

    name: str
    inputs: tuple[Value, ...]
    output: Value
    attrs: dict[str, Any]


class Program:
    def __init__(self, spec: TosaSpecification) -> None:
        self.spec = spec
        self.operators: list[Operator] = []
        self.values: dict[Tensor, Value] = {}
        # What is being written, for the names of new values and for errors.
        self.name, self.subject, self.origin = "", "an input", Origin()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Value] = {}

    def __getitem__(self, tensor: Tensor) -> Value:
        return self.values[tensor] if tensor.data is None else self.constant(tensor.data, tensor.dtype)

    def refuse(self, cause: str, advice: str) -> Error:
        return Error(f"{self.origin}: {self.subject} cannot be written as {self.spec}: {cause}. {advice}")

    def value(self, shape: Sequence[int], dtype: str, data: np.ndarray | None = None) -> Value:
        if dtype not in _TYPES:
            raise self.refuse(f"TOSA has no {dtype}", "Use float32 or int32 there.")
        if len(shape) > MAX_RANK:
            raise self.refuse(f"it has {len(shape)} axes, and the limit is {MAX_RANK}", "Merge neighbouring axes.")
        if dtype != "shape" and 0 in shape:
            raise self.refuse("it has an empty tensor", "Remove that from the model.")
        if self.spec.level and math.prod(shape) * np.dtype(_STORAGE.get(dtype, dtype)).itemsize >= 1 << 31:
            raise self.refuse(f"a tensor of shape {list(shape)} takes 2 GiB or more", "Use a smaller input.")
        return Value(self.name if data is None else f"{self.name}.constant", tuple(map(int, shape)), dtype, data)

    def constant(self, data: ArrayLike, dtype: str) -> Value:
        """Equal constants are stored once."""
        array = np.asarray(data).astype(_STORAGE.get(dtype, dtype), order="C", copy=False)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.value(array.shape, dtype, array)
        return self._constants[key]

    def add(
        self, name: str, inputs: Sequence[Value], shape: Sequence[int] | None = None, dtype: str = "", **attrs: Any
    ) -> Value:
        """Unless they are given, the result has the shape and type of the first input."""
        output = self.value(inputs[0].shape if shape is None else shape, dtype or inputs[0].dtype)
        self._check(name, output.dtype if name == "SELECT" else inputs[0].dtype, output.dtype)
        self.operators.append(Operator(name, tuple(inputs), output, attrs))
        return output

    def binary(self, name: str, a: Value, b: Value | ArrayLike, dtype: str = "", **attrs: Any) -> Value:
        """An elementwise operator that broadcasts. `b` may be plain numbers."""
        b = self.operand(b, a)
        return self.add(name, [a, b], np.broadcast_shapes(a.shape, b.shape), dtype, **attrs)

    def multiply(self, a: Value, b: Value | ArrayLike, shift: int = 0) -> Value:
        """For int32, the 64-bit product is shifted right with rounding."""
        b = self.operand(b, a)
        dtype = "float32" if a.dtype == "float32" else "int32"
        return self.add("MUL", [a, b, self.constant([shift], "int8")], np.broadcast_shapes(a.shape, b.shape), dtype)

    def operand(self, numbers: Value | ArrayLike, beside: Value) -> Value:
        """Numbers as a constant with the type and rank of `beside`."""
        if isinstance(numbers, Value):
            return numbers
        array = np.asarray(numbers)
        return self.constant(array.reshape((1,) * (beside.rank - array.ndim) + array.shape), beside.dtype)

    def reduce(self, name: str, x: Value, axis: int) -> Value:
        return self.add(name, [x], (*x.shape[:axis], 1, *x.shape[axis + 1 :]), axis=axis)

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        shape = np.broadcast_shapes(condition.shape, yes.shape, no.shape)
        return self.add("SELECT", [condition, yes, no], shape, yes.dtype)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.add("CAST", [x], dtype=dtype)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if x.shape == tuple(shape):
            return x
        if x.data is not None:
            return self.constant(x.data.reshape(shape), x.dtype)
        return self.add("RESHAPE", [x, self.constant(shape, "shape")], shape)

    def _check(self, name: str, source: str, result: str) -> None:
        profiles, extensions = self.spec.profiles, self.spec.extensions
        if "float32" in (source, result) and "FP" not in profiles:
            raise self.refuse("it works in float", "Quantize it, with integer inputs and outputs, or add +FP.")
        if "int" in source and name not in _INTEGERS_IN_EVERY_PROFILE and "INT" not in profiles:
            raise self.refuse("it works in integers", "Add +INT to the specification.")
        if source == "int16" and name in _INT16_IS_AN_EXTENSION and "int16" not in extensions:
            raise self.refuse("its activations have 16 bits", "Use a8w8 there, or add +int16 to the specification.")
        if "u55" in extensions and (name in _ABSENT_FROM_U55 or (name, source) == ("MATMUL", "int16")):
            raise self.refuse(f"Ethos-U55 and U65 have no {name} for {source}", "Leave out +u55, or change the model.")
