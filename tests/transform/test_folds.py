"""Arithmetic with constants, and batch norm in both modes."""

import pytest
import torch
from float_graphs import assert_same, calls, canonical
from models import Net, trained
from torch import nn

from edgequant._capture import capture
from edgequant._ops import module_of, read
from edgequant._targets import Precision
from edgequant._transform.folds import fold_norm
from edgequant._transform.modes import give_norms_a_layer, plain_norms, to_inference

torch.manual_seed(0)
X, C = torch.randn(2, 4, 5, 6), torch.rand(4, 1, 1) + 0.5


def norm():
    return trained(nn.BatchNorm2d(4))


@pytest.mark.parametrize("layer", [nn.Conv2d(4, 4, 3, bias=False), nn.ConvTranspose2d(4, 4, 2, groups=2)], ids=str)
def test_a_norm_folds_into_the_layer_before_it(layer):
    model = nn.Sequential(layer, norm()).eval()
    module = capture(model, (X,), {}).module
    assert fold_norm(module.graph.output_node().all_input_nodes[0])
    module.recompile()
    assert len(calls(module)) == 1
    assert_same(model, module, X)


FOLDS = {
    "after a layer": (lambda m, x: 1 - (m.conv(x) * C - C), ["conv"]),
    "after a product with no bias": (lambda m, x: (x @ m.matrix + 2) * 3, ["linear"]),
    "not along another axis": (lambda m, x: m.conv(x) * torch.arange(6.0), ["conv", "mul"]),
    "not past a second reader": (lambda m, x: (y := m.conv(x)) * C + y, ["conv", "mul", "add"]),
    "into a layer of its own": (lambda m, x: (x.sin() - C) * C, ["sin", "conv"]),
}


@pytest.mark.parametrize("name", FOLDS)
def test_arithmetic_with_constants_folds(name):
    run, expected = FOLDS[name]
    assert calls(canonical(Net(run, conv=nn.Conv2d(4, 4, 1), matrix=torch.randn(6, 3)), X)) == expected


def test_nothing_folds_into_a_layer_of_another_precision():
    model = Net(lambda m, x: m.conv(x) * C, conv=nn.Conv2d(4, 4, 1))
    module = canonical(model, X, precision_of=lambda node: Precision() if module_of(node) else None)
    assert calls(module) == ["conv", "mul"]


def test_in_training_a_norm_stays_and_takes_in_what_follows():
    model = Net(lambda m, x: m.norm(m.conv(x)) * C + 1, conv=nn.Conv2d(4, 4, 1), norm=norm())
    assert calls(canonical(model, X, training=True)) == ["conv", "aten.batch_norm.default"]


def test_a_lone_norm_is_given_a_layer_with_a_bias():
    model = nn.Sequential(norm())
    module = canonical(model, X, training=True)
    give_norms_a_layer(module.graph)
    module.recompile()
    assert [call.bias is not None for call in map(read, module.graph.nodes) if call] == [True]
    assert_same(model, module, X)


def test_a_graph_exported_in_training_becomes_that_of_eval():
    model = nn.Sequential(norm(), nn.Dropout())
    module = torch.export.export(model, (X,)).module()
    plain_norms(module.graph)
    to_inference(module.graph)
    module.recompile()
    assert calls(module) == ["aten.batch_norm.default"]
    assert_same(model.eval(), module, X)
    assert module.get_buffer("0.num_batches_tracked") == 0
