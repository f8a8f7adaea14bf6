"""The observers of our own configs, and the tap through which every observer is fed."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization.pt2e import FakeQuantizeBase, FixedQParamsObserver, ObserverBase

from edgequant._numerics.qparams import SMALLEST_SCALE
from edgequant._quantize.plan import Grid, Interval
from edgequant._quantize.ranges import RangeRule

SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)
PER_CHANNEL = (torch.per_channel_symmetric, torch.per_channel_affine)
_KEPT_VALUES = 1 << 16


class _Observer(ObserverBase):
    def __init__(
        self, dtype: torch.dtype, quant_min: int, quant_max: int, qscheme: Any, is_dynamic: bool, eps: float
    ) -> None:
        super().__init__(dtype, is_dynamic)
        self.quant_min, self.quant_max, self.qscheme, self.eps = quant_min, quant_max, qscheme, eps


class RangeObserver(_Observer):
    """The least and greatest values of an activation, or with `averaging` their moving averages.

    Tensors that share parameters are followed apart, since an average across them would clip the wider ones.
    """

    min_val: Tensor
    max_val: Tensor

    def __init__(self, *, averaging: float | None = None, eps: float = SMALLEST_SCALE, **spec: Any) -> None:
        super().__init__(**spec, eps=eps)
        self.averaging, self.member = averaging, 0
        self.kept: list[Tensor] = []  # In calibration, an even share of the values, from which to clip the range.
        self._share = 1.0
        self.register_buffer("min_val", torch.tensor([math.inf]))
        self.register_buffer("max_val", torch.tensor([-math.inf]))

    def expect(self, members: int) -> None:
        self.min_val, self.max_val = self.min_val[:1].repeat(members), self.max_val[:1].repeat(members)

    def forward(self, x: Tensor) -> Tensor:
        low, high = torch.aminmax(x.detach().float())
        least, most = self.min_val[self.member], self.max_val[self.member]
        if self.averaging is None or least > most:
            low, high = low.minimum(least), high.maximum(most)
        else:
            low, high = least.lerp(low, self.averaging), most.lerp(high, self.averaging)
        self.min_val[self.member], self.max_val[self.member] = low, high
        if self.averaging is None:
            self._keep(x.detach().flatten())
        return x

    def _keep(self, values: Tensor) -> None:
        generator = torch.Generator().manual_seed(len(self.kept))
        if self._share < 1:
            values = values[torch.randint(len(values), (math.ceil(len(values) * self._share),), generator=generator)]
        self.kept.append(values.to("cpu", torch.float32, copy=True))
        if (count := sum(map(len, self.kept))) > 2 * _KEPT_VALUES:
            self.kept = [torch.cat(self.kept)[torch.randint(count, (_KEPT_VALUES,), generator=generator)]]
            self._share *= _KEPT_VALUES / count

    def calculate_qparams(self, members: list[int] | slice = slice(None)) -> tuple[Tensor, Tensor]:
        grid = Grid(str(self.dtype).removeprefix("torch."), self.quant_min, self.quant_max, self.qscheme in SYMMETRIC)
        q = grid.covering(float(self.min_val[members].min()), float(self.max_val[members].max()))
        return torch.tensor([max(q.scale, self.eps)]), torch.tensor([q.zero_point], dtype=torch.int32)


class PerChannelPeakObserver(_Observer):
    """The largest magnitudes of a weight as it is now. torchao passes `ch_axis` only to a class with such a name."""

    peaks: Tensor

    def __init__(self, *, ch_axis: int | None = 0, eps: float = SMALLEST_SCALE, **spec: Any) -> None:
        super().__init__(**spec, eps=eps)
        self.ch_axis = ch_axis or 0
        self.register_buffer("peaks", torch.zeros(1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.movedim(self.ch_axis, 0).flatten(1) if self.qscheme in PER_CHANNEL else x.reshape(1, -1)
        self.peaks = rows.detach().float().abs().amax(1)
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        scales = (self.peaks / min(-self.quant_min, self.quant_max)).clamp(min=self.eps)
        return scales, torch.zeros_like(scales, dtype=torch.int32)


class Peak(nn.Module):
    """Watches what a layer hands to a fused sigmoid or tanh. The graph does not round that, but a file must."""

    value: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("value", torch.zeros(()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel():
            self.value.copy_(self.value.maximum(x.detach().abs().max()))
        return x


def is_prepared(module: nn.Module) -> bool:
    return any(isinstance(part, ObserverBase | FakeQuantizeBase) for part in module.modules())


def observer_in(module: Any) -> Any:
    """A fake quantizer's observer, or else the module itself."""
    return getattr(module, "activation_post_process", module)


class Tap(ObserverBase):
    """One tensor's way into an observer or fake quantizer that several tensors may share.

    It shows the observer only the range that the policy keeps, and nothing in eval mode once training has begun.
    """

    calls: Tensor

    def __init__(self, observer: Any, rule: RangeRule, member: int | None = 0) -> None:
        """`member` is its place in the group, or None for a constant that may saturate, and so is not observed."""
        super().__init__(observer.dtype)
        self.observer, self.rule, self.member = observer, rule, member
        self.qscheme, self.ch_axis = observer.qscheme, getattr(observer, "ch_axis", -1)
        self.quant_min, self.quant_max = observer.quant_min, observer.quant_max
        self.settled: tuple[Tensor, Tensor] | None = None  # Parameters that take the place of the observer's.
        self.register_buffer("calls", torch.zeros(2, dtype=torch.int64))  # In eval mode, and in training mode.

    def forward(self, x: Tensor) -> Tensor:
        self.calls[int(self.training)] += 1
        if self.member is None or not x.numel():
            return x
        is_fake = isinstance(self.observer, FakeQuantizeBase)
        useful = x.detach().clamp(*self.rule(x.detach()))
        if is_fake:
            useful = x.where(useful == x, useful)  # clamp would give the extremes no gradient.
        if is_fake and not self.training and self.calls[1] and not self.is_weight:
            return _without_observing(self.observer, useful)
        if isinstance(ranges := observer_in(self.observer), RangeObserver):
            ranges.member = self.member
        observed = self.observer(useful)
        return observed if is_fake else x

    @property
    def is_weight(self) -> bool:
        return self.rule.role == "weight"

    @property
    def is_fixed(self) -> bool:
        return isinstance(observer_in(self.observer), FixedQParamsObserver)

    @property
    def seen(self) -> Interval | None:
        """This tensor's own range, if calibration kept it. A group that was trained as one stays one."""
        if not isinstance(self.observer, RangeObserver) or self.member is None:
            return None
        return float(self.observer.min_val[self.member]), float(self.observer.max_val[self.member])

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self.settled or self.observer.calculate_qparams()

    def extra_repr(self) -> str:
        return self.rule.place


def _without_observing(fake_quantizer: nn.Module, x: Tensor) -> Tensor:
    was_enabled = fake_quantizer.observer_enabled
    fake_quantizer.observer_enabled = torch.zeros_like(was_enabled)  # type: ignore[arg-type]
    try:
        return fake_quantizer(x)
    finally:
        fake_quantizer.observer_enabled = was_enabled
