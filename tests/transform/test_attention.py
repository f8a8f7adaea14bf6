"""What is done to the operators around a softmax."""

import pytest
import torch
from float_graphs import calls, canonical

from edgequant._capture import WIDE

CAUSAL = torch.full((4, 4), -torch.inf).triu(1)


@pytest.mark.parametrize(
    "masked", [lambda x: x + CAUSAL, lambda x: x.masked_fill(CAUSAL < 0, -1e9)], ids=["added", "filled"]
)
def test_a_mask_gets_a_fill_that_integers_can_hold(masked):
    module = canonical(lambda x: masked(x).softmax(-1), torch.randn(4, 4))
    assert calls(module) == ["select", "softmax"]
    assert min(float(stored.min()) for stored in module.buffers()) == -256


@pytest.mark.parametrize(("keys", "is_wide"), [(16, False), (17, True)])
def test_a_long_attention_is_wide_with_both_of_its_products(keys, is_wide):
    module = canonical(
        lambda q, k, v: ((q @ k).softmax(-1) @ v).sin(), *map(torch.randn, [(2, 3), (3, keys), (keys, 3)])
    )
    assert [WIDE in node.meta for node in module.graph.nodes if node.op == "call_function"] == [*[is_wide] * 3, False]
