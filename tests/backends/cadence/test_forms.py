"""Float operators in terms of those that a library registers."""

import math

import pytest
import torch
import torch.nn.functional as F
from models import Net

from edgequant._backends.cadence.functions import FUNCTIONS
from edgequant._backends.cadence.legalize import legalize
from edgequant._backends.cadence.library import Library
from edgequant._capture import capture
from edgequant._ops import arguments
from edgequant._targets import load_target

aten = torch.ops.aten
SETTINGS = {"leaky_relu": [0.1], "elu": [0.7], "celu": [0.7], "logit": [0.01], "prelu": [torch.tensor([0.3])]}


def test_every_function_is_near_torchs_own():
    x = torch.cat([torch.linspace(-9, 9, 721), torch.logspace(-12, 1.5, 99)])
    cases = [(op, SETTINGS.get(op.overloadpacket.__name__, [])) for op in FUNCTIONS if op is not aten.pow.Tensor_Scalar]
    for op, settings in cases + [(aten.pow.Tensor_Scalar, [power]) for power in (-2, -0.5, 0.5, 1.7, 2, 5)]:
        exact = op(x, *settings)
        known = exact.isfinite()
        torch.testing.assert_close(FUNCTIONS[op](x, *settings)[known], exact[known], rtol=1e-4, atol=2e-5, msg=str(op))


def mixed(m, x, ids):
    masked = x.masked_fill(x < 0, -math.inf)
    return (
        F.conv_transpose1d(x, m.weight, stride=2, groups=2),
        F.avg_pool1d(x, 4, 3, 1, ceil_mode=True),
        torch.cat([x.amin(1), x.argmax(1).float(), x.sum(1), x.tanh()[:, 0]]),
        (masked == -math.inf).logical_or(x >= 0.5),
        torch.cat([x] * 17, -1),
        x[:, :1] @ x.mT,
        F.embedding(ids + 1, x[0]),
    )


@pytest.mark.parametrize("target", ["cadence-hifi", "cadence-vision"])
def test_a_float_graph_keeps_its_values_and_avoids_the_librarys_faults(target):
    torch.manual_seed(0)
    model, inputs = Net(mixed, weight=torch.randn(4, 3, 2)), (torch.randn(1, 4, 9), torch.tensor([2, 0]).int())
    module, library = capture(model, inputs, {}).module, Library.of(load_target(target))
    legalize(module, inputs, library)
    torch.testing.assert_close(module(*inputs), model(*inputs))

    nodes = [node for node in module.graph.nodes if hasattr(node.target, "overloadpacket")]
    assert [node.target for node in nodes if not library.has(node.target)] == []

    def operands(operator, position):
        return [arguments(node)[position] for node in nodes if node.target is operator]

    assert max(map(len, operands(aten.cat.default, 0))) == 16
    if target == "cadence-hifi":
        assert all(x.meta["val"].shape[2] <= x.meta["val"].shape[:2].numel() for x in operands(aten.bmm.default, 0))
    else:
        assert {x.meta["val"].dtype for x in operands(aten.add.Tensor, 0)} == {torch.float32}
        assert {x.meta["val"].dtype for x in operands(aten.embedding.default, 1)} == {torch.int64}
