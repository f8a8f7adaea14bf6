"""An override against an operator's need for 16 bits."""

import pytest
import torch
from float_graphs import canonical
from torch import nn

from edgequant._capture import widen
from edgequant._quantize.planner import make_plan
from edgequant._quantize.selection import Selection
from edgequant._quantize.widening import widening_notes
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
        ({"0": "a8w8"}, 8, None),
        ({"*": "a8w8"}, 8, None),
        ({"0": "a16w8"}, 16, None),
        ({"0": "a8w4"}, 16, "The override a8w4 for name '0' leaves 16-bit activations inside 0.1, "),
        ({"0.*": "a8w4"}, 16, "The override a8w4 for name '0.*' leaves"),
    ],
)
def test_an_override_is_kept_or_a_note_says_so(graph, overrides, bits, note):
    selection = Selection.parse(Precision(), overrides)
    plan = make_plan(graph, load_target("litert"), selection)
    assert {step.precision.activation_bits for step in plan["0.1"]} == {bits}
    notes = [line for line in widening_notes(plan, selection) if line.startswith("The override")]
    assert [line.startswith(note) for line in notes] == [True] * bool(note)


@pytest.mark.parametrize(("overrides", "bits"), [({}, 16), ({"1": "a8w4"}, 8)])
def test_a_marked_layer_is_widened_and_listed_unless_it_is_overridden(overrides, bits):
    graph = canonical(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)).graph
    widen(graph.output_node().all_input_nodes, "it is faint", weighted=True)
    selection = Selection.parse(Precision(), overrides)
    plan = make_plan(graph, load_target("litert"), selection)
    assert [step.precision.activation_bits for step in plan] == [8, bits]
    assert list(widening_notes(plan, selection)) == ["Widened to 16-bit activations, as it is faint: 1."][: bits == 16]
