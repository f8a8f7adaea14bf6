"""An override against an operator's need for 16 bits."""

import pytest
import torch
from float_graphs import canonical
from torch import nn

from edgequant._quantize.planner import make_plan, widened_overrides
from edgequant._quantize.selection import Selection
from edgequant._targets import Precision, load_target


@pytest.fixture(scope="module")
def graph():
    block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    return canonical(nn.Sequential(block, nn.Linear(4, 4)), torch.randn(2, 4)).graph


@pytest.mark.parametrize(
    ("overrides", "bits", "note"),
    [
        ({}, 16, None),
        ({"0.1": "a8w8"}, 8, None),
        ({nn.LayerNorm: "a8w8"}, 8, None),
        ({"0": "a16w8"}, 16, None),
        ({"0": "a8w4"}, 16, "The override a8w4 for name '0' leaves 16-bit activations inside 0.1, "),
        ({"0.*": "a8w4"}, 16, "The override a8w4 for name '0.*' leaves"),
    ],
)
def test_an_override_is_kept_or_a_note_says_so(graph, overrides, bits, note):
    selection = Selection.parse(Precision(), overrides)
    plan = make_plan(graph, load_target("litert"), selection)
    assert {step.precision.activation_bits for step in plan["0.1"]} == {bits}
    assert [line.startswith(note) for line in widened_overrides(plan, selection)] == [True] * bool(note)
