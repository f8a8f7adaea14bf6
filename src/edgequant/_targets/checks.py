"""Checks of a target's values, beyond their types."""

from collections.abc import Collection, Iterable

from edgequant._errors import Error, suggest
from edgequant._numerics import integer_range
from edgequant._ops import OPS

from .precision import Precision
from .schema import Target


def check_names(target: Target, file: str) -> None:
    """Formats, decompositions and rewrites are checked by the layers that define them."""

    def known(field: str, names: Iterable[str], choices: Collection[str]) -> None:
        for name in names:
            if name not in choices:
                raise Error(f"{file}: {field} cannot hold {name!r}.{suggest(name, choices)}")

    for field in ("fusions", "fixed", "shared_range", "per_tensor_weights", "int8_only"):
        known(field, getattr(target, field), OPS)
    known("symmetric_inputs", target.symmetric_inputs, [name + which for name in OPS for which in ("", ":0", ":1")])
    activations = [name for name, op in OPS.items() if op.clamps or op.flat_beyond]
    known("fusions", (name for names in target.fusions.values() for name in names), activations)
    kernels = [name + dtype for name in OPS for dtype in ("", ":int8", ":int16")]
    known("lacks", target.lacks, [*kernels, "cast:uint8", "mirror_pad:int16", "select:int32"])
    for name in target.precisions:
        try:
            Precision.parse(name)
        except Error as error:
            raise Error(f"{file}: {error}") from None
    for operator, by_type in target.fixed.items():
        known(f"fixed.{operator}", by_type, ("int8", "int16"))
        for dtype, (scale, zero_point) in by_type.items():
            low, high = integer_range(dtype)
            if not (1e-30 < scale < 1e30 and low <= zero_point <= high):
                raise Error(
                    f"{file}: fixed.{operator}.{dtype} must be a positive scale and a zero point within {dtype}."
                )
