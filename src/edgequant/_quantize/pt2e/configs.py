"""Quantization configs: making ours, and reading anyone's as a precision."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torchao.quantization.pt2e import (
    FakeQuantize,
    FakeQuantizeBase,
    MovingAverageMinMaxObserver,
    PlaceholderObserver,
    quantizer,
)
from torchao.quantization.pt2e.observer import PartialWrapper
from torchao.quantization.pt2e.quantizer import FixedQParamsQuantizationSpec, QuantizationSpec

from edgequant._errors import Error
from edgequant._numerics.qparams import SMALLEST_SCALE
from edgequant._quantize.plan import Configured

from .observers import PER_CHANNEL, SYMMETRIC, PerChannelPeakObserver, RangeObserver

_AVERAGING = 0.05  # Ranges follow about the last twenty batches, so that they keep up with a short fine-tuning.


@dataclass(frozen=True)
class QuantizationConfig(quantizer.QuantizationConfig):
    """torchao's, with the label and the getters of Arm's."""

    label: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if isinstance(label := self.is_qat, str):  # Arm's fifth field.
            object.__setattr__(self, "label", label)
            object.__setattr__(self, "is_qat", False)

    def get_input_act_qspec(self, node: Any = None, input_node: Any = None) -> Any:
        return self.input_activation

    def get_output_act_qspec(self, node: Any = None) -> Any:
        return self.output_activation

    def get_weight_qspec(self, node: Any = None) -> Any:
        return self.weight

    def get_bias_qspec(self, node: Any = None) -> Any:
        return self.bias


@cache
def get_symmetric_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    is_dynamic: bool = False,
    act_qmin: int = -128,
    act_qmax: int = 127,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    eps: float = SMALLEST_SCALE,
) -> QuantizationConfig:
    """8-bit affine activations and symmetric weights. `eps` is the least scale of either."""
    observer = RangeObserver.with_args(eps=eps)
    if is_dynamic:
        latest = MovingAverageMinMaxObserver.with_args(averaging_constant=1)
        least = max(eps, torch.finfo(torch.float32).eps)
        observer = (
            FakeQuantize.with_args(observer=latest, eps=least) if is_qat else PlaceholderObserver.with_args(eps=least)
        )
    activation = QuantizationSpec(torch.int8, observer, act_qmin, act_qmax, torch.per_tensor_affine, None, is_dynamic)
    return _config(activation, weight_spec(is_per_channel, weight_qmin, weight_qmax, eps), is_qat)


@cache
def get_symmetric_a16w8_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    is_dynamic: bool = False,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    epsilon: float = SMALLEST_SCALE,
) -> QuantizationConfig:
    """16-bit symmetric activations and symmetric weights. `epsilon` is the least scale of an activation."""
    observer = RangeObserver.with_args(eps=epsilon)
    activation = QuantizationSpec(torch.int16, observer, -32767, 32767, torch.per_tensor_symmetric, None, is_dynamic)
    return _config(activation, weight_spec(is_per_channel, weight_qmin, weight_qmax), is_qat)


def _config(activation: QuantizationSpec, weight: QuantizationSpec, is_qat: bool) -> QuantizationConfig:
    if is_qat:
        activation, weight = fake_quantizing(activation), fake_quantizing(weight)
    config = QuantizationConfig(activation, None if activation.is_dynamic else activation, weight, None, is_qat)
    precision_of(config)
    return config


def weight_spec(per_channel: bool, qmin: int, qmax: int, eps: float = SMALLEST_SCALE) -> QuantizationSpec:
    scheme = torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric
    return QuantizationSpec(torch.int8, PerChannelPeakObserver.with_args(eps=eps), qmin, qmax, scheme, 0)


def _class_and_arguments(constructor: Any) -> tuple[Any, dict[str, Any]]:
    is_partial = isinstance(constructor, PartialWrapper)
    return (constructor.p.func, constructor.p.keywords) if is_partial else (constructor, {})


def fake_quantizes(spec: Any) -> bool:
    kind = _class_and_arguments(getattr(spec, "observer_or_fake_quant_ctr", None))[0]
    return isinstance(kind, type) and issubclass(kind, FakeQuantizeBase)


def fake_quantizing(spec: Any) -> Any:
    """The same spec for training: its observer goes inside a fake quantizer."""
    if not isinstance(spec, QuantizationSpec) or spec.is_dynamic or fake_quantizes(spec):
        return spec
    observer = spec.observer_or_fake_quant_ctr
    averaging = {"averaging": _AVERAGING} if _class_and_arguments(observer)[0] is RangeObserver else {}
    return replace(spec, observer_or_fake_quant_ctr=FakeQuantize.with_args(observer=observer, **averaging))


def on_axis(spec: QuantizationSpec, axis: int) -> QuantizationSpec:
    """torchao does not pass a spec's axis to a fake quantizer, so it goes in among the constructor's arguments."""
    kind, given = _class_and_arguments(spec.observer_or_fake_quant_ctr)
    if spec.qscheme not in PER_CHANNEL or axis == spec.ch_axis == given.get("ch_axis", 0):
        return spec
    return replace(spec, ch_axis=axis, observer_or_fake_quant_ctr=kind.with_args(**given | {"ch_axis": axis}))


def least_scale(spec: QuantizationSpec) -> float:
    given = _class_and_arguments(spec.observer_or_fake_quant_ctr)[1]
    return given.get("eps", _class_and_arguments(given.get("observer"))[1].get("eps", SMALLEST_SCALE))


def limits(spec: Any) -> tuple[int, int]:
    whole = torch.iinfo(spec.dtype)
    low, high = (
        end if given is None else given for end, given in ((whole.min, spec.quant_min), (whole.max, spec.quant_max))
    )
    if not whole.min <= low < high <= whole.max:
        raise Error(f"The config's range [{low}, {high}] is not a range of {spec.dtype}. Change its limits.")
    return low, high


def precision_of(config: Any) -> Configured | None:
    """What a config asks for, or an Error if any of it cannot be done. None stays None: float."""
    if config is None:
        return None
    if not all(hasattr(config, name) for name in ("input_activation", "output_activation", "weight", "bias")):
        raise Error(f"{config!r:.80} is not a QuantizationConfig. Use get_symmetric_quantization_config(), or None.")
    spec, weight = config.input_activation, config.weight
    _check_activations(spec, config.output_activation)
    _check_weights(weight, config.bias)
    weight_range = limits(weight) if weight else None
    return Configured(
        activation_bits=torch.iinfo(spec.dtype).bits,
        weight_bits=max(weight_range[1], -weight_range[0] - 1).bit_length() + 1 if weight_range else 8,
        dynamic=spec.is_dynamic,
        per_channel=weight.qscheme in PER_CHANNEL if weight else None,
        activation_range=limits(spec),
        weight_range=weight_range,
        symmetric=spec.qscheme in SYMMETRIC,
        unsigned=spec.dtype == torch.uint8,
        config=config,
    )


def _check_activations(read: Any, written: Any) -> None:
    def form(spec: Any) -> tuple:
        if not isinstance(spec, QuantizationSpec | FixedQParamsQuantizationSpec):
            raise Error(
                f"A config's activations need a QuantizationSpec, not {spec!r:.80}. For float, pass None as the config."
            )
        if spec.dtype not in (torch.int8, torch.uint8, torch.int16) or spec.qscheme in PER_CHANNEL:
            raise Error(
                f"Activations must be int8, uint8 or int16 with one scale, not {spec.dtype} with {spec.qscheme}."
            )
        return spec.dtype, limits(spec), spec.qscheme in SYMMETRIC, spec.is_dynamic

    dtype, (low, high), symmetric, dynamic = form(read)
    if dynamic and (written is not None or dtype == torch.int16):
        raise Error("Dynamic quantization takes 8-bit inputs and gives float results: output_activation must be None.")
    if not dynamic and form(written) != form(read):
        raise Error(
            "A config's input_activation and output_activation must have one type, range and scheme. "
            "To change precision between layers, give them different configs."
        )
    if dtype == torch.int16 and not symmetric:
        raise Error("16-bit kernels take no zero point. Use qscheme=torch.per_tensor_symmetric.")
    if symmetric and not low < 0 < high:
        raise Error(f"Symmetric activations need a range on both sides of zero, not [{low}, {high}].")


def _check_weights(weight: Any, bias: Any) -> None:
    if weight is not None:
        if not isinstance(weight, QuantizationSpec) or weight.dtype != torch.int8 or weight.is_dynamic:
            raise Error(f"A config's weight must be a static QuantizationSpec of torch.int8, not {weight!r:.120}.")
        if not limits(weight)[0] < 0 < limits(weight)[1]:
            raise Error(f"Weights need a range on both sides of zero, not {list(limits(weight))}.")
    if not (bias is None or callable(bias) or getattr(bias, "dtype", None) == torch.float32):
        raise Error(
            "A bias is int32 at the scale of its input times its weight, so it cannot have an observer. "
            "Set the config's bias to None, or to a spec of torch.float32 to leave it in float."
        )
