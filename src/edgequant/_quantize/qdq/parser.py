"""The one place that knows how each quantize and dequantize operator spells its arguments."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torchao.quantization.quant_primitives  # noqa: F401  Registers the affine operators.
from torch import fx

from edgequant._capture import constant_value
from edgequant._numerics import QParams
from edgequant._ops import is_constant
from edgequant._torch import affine_limits, schema_of, unwrapped

from .blocks import Blocks, Shape

Granularity = Literal["tensor", "channel", "group", "token"]

_decomposed, _affine = torch.ops.quantized_decomposed, torch.ops.torchao

_FAMILIES: list[tuple[Any, str, tuple[str, ...], Granularity | None]] = [
    (_decomposed, "_per_tensor", ("default", "tensor", "tensor2"), "tensor"),
    (_decomposed, "_per_channel", ("default",), "channel"),
    (_decomposed, "_per_channel_group", ("default",), "group"),
    (_decomposed, "_per_token", ("default",), "token"),
    (_affine, "_affine", ("default",), None),  # Its block size tells.
]
# Each operator: whether it quantizes, and its granularity.
_OPERATORS: dict[object, tuple[bool, Granularity | None]] = {
    getattr(getattr(space, verb + suffix), overload): (verb == "quantize", granularity)
    for verb in ("quantize", "dequantize")
    for space, suffix, overloads, granularity in _FAMILIES
    for overload in overloads
}
_PACKETS = {op.overloadpacket for op in _OPERATORS}  # type: ignore[attr-defined]

_CHOOSERS = {
    _decomposed.choose_qparams,
    _decomposed.choose_qparams_symmetric,
    _decomposed.choose_qparams_per_token,
    _decomposed.choose_qparams_per_token_asymmetric,
    _affine.choose_qparams_affine,
}


@dataclass(frozen=True)
class QDQ:
    """A quantize or dequantize node, whichever operator spells it."""

    quantizes: bool
    granularity: Granularity
    input: fx.Node
    scale: float | fx.Node
    zero_point: int | fx.Node | None
    qmin: int  # The `tensor2` overloads alone hold nodes in qmin and qmax.
    qmax: int
    dtype: torch.dtype  # Of the integer side.
    axis: int | None = None  # Per channel only. As the node gives it, so it may be negative.
    group_size: int | fx.Node | None = None  # Per group only: its extent along the last axis.
    blocks: Blocks | None = None  # Affine operators only.
    float_dtype: torch.dtype | None = None  # What a dequantize node asks for; None where it does not say.

    @property
    def dynamic(self) -> bool:
        """Whether the parameters are chosen from the data on every run."""
        return _is_dynamic(self.scale, self.zero_point)

    @property
    def numbers(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Its scales and its zero points, if they are constants."""
        scales, zeros = (
            constant_value(v) if isinstance(v, fx.Node) else torch.tensor(v or 0) for v in (self.scale, self.zero_point)
        )
        return scales, zeros

    @property
    def parameters(self) -> QParams | None:
        """If it has one fixed scale."""
        given = (number for number in (self.scale, self.zero_point) if isinstance(number, fx.Node))
        if self.granularity != "tensor" or not all(map(is_constant, given)):
            return None
        scale, zero = self.numbers
        return QParams(float(scale), int(zero), str(self.dtype).removeprefix("torch."), self.qmin, self.qmax)


def arguments_of(q: QParams) -> tuple[float, int, int, int, torch.dtype]:
    """Those that follow the input of a per-tensor quantize or dequantize."""
    return q.scale, q.zero_point, q.qmin, q.qmax, getattr(torch, q.dtype)


def operator_of(node: object) -> Any:
    """The torch operator that a node calls, in the ATen or the edge dialect; None if it is not a function call."""
    return unwrapped(node.target) if isinstance(node, fx.Node) and node.op == "call_function" else None


def value_of(node: fx.Node) -> Any:
    """The constant that a node fetches, or else the example value recorded on it; None if it has neither."""
    if node.op == "get_attr" and node.graph.owning_module is not None:
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta.get("val")


def chooses_qparams(node: object) -> bool:
    op = operator_of(node)
    return getattr(op, "overloadpacket", op) in _CHOOSERS


def parse(node: fx.Node) -> QDQ | None:
    """What a quantize or dequantize node says; None for any other node."""
    op = operator_of(node)
    if op in _PACKETS:  # convert_pt2e leaves the overload of the affine operators open.
        op = op.default
    if op not in _OPERATORS:
        return None
    quantizes, granularity = _OPERATORS[op]
    given = dict(zip((argument.name for argument in schema_of(op).arguments), node.args, strict=False)) | node.kwargs
    return _parse_affine(quantizes, given) if granularity is None else _parse_decomposed(quantizes, granularity, given)


def _parse_decomposed(quantizes: bool, granularity: Granularity, given: dict[str, Any]) -> QDQ:
    plural = "" if granularity == "tensor" else "s"
    return QDQ(
        quantizes,
        granularity,
        given["input"],
        given[f"scale{plural}"],
        given[f"zero_point{plural}"],
        given["quant_min"],
        given["quant_max"],
        given["dtype"],
        axis=given.get("axis"),
        group_size=given.get("group_size"),
        float_dtype=given.get("out_dtype", given.get("output_dtype")),
    )


def _parse_affine(quantizes: bool, given: dict[str, Any]) -> QDQ:
    dtype = given["output_dtype" if quantizes else "input_dtype"]
    scale, zero_point = given["scale"], given["zero_point"]
    qmin, qmax = given.get("quant_min"), given.get("quant_max")
    if qmin is None or qmax is None:
        qmin, qmax = affine_limits(dtype, qmin, qmax)
    blocks = Blocks.of(given["block_size"], _shape_of(given["input"]), _shape_of(scale))
    granularity = _granularity(blocks, _is_dynamic(scale, zero_point))
    return QDQ(
        quantizes,
        granularity,
        given["input"],
        scale,
        zero_point,
        qmin,
        qmax,
        dtype,
        axis=blocks.channel_axis if granularity == "channel" else None,
        group_size=given["block_size"][-1] if granularity == "group" else None,
        blocks=blocks,
        float_dtype=None if quantizes else given.get("output_dtype"),
    )


def _granularity(blocks: Blocks, dynamic: bool) -> Granularity:
    """One name for blocks that may fit several: a matrix's rows are tokens if it is dynamic, otherwise channels."""
    if blocks.per_token and dynamic:
        return "token"
    if blocks.per_tensor:
        return "tensor"
    if blocks.per_token and blocks.channel_axis != 0:
        return "token"
    return "group" if blocks.channel_axis is None else "channel"


def _shape_of(node: fx.Node) -> Shape | None:
    """convert_pt2e records no shape on the nodes that it adds, so look at constants and behind Q/DQ nodes too."""
    value = value_of(node)
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    behind = parse(node)
    return _shape_of(behind.input) if behind else None


def _is_dynamic(scale: object, zero_point: object) -> bool:
    return _is_chosen(scale) and (zero_point is None or _is_chosen(zero_point))


def _is_chosen(value: object) -> bool:
    return isinstance(value, fx.Node) and value.target is operator.getitem and chooses_qparams(value.args[0])
