"""Questions about one FX node."""

import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import fx

from edgequant._torch import schema_of

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = str(Path(torch.__file__).parent) + os.sep


def arguments(node: fx.Node) -> list[Any]:
    """Every argument of an ATen call in the order of its schema, with the defaults filled in."""
    rest = schema_of(node.target).arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]


def shape_of(node: fx.Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def example_shape(node: fx.Node) -> tuple[int, ...]:
    """With the example's sizes where they are dynamic. Calling int() on such a size would fix it for good."""
    shape: Any = shape_of(node)
    return tuple(size if isinstance(size, int) else size.node.hint or 0 for size in shape)


def size_of(node: fx.Node) -> int:
    return math.prod(example_shape(node))


def dtype_of(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def is_float(node: fx.Node) -> bool:
    dtype = dtype_of(node)
    return dtype is not None and dtype.is_floating_point


def is_complex(node: fx.Node) -> bool:
    dtype = dtype_of(node)
    return dtype is not None and dtype.is_complex


def is_constant(node: fx.Node, depth: int = 8) -> bool:
    """A stored tensor, or a few steps from stored tensors alone, as a quantized or reparametrized weight is."""
    if node.op == "get_attr":
        return True
    return node.op != "placeholder" and depth > 0 and all(is_constant(n, depth - 1) for n in node.all_input_nodes)


def module_stack(node: fx.Node) -> list[tuple[str, str]]:
    """The (path, qualified class name) of each module that the node ran inside, from the outermost in."""
    return [(path.partition("@")[0], str(kind)) for path, kind in (node.meta.get("nn_module_stack") or {}).values()]


def module_of(node: fx.Node) -> str:
    """The path of the innermost module that the node ran inside."""
    return next((path for path, _ in reversed(module_stack(node))), "")


def source_line(node: fx.Node) -> str:
    """The innermost line that is not torch's own, as `file:line`."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return ":".join(frames[-1]) if frames else ""
