"""The one judge of what an NPU takes. It is given nodes that are one TFLite operator each."""

from edgequant._errors import Error, suggest
from edgequant._ir import Node
from edgequant._ir.kinds import KINDS, kind_of
from edgequant._ops import OPS
from edgequant._targets import Target
from edgequant._targets.schema import NpuLimits

from .measures import MEASURES

_VARIANTS = ("depthwise_conv", "grouped_conv", "resize_bilinear", "resize_nearest")


def operator_name(node: Node) -> str:
    """The node's kind, told apart further where hardware does so."""
    if node.kind == "conv" and node.attrs["groups"] > 1:
        return "depthwise_conv" if node.attrs["groups"] == node.inputs[0].shape[3] else "grouped_conv"
    return f"resize_{node.attrs['mode']}" if node.kind == "resize" else node.kind


def why_on_cpu(node: Node, npu: NpuLimits) -> str | None:
    """The first limit that the node breaks, with the numbers; None if the NPU takes it."""
    name = operator_name(node)
    tensors = (*node.inputs[: 1 if kind_of(node.kind).weighted else None], node.output)
    if any(tensor.dtype == "float32" for tensor in tensors):
        what = "converts to or from float" if kind_of(node.kind).converts else "is in float"
        return f"it {what}, and the NPU computes only in integers"
    if (limits := npu.operators.get(name)) is None:
        return f"the NPU has no {name}"
    types = limits.types or npu.types
    if other := next((tensor for tensor in tensors if tensor.dtype not in types), None):
        return f"it has a tensor of {other.dtype}, and the NPU's {name} takes {_either(types)}"
    if not (npu.takes_scalars or all(tensor.rank or tensor.data is not None for tensor in tensors)):
        return "it has a tensor of no axes, and the NPU needs at least 1"
    for key, most in limits.most.items():
        if (value := _measure(key, node)) is not None and value > most:
            return f"its {MEASURES[key].words} is {_number(value)}, and the limit is {most:,}"
    for key, choices in limits.among.items():
        if (value := _measure(key, node)) is not None and value not in choices:
            return f"its {MEASURES[key].words} is {_number(value)}, and must be {_either(choices)}"
    return None


def _measure(key: str, node: Node) -> float | None:
    try:
        return MEASURES[key].of(node)
    except (KeyError, IndexError, ValueError, AssertionError):
        raise Error(
            f"The target bounds the {key} of {operator_name(node)}, which has none. Remove that limit from its file."
        ) from None


def check_limits(target: Target) -> None:
    """A user's target file may misspell a name."""
    operators = {*KINDS, *OPS, *_VARIANTS}
    for name, limits in target.npu.operators.items() if target.npu else ():
        if name not in operators:
            raise Error(f"Target {target.name}: npu.operators cannot hold {name!r}.{suggest(name, operators)}")
        for key in (*limits.most, *limits.among):
            if key not in MEASURES:
                raise Error(f"Target {target.name}: npu.operators.{name} cannot bound {key!r}.{suggest(key, MEASURES)}")


def _number(value: float) -> str:
    return f"{int(value):,}" if value == int(value) else f"{value:.4g}"


def _either(choices: tuple[object, ...]) -> str:
    *rest, last = (f"{choice:g}" if isinstance(choice, float) else str(choice) for choice in choices or ("nothing",))
    return f"{', '.join(rest)} or {last}" if rest else last
