"""The user's model stays as it was, and what the data leaves open is said."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import edgequant as eq
from edgequant._data.models import borrowed, runnable
from edgequant._data.samples import Samples

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
SEQUENCES = X.repeat(5, 1).roll(1).reshape(32, 5, 4)


def bound(model, data, example=None):
    return Samples(runnable(model), data, example, None).binding


class Smooths(nn.Linear):
    last = None

    def forward(self, x):
        last, self.last = x if self.last is None else self.last, x
        return super().forward(x + last)


class Untidy(nn.Linear):
    """None of what it keeps is a state."""

    def __init__(self):
        super().__init__(4, 2)
        self.offsets, self.seen, self.lock = None, [], threading.Lock()

    def forward(self, x):
        if self.offsets is None:
            self.offsets = torch.from_numpy(torch.arange(2.0).numpy())
        self.seen.append(x.shape)
        return super().forward(x) + self.offsets


class Merges(Untidy):
    def train(self, mode=True):
        self.weight.data += float(self.training) - mode
        super().train(mode)


def test_a_state_in_a_plain_attribute_is_refused():
    model = Smooths(4, 4).eval()
    with pytest.raises(eq.Error, match="keeps a state in a plain attribute"):
        eq.compile(model, X)
    assert "last" not in vars(model)


@pytest.mark.parametrize("kind", [Untidy, Merges])
def test_a_model_is_compiled_as_after_eval_and_left_as_it_was_even_under_autocast(kind):
    model = kind()
    weight = model.weight.detach().clone()
    with torch.autocast("cpu"):
        build = eq.compile(model, X, effort="fast")
    assert model.training and model.offsets is None and model.seen == [] and torch.equal(model.weight, weight)
    model.eval()
    torch.testing.assert_close(build(X), model(X), atol=0.15, rtol=0)


def test_parameters_that_forward_changes_come_back():
    model = nn.Embedding(4, 8, max_norm=0.1)
    weight = model.weight.detach().clone()
    with borrowed(model):
        model(torch.arange(4))
        model.weight.data = model.weight * 2
    assert torch.equal(model.weight, weight)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_that_are_derived_are_copied_and_those_that_are_lazy_refused():
    model = nn.utils.weight_norm(nn.Linear(4, 2)).half()
    assert bound(model, X).result.dtype == torch.float32 and model.bias.dtype == torch.float16
    with pytest.raises(eq.Error, match="weight is lazy"):
        eq.compile(lazy := nn.LazyLinear(2), X)
    assert isinstance(lazy, nn.LazyLinear)


GRU, LINEAR = nn.GRU(4, 8, batch_first=True), nn.Linear(4, 2)


class Optional(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "data", "example", "shape", "note"),
    [
        (GRU, TensorDataset(SEQUENCES, torch.zeros(32, dtype=torch.long)), None, (1, 5, 4), None),
        (GRU, SEQUENCES, None, (1, 5, 4), None),
        (GRU, list(SEQUENCES), None, (1, 4), "mixes values along that axis"),
        (nn.GRU(4, 8), SEQUENCES, None, (1, 5, 4), "mixes values along that axis"),
        (LINEAR, list(SEQUENCES), None, (1, 4), None),
        (LINEAR, TensorDataset(SEQUENCES), None, (1, 4), "[5, 4] was taken for a batch"),
        (nn.Bilinear(4, 4, 2), {"imu": X, "mic": -X}, None, (1, 4), "'imu' as input1, 'mic' as input2"),
        (nn.Bilinear(4, 4, 2), {"input2": X, "input1": -X, "label": X[:, 0]}, None, (1, 4), None),
        (Optional(4, 2), {"x": X, "msk": X > 0}, None, (1, 4), "['msk'] feed no argument"),
        (LINEAR, (X * 8000).short(), X[:1], (1, 4), "int16"),
    ],
    ids=range(10),
)
def test_a_guess_gets_a_note_and_plain_data_none(model, data, example, shape, note):
    binding = bound(model, data, example)
    assert binding.tensors[0].shape == shape
    assert [note in line for line in binding.notes] == [True] if note else not binding.notes


def test_a_path_takes_any_form_of_example(tmp_path):
    (path := tmp_path / "x.csv").write_text("1,2,3,4\n5,6,7,8\nEnd of log")
    binding = bound(LINEAR, path, {"input": X[:2]})
    assert binding.tensors[0].shape == (2, 4) and "Line 3 was passed over" in binding.notes[0]
    with pytest.raises(eq.Error, match=r"torch\.zeros"):
        bound(LINEAR, path, (1, 4))
