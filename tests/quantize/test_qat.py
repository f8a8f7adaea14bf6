"""Training with quantization in the loop."""

import copy
import importlib
import itertools
import runpy
import socket
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from models import Net, trained
from qdq_graphs import aten, operators, ours, parameters, steps_apart, stock, structure
from torch import distributed, nn
from torchao.quantization.pt2e import (
    FusedMovingAvgObsFakeQuantize,
    MovingAveragePerChannelMinMaxObserver,
    move_exported_model_to_eval,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationSpec

import edgequant as eq
from edgequant._quantize.qdq import parse
from edgequant._verify.quality import sqnr_db

SHAPE = (3, 8, 6)


def network():
    def run(m, x):
        x = m.drop(F.hardswish(m.norm(m.conv(x))))
        x = F.max_pool2d(m.alone(x + m.side(x).sigmoid()), 2)
        return m.head(m.drop(m.flat_norm(m.hidden(x.view(x.size(0), -1)))).relu()) + m.offset

    torch.manual_seed(0)
    return Net(
        run,
        conv=nn.Conv2d(3, 4, 3, padding=1, bias=False),
        norm=trained(nn.BatchNorm2d(4, eps=0.3, momentum=0.4)),
        drop=nn.Dropout(0.25),
        side=nn.Conv2d(4, 4, 1),
        alone=trained(nn.BatchNorm2d(4)),
        hidden=nn.Linear(48, 8),
        flat_norm=trained(nn.BatchNorm1d(8)),
        head=nn.Linear(8, 3, bias=False),
        offset=torch.randn(3) / 10,
    ).eval()


def prepared_network():
    return eq.prepare(eq.trace(network(), (torch.ones(1, *SHAPE),), is_qat=True), eq.NeutronQuantizer(), is_qat=True)


def train(model, sizes, seed=0):
    torch.manual_seed(seed)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for size in sizes:
        x = torch.randn(size, *SHAPE) + (wanted := torch.randn(size, 3))[..., None, None]
        losses.append(F.mse_loss(model(x), wanted))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def decibels(exact, got):
    return sqnr_db(exact.detach().double().numpy(), got.detach().double().numpy())


def all_parameters(converted):
    return [parameters(qdq) for qdq in map(parse, converted.graph.nodes) if qdq]


@pytest.fixture(scope="module")
def tuned():
    prepared = prepared_network()
    return prepared, train(prepared, [16, 7, 32] * 20)


def test_it_learns_at_any_batch_size(tuned):
    prepared, losses = tuned
    assert losses[-10:].mean() < 0.6 * losses[:5].mean()
    assert all(parameter.grad is not None and parameter.grad.any() for parameter in prepared.parameters())


def test_the_converted_model_is_the_one_that_was_trained(tuned):
    prepared, x = copy.deepcopy(tuned[0]).eval(), torch.randn(32, *SHAPE)
    converted = eq.convert(prepared)
    assert decibels(prepared(x), converted(x)) > 33
    assert steps_apart(eq.lower(converted, x[:1], "neutron"), converted, x[:1]) <= 2


def test_it_has_the_operators_that_ptq_gives(tuned):
    after_ptq = ours(network(), (torch.randn(4, *SHAPE),), eq.NeutronQuantizer())
    assert structure(eq.convert(tuned[0])) == structure(after_ptq)


def test_the_users_model_is_left_alone():
    model = network()
    before = copy.deepcopy(model.state_dict())
    train(eq.prepare(eq.trace(model, (torch.randn(2, *SHAPE),), True), eq.NeutronQuantizer(), True), [4])
    assert not any(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_modes_keep_eps_momentum_and_the_dropout_rate():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(3, 4, 1), trained(nn.BatchNorm1d(4, eps=0.7, momentum=0.4)), nn.Dropout(0.2))
    x = 2 * torch.randn(64, 3, 20) + 1
    prepared = eq.prepare(eq.trace(model, (x,), is_qat=True), eq.NeutronQuantizer(is_qat=True))
    for _ in range(2):
        assert decibels(model.eval()(x), prepared.eval()(x)) > 18  # Ranges come from the statistics of batches.
        torch.manual_seed(1)
        expected = model.train()(x)
        torch.manual_seed(1)
        got = prepared.train()(x)
        assert decibels(expected, got) > 28 and (got == 0).float().mean() == pytest.approx(0.2, abs=0.03)
        torch.testing.assert_close(prepared.get_buffer("1.running_mean"), model[1].running_mean, rtol=0, atol=0.02)


def test_evaluation_changes_no_range(tuned):
    prepared = copy.deepcopy(tuned[0]).eval()
    before = all_parameters(eq.convert(prepared))
    prepared(10 * torch.randn(4, *SHAPE))
    assert all_parameters(eq.convert(prepared)) == before


def test_a_frozen_norm_stays_frozen():
    model, x = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3).eval(), nn.BatchNorm1d(3)), torch.randn(4, 3, 5)
    prepared = eq.prepare(eq.trace(model, (x,), is_qat=True), eq.NeutronQuantizer(), is_qat=True)
    prepared.train()(x)
    assert not prepared.get_buffer("1.running_mean").any() and prepared.get_buffer("2.running_mean").any()


def test_it_resumes_from_a_state_dict(tuned, tmp_path):
    first, second = copy.deepcopy(tuned[0]), prepared_network()
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert all_parameters(eq.convert(first)) == all_parameters(eq.convert(second))
    assert torch.equal(train(first, [5, 9], seed=3), train(second, [5, 9], seed=3))


def test_norms_that_start_at_zero_and_blocks_that_are_called_twice():
    block, x = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)), torch.randn(8, *SHAPE)
    nn.init.zeros_(block[1].weight)
    model = Net(lambda m, x: (y := x + m.block(x)) + m.block(y), block=block)
    prepared = eq.prepare(eq.trace(model, (x,), is_qat=True), eq.NeutronQuantizer(), is_qat=True)
    optimizer = torch.optim.SGD(prepared.parameters(), lr=0.1)
    for _ in range(30):
        optimizer.zero_grad()
        F.mse_loss(prepared(x), 0.5 * x).backward()
        optimizer.step()
    assert len(list(prepared.parameters())) == 4 and prepared.get_parameter("block.1.weight").abs().min() > 0
    assert decibels(prepared.eval()(x), eq.convert(prepared)(x)) > 33


@pytest.mark.parametrize("route", [stock, ours])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d])
def test_batch_norm_is_gone_and_the_bias_is_int32(kind, per_channel, route):
    torch.manual_seed(0)
    norm, x = (
        (nn.BatchNorm1d, torch.randn(8, 4, 9)) if "1d" in kind.__name__ else (nn.BatchNorm2d, torch.randn(8, 4, 5, 6))
    )
    model = nn.Sequential()
    for (bias, affine), groups in zip(itertools.product([False, True], repeat=2), (1, 2, 1, 4), strict=True):
        layer = kind(4, 4, 3, padding=1, bias=bias, groups=groups)
        model.extend([layer, trained(norm(4, affine=affine, momentum=1.0)), nn.ReLU(inplace=True)])
    config = eq.get_symmetric_quantization_config(is_per_channel=per_channel, is_qat=True)
    converted = route(model, (x,), eq.TOSAQuantizer("TOSA-1.0+INT").set_global(config), qat=True)
    nodes = operators(converted)
    assert [node.target for node in nodes[1::2]] == [aten.relu.default] * 4 and len(nodes) == 8
    assert [parse(node.args[2]).dtype for node in nodes[::2]] == [torch.int32] * 4
    assert decibels(model.train()(x), converted(x)) > 20
    assert not any("running" in name or "tracked" in name for name in converted.state_dict())


def test_torchaos_fake_quantizers_and_mode_switch_on_the_stock_route():
    fake = FusedMovingAvgObsFakeQuantize
    by_channel = fake.with_args(observer=MovingAveragePerChannelMinMaxObserver)
    activation = QuantizationSpec(torch.int8, fake.with_args(eps=2**-12), -128, 127, torch.per_tensor_affine)
    weight = QuantizationSpec(torch.int8, by_channel, -127, 127, torch.per_channel_symmetric, 0)
    quantizer = eq.NeutronQuantizer().set_global(eq.QuantizationConfig(activation, activation, weight, None, True))
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, 0.5, 1.0), nn.ReLU()), torch.randn(8, *SHAPE)
    prepared = prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x[:5])
    prepared(x).sum().backward()
    assert fake in set(map(type, prepared.modules()))
    converted = convert_pt2e(move_exported_model_to_eval(prepared))
    assert [node.target for node in operators(converted)] == [aten.conv2d.default, aten.relu.default]
    assert decibels(model.eval()(x), converted(x)) > 25


def test_a_float_layer_folds_its_norm_too():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)), torch.randn(8, *SHAPE)
    first, second = operators(ours(model, (x,), eq.NeutronQuantizer().set_module_name("0", None), qat=True))
    assert parse(first.args[1]) is None and parse(second.args[1])


def train_as_one_of_two(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/meeting", timedelta(minutes=3), rank=rank, world_size=2)
    wrapped = nn.parallel.DistributedDataParallel(prepared_network())
    losses = train(wrapped, [6, 4, 8], seed=rank)
    torch.save((losses, all_parameters(eq.convert(wrapped))), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.exhaustive
def test_two_processes_end_with_identical_scales(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name.startswith("lo")))
    importable = importlib.import_module("test_qat").train_as_one_of_two
    other = torch.multiprocessing.spawn(importable, (tmp_path,), nprocs=1, join=False, daemon=True)
    train_as_one_of_two(1, tmp_path)
    other.join()
    (first_losses, first), (second_losses, second) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert not torch.equal(first_losses, second_losses)
    assert first == second


@pytest.mark.exhaustive
def test_the_example_fine_tunes_and_deploys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "qat.py"))
    assert results["after"] > max(results["before"], 0.85)
    assert (tmp_path / "out" / "qat" / "model.tflite").exists()
