"""Dead channels and merged layers: the same results from less."""

import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from float_graphs import canonical
from models import Net, trained
from torch import nn

import edgequant as eq
from edgequant._capture import run_stacked
from edgequant._ops import Weighted, module_of, read, shape_of
from edgequant._transform.dead_channels import remove_dead_channels
from edgequant._transform.merges import merge_layers
from edgequant._transform.silent_branches import remove_silent_branches

IMAGE = (1, 3, 8, 6)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def weights_after(model, change):
    """The shape of each layer's weight, once the changed graph has given the model's results on large inputs too."""
    module = canonical(model.eval(), torch.zeros(IMAGE))
    change(module)
    for x in torch.randn(IMAGE), 1e3 * torch.randn(IMAGE):
        exact = model(x)
        assert (run_stacked(module, [x[None]])[0][0] - exact).norm() <= 1e-5 * exact.norm()
    layers = (call for node in module.graph.nodes if isinstance(call := read(node), Weighted))
    return {module_of(call.node): shape_of(call.weight) for call in layers}


def widths(model, multiple=1):
    shapes = weights_after(model, lambda module: remove_dead_channels(module, [torch.zeros(IMAGE)], multiple))
    return {name: shape[0] for name, shape in shapes.items()}


def chain(*between, reader=None):
    return nn.Sequential(nn.Conv2d(3, 8, 3), *between, reader or nn.Conv2d(8, 4, 1))


def residual(gain, shift=0.0):
    branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    branch[3].weight.fill_(gain), branch[3].bias.fill_(shift)
    return Net(lambda m, x: ((y := m.stem(x)) + m.branch(y)).relu(), stem=nn.Conv2d(3, 4, 1), branch=branch).eval()


@pytest.mark.parametrize(("gain", "shift", "layers"), [(0, 0, 1), (1e-4, 0, 3), (0, 0.1, 3)])
def test_only_a_branch_of_zeros_goes(gain, shift, layers):
    assert len(weights_after(residual(gain, shift), remove_silent_branches)) == layers


def test_a_recipe_may_name_a_silent_branch(tmp_path):
    layers = "".join(f'"{name}" = "a8w8"\n' for name in ("", "stem", "branch.0", "branch.1", "branch.2"))
    (tmp_path / "recipe.toml").write_text(f'format_version = 1\nprecision = "a8w8"\n[layers]\n{layers}')
    build = eq.compile(residual(0), torch.randn(8, *IMAGE[1:]), effort="fast", recipe=tmp_path / "recipe.toml")
    assert build.report.operators == {"CONV_2D": 1} and "only add zeros" in " ".join(build.report.notes)


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_faint_branch_keeps_a_scale_that_xnnpack_adds(effort):
    build = eq.compile(residual(1e-5), torch.randn(20, *IMAGE[1:]), effort=effort)
    engine = Interpreter(model_content=build.files["tflite"])
    [add] = (each for each in engine._get_ops_details() if each["op_name"] == "ADD")
    scales = {each["index"]: each["quantization"][0] for each in engine.get_tensor_details()}
    assert min(scales[x] for x in add["inputs"]) > scales[add["outputs"][0]] / 1024 and build.report.sqnr_db > 33


def test_a_constant_channel_goes_into_the_next_bias():
    model = chain(trained(nn.BatchNorm2d(8)), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8), nn.MaxPool2d(2))
    model[1].weight[[1, 6]] = 1e-20
    assert widths(model) == {"0": 6, "3": 6, "5": 4}
    assert widths(model, multiple=4)["0"] == 8


def test_a_constant_that_padding_would_show_stays_unless_it_is_zero():
    model = chain(nn.ReLU(), reader=nn.Conv2d(8, 4, 3, padding=1))
    model[0].weight[:2], model[0].bias[:2] = 0, torch.tensor([1.0, -1.0])
    assert widths(model)["0"] == 7


def test_an_unread_channel_goes_with_what_only_it_reads():
    model = chain(nn.ReLU(), nn.Conv2d(8, 5, 1), nn.Tanh(), nn.Flatten(), reader=nn.Linear(120, 4))
    model[5].weight[:, 24:48], model[2].weight[[0, 2, 3, 4], 7] = 0, 0
    assert widths(model) == {"0": 7, "2": 4, "5": 4}


def test_only_bounds_show_that_a_clamp_is_never_passed():
    """The first channel wakes for rare inputs, and the second for none."""
    model = chain(nn.ReLU6(), nn.Conv2d(8, 6, 1), nn.ReLU(), reader=nn.Conv2d(6, 4, 1))
    model[2].weight[:2], model[2].bias[:2] = 1, torch.tensor([-47.0, -49.0])
    assert widths(model)["2"] == 5


def test_a_faint_channel_that_is_amplified_later_stays():
    model = chain(nn.ReLU())
    model[0].weight[0] *= 1e-12
    model[0].bias[0] *= 1e-12
    model[2].weight[:, 0] *= 1e12
    assert widths(model)["0"] == 8


def test_channels_are_followed_through_sums_and_joins():
    def run(m, x):
        x = m.stem(x).relu()
        return m.head(torch.cat([nn.functional.pad(x + m.branch(x), (1, 0))[..., 1:], m.side(x)], 1).mean((2, 3)))

    model = Net(run, stem=nn.Conv2d(3, 6, 1), branch=nn.Conv2d(6, 6, 1), side=nn.Conv2d(6, 4, 1), head=nn.Linear(10, 2))
    for layer in model.branch, model.side, model.head:
        layer.weight[:, 2] = 0
    model.head.weight[:, [3, 7]] = 0  # Of the sum, but the branches still read it; and of the side.
    assert widths(model) == {"stem": 5, "branch": 5, "side": 3, "head": 2}


def repvgg():
    parts = {"wide": nn.Conv2d(3, 3, 3, padding=1), "narrow": nn.Conv2d(3, 3, 1), "norm": trained(nn.BatchNorm2d(3))}
    return Net(lambda m, x: (m.wide(x) + m.narrow(x) + m.norm(x) + x).relu(), **parts)


@pytest.mark.parametrize(
    "make, left",
    [
        (repvgg, {"wide": (3, 3, 3, 3)}),
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 4, 1)), {"1": (4, 3, 3, 3)}),
        (lambda: nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 5)), {"1": (5, 6)}),
        (lambda: nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 6)), {"0": (2, 6), "1": (6, 2)}),
        (
            lambda: nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 1, padding=1)),
            {"0": (8, 3, 1, 1), "1": (4, 8, 1, 1)},
        ),
    ],
)
def test_layers_merge_where_that_is_exact_and_cheaper(make, left):
    assert weights_after(make(), lambda module: merge_layers(module, lambda *_: True)) == left


def test_the_report_says_what_went_and_an_override_keeps_layers_apart(tmp_path):
    model, samples = nn.Sequential(repvgg(), chain(nn.ReLU())).eval(), torch.randn(20, *IMAGE[1:])
    model[1][0].weight[:4] = 0
    notes = " ".join(eq.compile(model, samples, effort="fast").report.notes)
    assert "merged, into 0.wide" in notes and "4 of the 8 in 1.0" in notes
    assert eq.compile(model, samples, effort="fast", overrides={"0.narrow": "a8w4"}).report.operators["CONV_2D"] == 4
    (tmp_path / "recipe.toml").write_text('format_version = 1\n[layers]\n"0.narrow" = "a8w8"\n"0.wide" = "a8w8"\n')
    assert eq.compile(model, samples, effort="fast", recipe=tmp_path).report.operators["CONV_2D"] == 3
