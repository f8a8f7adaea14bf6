"""The one judge of what an NPU or a kernel takes. It is given nodes that are one TFLite operator each."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from edgequant._errors import Error, suggest
from edgequant._ir import Node
from edgequant._ir.kinds import KINDS, kind_of
from edgequant._ops import OPS
from edgequant._targets import Target
from edgequant._targets.schema import KERNEL_BUILDS, KernelFact, KernelLimit, Kernels, Limits, NpuLimits

from .kernel_measures import KERNEL_MEASURES
from .measures import NPU_MEASURES

MEASURES = NPU_MEASURES | KERNEL_MEASURES
_VARIANTS = ("depthwise_conv", "grouped_conv", "resize_bilinear", "resize_nearest")
_TYPES = ("int8", "int16", "int32", "uint8", "bool", "float32")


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
        return f"it has a tensor of {other.dtype}, and the NPU's {name} takes {either(types)}"
    if not (npu.takes_scalars or all(tensor.rank or tensor.data is not None for tensor in tensors)):
        return "it has a tensor of no axes, and the NPU needs at least 1"
    return _beyond(node, limits)


def broken_limits(node: Node, limits: Mapping[str, KernelLimit]) -> Iterator[tuple[KernelLimit, str]]:
    """Each limit of the node's kernel that it breaks, with the numbers."""
    for limit in (limit for limit in limits.values() if _is_about(limit, node)):
        if reason := _beyond(node, limit) if limit.most or limit.among else f"it is in {node.output.dtype}":
            yield limit, reason


def buffers_of(node: Node, kernels: Kernels, build: str) -> list[tuple[int, bool]]:
    """The bytes of each buffer that the node's kernel takes in one build, and whether it keeps them."""
    return [
        (size.bytes * -(-int(units) // size.multiple) * size.multiple, buffer.kept)
        for buffer in kernels.buffers.values()
        if build in buffer.builds and _is_about(buffer, node)
        for size in [buffer.size]
        if (units := _measure(size.per, node) if size.per else 1)
    ]


def _is_about(fact: KernelFact, node: Node) -> bool:
    return node.output.dtype in fact.types and operator_name(node) in fact.operators


def _beyond(node: Node, limits: Limits | KernelLimit) -> str | None:
    for key, most in limits.most.items():
        if (value := _measure(key, node)) is not None and value > most:
            return f"its {MEASURES[key].words} is {_number(value)}, and the limit is {most:,}"
    for key, choices in limits.among.items():
        if (value := _measure(key, node)) is not None and value not in choices:
            return f"its {MEASURES[key].words} is {_number(value)}, and must be {either(choices)}"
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

    def known(field: str, names: Iterable[str | None], choices: Collection[str], verb: str = "hold") -> None:
        for name in (name for name in names if name is not None and name not in choices):
            raise Error(f"Target {target.name}: {field} cannot {verb} {name!r}.{suggest(name, choices)}")

    operators, kernels = {*KINDS, *OPS, *_VARIANTS}, target.kernels or Kernels()
    for name, limits in target.npu.operators.items() if target.npu else ():
        known("npu.operators", [name], operators)
        known(f"npu.operators.{name}", [*limits.most, *limits.among], MEASURES, "bound")
    for table, facts in vars(kernels).items():
        for name, fact in facts.items():
            field = f"kernels.{table}.{name}"
            known(f"{field}.operators", fact.operators, operators)
            known(f"{field}.types", fact.types, _TYPES)
            if isinstance(fact, KernelLimit):
                known(field, [*fact.most, *fact.among], MEASURES, "bound")
                continue
            known(f"{field}.size.per", [fact.size.per], MEASURES)
            known(f"{field}.builds", fact.builds, KERNEL_BUILDS)
            if fact.size.bytes < 0 or fact.size.multiple < 1:
                raise Error(
                    f"Target {target.name}: {field}.size needs bytes of 0 or more, and a multiple of 1 or more."
                )


def _number(value: float) -> str:
    return f"{int(value):,}" if value == int(value) else f"{value:.4g}"


def either(choices: tuple[object, ...]) -> str:
    *rest, last = (f"{choice:g}" if isinstance(choice, float) else str(choice) for choice in choices or ("nothing",))
    return f"{', '.join(rest)} or {last}" if rest else last
