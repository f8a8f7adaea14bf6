"""Tiny models, and one comparison of a build with torch."""

import torch
from torch import nn

from edgequant._verify.quality import sqnr_db


class Net(nn.Module):
    """A model from a function of (self, *inputs) and its named parts."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(part))

    def forward(self, *inputs):
        return self.run(self, *inputs)


def trained(norm):
    """A fresh norm is almost the identity, which hides every folding fault."""
    if getattr(norm, "running_mean", None) is not None:
        norm.running_mean.uniform_(-0.3, 0.3)
        norm.running_var.uniform_(0.3, 1.5)
    for name, low, high in (("weight", 0.6, 1.6), ("bias", -0.5, 0.5)):
        if getattr(norm, name, None) is not None:
            getattr(norm, name).data.uniform_(low, high)
    return norm


def small_cnn():
    """Takes [N, 3, 12, 10], and gives [N, 5]."""
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), trained(nn.BatchNorm2d(8)), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 5)),
    ).eval()


def uniform(*shape, low=-1.0, high=1.0):
    return torch.empty(shape).uniform_(low, high)


def tensors(result):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


@torch.no_grad()
def sqnr(model, build, samples):
    """For each output, in dB, over `samples`: a list of argument tuples."""
    pairs = [zip(tensors(model(*(x.clone() for x in s))), tensors(build(*s)), strict=True) for s in samples]
    decibels = []
    for output in zip(*pairs, strict=True):
        assert all(exact.shape == got.shape for exact, got in output)
        decibels.append(sqnr_db(*(torch.stack(side).double().numpy() for side in zip(*output, strict=True))))
    return decibels
