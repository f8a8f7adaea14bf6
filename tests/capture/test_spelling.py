"""Each pass of capture, on a graph of a few nodes."""

import pytest
import torch
from float_graphs import assert_same, calls, canonical, function
from models import Net
from torch import nn

import edgequant as eq
from edgequant._capture import STATE_OUTPUT, WIDE, capture, require_supported
from edgequant._capture.batch_size import free_batch
from edgequant._capture.mutation import remove_mutation

X = torch.linspace(-2, 2, 24).reshape(2, 3, 4)


def test_an_in_place_operator_becomes_its_twin_and_later_readers_see_it():
    def run(x):
        y = x.sin()
        before = y.cos()
        y.relu_()
        return before, y.exp()

    module = torch.export.export(function(run), (X,)).module()
    assert remove_mutation(module.graph) == []
    module.recompile()
    assert "relu" in calls(module)
    assert_same(function(run), module, X)


def test_a_write_through_a_view_is_kept():
    def run(x):
        y = x.sin()
        y[:, 1].relu_()
        return y

    require_supported(canonical(run, X).graph)


def test_code_under_autocast_is_inlined():
    sin = torch.autocast("cpu", enabled=False)(lambda x: x.sin())
    assert calls(canonical(lambda x: sin(x).cos(), X)) == ["sin", "cos"]


def test_what_is_computed_from_constants_is_stored():
    module = canonical(Net(lambda m, x: x * m.table.sort().values.floor(), table=torch.randn(4) * 9), X)
    assert [node.op for node in module.graph.nodes] == ["placeholder", "get_attr", "call_function", "output"]
    assert len(list(module.buffers())) == 1


def test_a_decomposition_is_decomposed_in_turn():
    assert calls(canonical(lambda x: nn.functional.glu(-x, 2), X)) == ["mul", "slice", "slice", "sigmoid", "mul"]


def test_the_parts_of_a_norm_are_marked_wide():
    module = canonical(lambda x: nn.functional.rms_norm(x, (4,)).sin(), X)
    *parts, last = (WIDE in node.meta for node in module.graph.nodes if node.op == "call_function")
    assert len(parts) > 3 and all(parts) and not last


def test_a_node_to_keep_is_not_decomposed():
    assert calls(canonical(torch.neg, X, keep=lambda _: True)) == ["aten.neg.default"]


@pytest.mark.parametrize(("target", "expected"), [("litert", ["sigmoid", "mul"]), ("tosa", ["silu"])])
def test_a_target_gets_the_form_that_it_asks_for(target, expected):
    assert calls(canonical(nn.SiLU(), X, target=target)) == expected


def test_a_cells_state_is_tied_to_the_output_that_feeds_it():
    model = Net(lambda m, x, h: (x.sin(), m.cell(x, h)), cell=nn.RNNCell(4, 4))
    inputs = canonical(model, X[0], X[1]).graph.find_nodes(op="placeholder")
    assert [node.meta.get(STATE_OUTPUT) for node in inputs] == [None, 1]


def test_every_unsupported_operator_is_named_at_once():
    with pytest.raises(eq.Error, match=r"(?s)erfc in .*sinc in "):
        require_supported(canonical(lambda x: x.erfc() + x.sinc(), X).graph)


def test_a_freed_graph_runs_at_another_batch_size():
    model = function(lambda x: x.view(x.size(0), -1).sin())
    module = capture(model, (X,), {}).module
    free_batch(module)
    module.recompile()
    assert_same(model, module, torch.randn(5, 3, 4))
