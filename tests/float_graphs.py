"""Tiny float graphs, for the tests of one pass."""

import torch
from models import Net, tensors
from torch import nn

from edgequant._capture import capture
from edgequant._ops import is_constant, read
from edgequant._targets import load_target
from edgequant._transform import canonicalize


def canonical(model, *inputs, target="litert", **options):
    """The canonical graph of a module or a function, which is checked to compute the same."""
    model = (model if isinstance(model, nn.Module) else function(model)).eval()
    module = capture(model, inputs, {}).module
    canonicalize(module, load_target(target), **options)
    assert_same(model, module, *inputs)
    return module


@torch.no_grad()
def assert_same(model, module, *inputs):
    wanted, got = (tensors(each(*(x.clone() for x in inputs))) for each in (model, module))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


def calls(module):
    """Each operator that is left, by its record's name if it has one."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function" and not is_constant(node)]
    return [call.op.name if (call := read(node)) else str(node.target) for node in nodes]


def function(run):
    return Net(lambda _, *inputs: run(*inputs))
