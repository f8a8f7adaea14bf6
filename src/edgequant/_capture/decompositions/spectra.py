"""Fourier transforms as matrix products, and complex values as their two parts.

Each rule takes complex operands apart and joins its result again. `take_part` then cancels those steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._ops import Unsupported, is_complex, is_constant
from edgequant._torch import aten

from .registry import decomposes

MOST_POINTS = 4096  # Of one transform. Its matrix grows with the square.


def touches_complex(node: fx.Node) -> bool:
    return any(map(is_complex, (node, *node.all_input_nodes)))


_on_parts = partial(decomposes, when=touches_complex, first=True)


def _parts(x: Any) -> tuple[Any, Any]:
    """A real value's imaginary part is None."""
    return (x.real, x.imag) if isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex()) else (x, None)


def _sum(*terms: Tensor | None) -> Any:
    first, *others = (term for term in terms if term is not None)
    return sum(others, first)


def _through(matrix: Tensor, product: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.complex(product(matrix.real), product(matrix.imag)) if matrix.is_complex() else product(matrix)


def _require_small(points: int) -> None:
    if points > MOST_POINTS:
        raise Unsupported(f"it has {points:,} points, over the limit of {MOST_POINTS:,}")


def _transform(overload: Any, x: Tensor, points: int | None, axis: int, norm: str | None) -> Tensor:
    """The matrices are read off the transform itself, so they follow its every rule."""
    _require_small(max(points or 0, size := x.shape[axis]))
    results = [
        _through(overload(torch.eye(size) * unit, points, 0, norm), partial(F.linear, part.transpose(axis, -1)))
        for part, unit in zip(_parts(x), (1, 1j), strict=True)
        if part is not None
    ]
    return _sum(*results).transpose(axis, -1)


for _name in ("fft", "ifft", "rfft", "irfft"):
    _on_parts(_overload := getattr(aten, f"fft_{_name}").default)(partial(_transform, _overload))


@_on_parts(aten.fft_rfft2.default)
def rfft2(x: Tensor, points: list[int] | None, axes: list[int], norm: str | None) -> Tensor:
    rows, columns = points or (None, None)
    return torch.fft.fft(torch.fft.rfft(x, columns, axes[1], norm), rows, axes[0], norm)


def _has_stored_window(node: Any) -> bool:
    return all(map(is_constant, node.all_input_nodes[1:])) and not is_complex(node.args[0])


@decomposes(aten.stft.default, when=_has_stored_window, always=True)
def stft(x: Tensor, points: int, hop: int | None, *settings: Any) -> Tensor:
    _require_small(points)
    basis = aten.stft.default(torch.eye(points), points, hop, *settings[:4], True, *settings[5:]).permute(1, 2, 0)
    result = _through(basis, partial(F.conv1d, x.reshape(-1, 1, x.shape[-1]), stride=hop or points // 4))
    result = result[0] if x.ndim == 1 else result
    return result if settings[4] else torch.view_as_real(result)


def _on_each(overload: Any, x: Any, *rest: Any) -> Tensor:
    sides = zip(*map(_parts, x), strict=True) if isinstance(x, list) else _parts(x)
    return torch.complex(*(overload(side, *rest) for side in sides))


for _overload in (
    *(aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int, aten.squeeze.dim, aten.unsqueeze.default),
    *(aten.transpose.int, aten.permute.default, aten.slice.Tensor, aten.select.int, aten.cat.default),
):
    _on_parts(_overload)(partial(_on_each, _overload))


@_on_parts(aten.add.Tensor)
def add(x: Tensor, y: Any, alpha: float) -> Tensor:
    sums = map(_sum, _parts(x), _parts(y if alpha == 1 else y * alpha))
    return torch.complex(*torch.broadcast_tensors(*sums))


@_on_parts(aten.mul.Tensor)
def mul(x: Tensor, y: Any) -> Tensor:
    (a, b), (c, d) = _parts(x), _parts(y)
    if b is None or d is None:
        return torch.complex(a * c, a * d if b is None else b * c)
    return torch.complex(a * c - b * d, a * d + b * c)


_on_parts(aten.abs.default)(lambda x: torch.hypot(x.real, x.imag))
_on_parts(aten.angle.default)(lambda x: torch.atan2(x.imag, x.real))
_on_parts(aten.view_as_real.default)(lambda x: torch.stack([x.real, x.imag], -1))
_on_parts(aten.view_as_complex.default)(lambda x: torch.complex(x[..., 0], x[..., 1]))
_on_parts(aten.polar.default)(lambda size, angle: torch.complex(size * angle.cos(), size * angle.sin()))
