"""The observers of our own configs, and the tap through which every observer is fed."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization.pt2e import FakeQuantizeBase, FixedQParamsObserver, ObserverBase

from edgequant._errors import Error
from edgequant._numerics.qparams import SMALLEST_SCALE
from edgequant._quantize.plan import Grid, Interval

SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)
PER_CHANNEL = (torch.per_channel_symmetric, torch.per_channel_affine)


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
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        grid = Grid(str(self.dtype).removeprefix("torch."), self.quant_min, self.quant_max, self.qscheme in SYMMETRIC)
        q = grid.covering(float(self.min_val.min()), float(self.max_val.max()))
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


def is_prepared(module: nn.Module) -> bool:
    return any(isinstance(part, ObserverBase | FakeQuantizeBase) for part in module.modules())


def observer_in(module: Any) -> Any:
    """A fake quantizer's observer, or else the module itself."""
    return getattr(module, "activation_post_process", module)


class Tap(ObserverBase):
    """One tensor's way into an observer or fake quantizer that several tensors may share.

    It shows the observer only values that matter, and nothing in eval mode once training has begun.
    """

    calls: Tensor

    def __init__(
        self,
        observer: Any,
        place: str,
        *,
        member: int | None = 0,  # None for a constant that may saturate, and so is not observed.
        useful: Interval = (-math.inf, math.inf),
        softmax_axis: int | None = None,
        is_weight: bool = False,
    ) -> None:
        super().__init__(observer.dtype)
        self.observer, self.place, self.member = observer, place, member
        self.useful, self.softmax_axis, self.is_weight = useful, softmax_axis, is_weight
        self.qscheme, self.ch_axis = observer.qscheme, getattr(observer, "ch_axis", -1)
        self.quant_min, self.quant_max = observer.quant_min, observer.quant_max
        self.settled: tuple[Tensor, Tensor] | None = None  # Parameters that take the place of the observer's.
        self.register_buffer("calls", torch.zeros(2, dtype=torch.int64))  # In eval mode, and in training mode.

    def forward(self, x: Tensor) -> Tensor:
        self.calls[int(self.training)] += 1
        if self.member is None or not x.numel():
            return x
        is_fake = isinstance(self.observer, FakeQuantizeBase)
        useful = self._useful_part(x)
        if is_fake and not self.training and self.calls[1] and not self.is_weight:
            return _without_observing(self.observer, useful)
        self.require_finite(useful)
        if isinstance(ranges := observer_in(self.observer), RangeObserver):
            ranges.member = self.member
        observed = self.observer(useful)
        return observed if is_fake else x

    @property
    def is_fixed(self) -> bool:
        return isinstance(observer_in(self.observer), FixedQParamsObserver)

    def require_finite(self, x: Tensor) -> None:
        if not all(map(math.isfinite, torch.aminmax(x.detach()))):
            raise Error(
                f"{self.place} holds {'NaN' if x.isnan().any() else 'infinity'}, which no integer can stand for. "
                "Check the data and the weights, or guard the operator, as with a small epsilon."
            )

    def _useful_part(self, x: Tensor) -> Tensor:
        low, high = self.useful
        if self.softmax_axis is not None and x.ndim:
            # Scores so far below every row's best that, all together, they weigh less than one step of the result.
            margin = math.log(x.shape[self.softmax_axis] * (self.quant_max - self.quant_min + 1))
            low = max(low, float(x.detach().amax(self.softmax_axis).min()) - margin)
        return x if (low, high) == (-math.inf, math.inf) else x.clamp(low, high)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self.settled or self.observer.calculate_qparams()

    def extra_repr(self) -> str:
        return self.place


def _without_observing(fake_quantizer: nn.Module, x: Tensor) -> Tensor:
    was_enabled = fake_quantizer.observer_enabled
    fake_quantizer.observer_enabled = torch.zeros_like(was_enabled)  # type: ignore[arg-type]
    try:
        return fake_quantizer(x)
    finally:
        fake_quantizer.observer_enabled = was_enabled
