"""Operators to bytes, through Arm's serializer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgequant._errors import Error, needs_extra

from .program import Operator, Program, Value
from .server import UNSIGNED_SUFFIX

# TOSA's integers have no sign of their own: RESCALE says how to read them, and a tensor's name tells the runner.
_TYPE_NAMES = {"float32": "FP32", "uint8": "INT8"}
_ENUMERATIONS = {"acc_type": "DType", "mode": "ResizeMode", "rounding_mode": "RoundingMode"}
_TAKE_NAN_MODE = {"ARGMAX", "MAX_POOL2D", "CLAMP", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN"}

Ports = Sequence[tuple[str, Value]]


def serialize(program: Program, inputs: Ports, outputs: Ports) -> bytes:
    with needs_extra("arm", "Writing TOSA"):
        import tosa_serializer as ts

    def type_of(value: Value) -> Any:
        return getattr(ts.DType, _TYPE_NAMES.get(value.dtype, value.dtype.upper()))

    constants = dict.fromkeys(x for operator in program.operators for x in operator.inputs if x.data is not None)
    if sum(x.data.nbytes for x in constants if x.data is not None) >= 1 << 31:
        raise Error("The model's constants take 2 GiB or more, which a TOSA file cannot hold. Use a smaller model.")
    results = [operator.output for operator in program.operators]
    names = _unique_names([*inputs, *outputs, *((value.name, value) for value in (*results, *constants))])

    major, minor = program.spec.version
    # Every version after 1.0 is a draft so far.
    file = ts.TosaSerializer(targetMajor=major, targetMinor=minor, targetDraft=(major, minor) > (1, 0))
    block = file.currRegion.currBasicBlock
    for value in (*(value for _, value in inputs), *results):
        block.addTensor(names[value], value.shape, type_of(value))
    for value in constants:
        data = np.ravel(np.asarray(value.data))
        file.addConst(value.shape, type_of(value), data.view("int8") if value.dtype == "uint8" else data, names[value])
    for operator in program.operators:
        operands = [names[x] for x in operator.inputs]
        file.addOperator(getattr(ts.Op, operator.name), operands, [names[operator.output]], _attribute(ts, operator))
    for _, value in inputs:
        block.addInput(names[value])
    for _, value in outputs:
        block.addOutput(names[value])
    return bytes(file.serialize())


def _attribute(ts: Any, operator: Operator) -> Any:
    """The serializer takes attributes by position, so `attrs` is in the order of TOSA's schema."""
    arguments = [
        getattr(getattr(ts, _ENUMERATIONS[name]), value) if name in _ENUMERATIONS else value
        for name, value in operator.attrs.items()
    ]
    if operator.name in _TAKE_NAN_MODE:
        arguments.append(ts.NanPropagationMode.PROPAGATE)
    attribute = ts.TosaSerializerAttribute()
    attribute.setAttribute(getattr(ts.Op, operator.name), *arguments)
    return attribute


def _unique_names(wishes: Ports) -> dict[Value, str]:
    """A value's first wish counts, with a number after it if an earlier value has that name."""
    names: dict[Value, str] = {}
    repeats: dict[str, int] = {}
    for wish, value in wishes:
        if value not in names:
            name = wish = wish or "tensor"
            while name in repeats:
                repeats[wish] += 1
                name = f"{wish}#{repeats[wish]}"
            repeats[name] = 0
            names[value] = name + UNSIGNED_SUFFIX if value.dtype == "uint8" else name
    return names
