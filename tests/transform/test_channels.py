"""Where a scale on each channel passes, judged by putting one in."""

import pytest
import torch
import torch.nn.functional as F
from float_graphs import assert_same, canonical
from models import Net
from torch import nn

from edgequant._transform.channels import find_spans, with_gains

# Between two convolutions of 4 channels, and whether the first one's result can carry scales.
BETWEEN = {
    "relu and pool": (lambda m, y: F.max_pool2d(y.relu(), 2), True),
    "moves and a mean": (lambda m, y: F.pad(y, (1, 1))[:, :, 1:].permute(0, 2, 1, 3).mean(1)[..., None], True),
    "residual": (lambda m, y: y + m.d(m.c(y).tanh()), True),
    "gate": (lambda m, y: m.c(y).sigmoid() * y, True),
    "join along the height": (lambda m, y: torch.cat([y, y.relu()], 2), True),
    "tanh": (lambda m, y: y.tanh(), False),
    "square": (lambda m, y: y * y, False),
    "padding with ones": (lambda m, y: F.pad(y, (1, 1), value=1.0), False),
    "padding of channels": (lambda m, y: F.pad(y, (0, 0, 0, 0, 1, -1)), False),
    "a second reader that mixes channels": (lambda m, y: y * y.mean(1, keepdim=True).sigmoid(), False),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_gains_go_only_where_they_change_no_result(name):
    torch.manual_seed(0)
    (between, passes), x = BETWEEN[name], torch.randn(1, 4, 4, 4)
    model = Net(lambda m, x: m.b(between(m, m.a(x))), **{name: nn.Conv2d(4, 4, 1) for name in "abcd"})
    module = canonical(model, x)
    spans = find_spans(module.graph)
    first = next(node for node in module.graph.nodes if node.op == "call_function")
    assert any(first in span.axes for span in spans) == passes
    scaled, _ = with_gains(module, {span: torch.rand(4) * 9 + 1 for span in spans})
    assert_same(model, scaled, x)
