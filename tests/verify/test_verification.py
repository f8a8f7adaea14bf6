"""Each link of verification must catch a fault that is put in on purpose."""

import pytest
import torch
from models import Net, small_cnn, uniform

import edgequant as eq
from edgequant._backends.tflite import backend as tflite, operators
from edgequant._lower import layout

DATA = uniform(8, 3, 12, 10)


def test_a_right_file_is_within_one_step_in_every_runtime():
    checks = eq.compile(small_cnn(), DATA, "tflite-micro", effort="fast").report.checks
    assert len({check.runtime for check in checks}) == 3
    assert all(check.tensors >= 5 and check.worst_steps <= 1 for check in checks)


def test_a_wrong_operator_is_named(monkeypatch):
    def as_average(node):
        operator = operators._pool(node)
        return operators.Operator("AVERAGE_POOL_2D", operator.inputs, operator.options)

    monkeypatch.setitem(operators._WRITERS, "max_pool", as_average)
    with pytest.raises(eq.Error, match=r"integer steps from the simulation at max_pool in 3 "):
        eq.compile(small_cnn(), DATA, effort="fast")


@pytest.mark.parametrize("target", ["litert", "tosa"])
def test_a_wrong_layout_is_caught(target, monkeypatch):
    right = layout._reordered

    def mirrored(attrs, order):
        return right(attrs | ({"widths": [pair[::-1] for pair in attrs["widths"]]} if "widths" in attrs else {}), order)

    monkeypatch.setattr(layout, "_reordered", mirrored)
    model = Net(lambda m, x: m.conv(torch.nn.functional.pad(x, (2, 0, 0, 2), value=1.0)), conv=torch.nn.Conv2d(3, 2, 1))
    with pytest.raises(eq.Error, match="from the simulation"):
        eq.compile(model, DATA, target, effort="fast")


def test_a_file_that_does_not_load_is_an_error(monkeypatch):
    monkeypatch.setitem(operators._VERSIONS, "CONV_2D", (99, 99))
    with pytest.raises(eq.Error, match="LiteRT does not load"):
        eq.compile(small_cnn(), DATA, effort="fast")


def test_the_bytes_that_are_written_are_the_ones_checked(monkeypatch):
    right = tflite.write

    def damaged(graph, taps=()):
        weight = graph.nodes[0].inputs[1].values.tobytes()
        return right(graph, taps) if taps else right(graph).replace(weight, weight[::-1])

    monkeypatch.setattr(tflite, "write", damaged)
    with pytest.raises(eq.Error, match="other results"):
        eq.compile(small_cnn(), DATA, effort="fast")


def test_a_graph_that_differs_from_its_model_is_an_error():
    model = Net(lambda _, x: x * (1.01 if torch.compiler.is_exporting() else 1.0) + 1)
    with pytest.raises(eq.Error, match="model's own result"):
        eq.compile(model, DATA, effort="fast")
