"""The tensors among nested arguments, items and results, and what they must hold."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from edgequant._errors import Error
from edgequant._torch import pytree

Arguments = tuple[tuple, dict[str, Any]]


def tensors_of(tree: Any) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in pytree.tree_leaves(plain(tree)) if isinstance(leaf, torch.Tensor))


def plain(value: Any) -> Any:
    """Arrays become tensors, and mappings of any class dictionaries."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The array may be read-only, and is only read.
            usable = value.dtype.isnative and min(value.strides, default=0) >= 0
            return torch.as_tensor(value if usable else value.astype(value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [plain(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items if isinstance(value, list) else tuple(items)
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


def as_type(tensor: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    if tensor.is_floating_point() and not dtype.is_floating_point:
        raise Error(f"The model takes {dtype} for input {name!r}, but the calibration data holds floats.")
    if dtype.is_floating_point and tensor.dtype == torch.uint8:
        raise Error(
            f"The calibration data for {name!r} is uint8, but the model takes floats, and only you know their scale. "
            "Preprocess the data as in training, for example x.float() / 255."
        )
    return tensor.to(dtype)


def require_finite(runs: torch.Tensor, name: str, first: int, noun: str = "Calibration sample") -> None:
    if runs.is_floating_point() and not (finite := runs.reshape(len(runs), -1).isfinite().all(1)).all():
        index = int(finite.logical_not().nonzero()[0])
        what = "NaN" if runs[index].isnan().any() else "infinity"
        raise Error(f"{noun} {first + index} has {what} in input {name!r}. Remove or repair that sample.")
