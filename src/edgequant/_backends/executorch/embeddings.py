"""Looking up rows of an integer table, so that only those rows are ever float.

This is written in ATen operators, because ExecuTorch's own quantized embeddings end the process on an index that is
out of range.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from edgequant._capture import constant_value
from edgequant._capture.edits import insert, substitute
from edgequant._ops import is_constant
from edgequant._quantize.qdq import arguments_of, parse
from edgequant._torch import aten, quantized

from .clusters import parameters_of, store


def look_up_integers(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.embedding.default):
        table, indices = node.args[:2]
        qdq = parse(table)
        if not qdq or not is_constant(table):
            continue
        if q := parameters_of(table, quantizes=False):
            rows = insert(node, aten.embedding.default, qdq.input, indices)
            if all(parameters_of(user, quantizes=True) == q for user in node.users):
                for user in list(node.users):
                    substitute(user, rows)
            substitute(node, insert(node, quantized.dequantize_per_tensor.default, rows, *arguments_of(q), like=node))
        elif qdq.granularity == "group" or (qdq.granularity == "channel" and qdq.axis in (0, -2)):
            values, (scales, zeros) = constant_value(qdq.input), qdq.numbers
            scales = scales.float().reshape(len(values), -1)
            offsets = store(node, zeros.float().reshape(scales.shape)) if zeros.any() else None
            is_packed = qdq.qmin >= -8 and qdq.qmax <= 7 and values.shape[1] % 2 == 0
            stored = store(node, _packed(values) if is_packed else values), store(node, _narrowest(scales)), offsets
            substitute(node, insert(node, _rows, indices, *stored, is_packed, like=node))


def _packed(values: Tensor) -> Tensor:
    """Two 4-bit values a byte: one from each half of the row."""
    first, second = (values + 8).to(torch.uint8).chunk(2, 1)
    return first << 4 | second


def _narrowest(scales: Tensor) -> Tensor:
    return scales.bfloat16() if torch.equal(scales.bfloat16().float(), scales) else scales


def _rows(indices: Tensor, table: Tensor, scales: Tensor, offsets: Tensor | None, is_packed: bool) -> Tensor:
    """Export traces through this."""
    values = F.embedding(indices, table).float()
    if is_packed:
        first = (values * (1 / 16)).floor()
        values = torch.cat([first, values - first * 16], -1) - 8
    groups = values.unflatten(-1, (scales.shape[1], -1))
    if offsets is not None:
        groups = groups - F.embedding(indices, offsets).unsqueeze(-1)
    return (groups * F.embedding(indices, scales).float().unsqueeze(-1)).flatten(-2)
