"""The tensors among nested arguments, items and results."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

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
