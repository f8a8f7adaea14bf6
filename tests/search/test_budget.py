import itertools
import math

import numpy as np
import pytest
import torch
from models import sqnr
from torch import nn

import edgequant as eq
from edgequant._search import search as searching
from edgequant._search.allocation import Allocation, Menu, ladder, most_accurate

NPU = "ethos-u55-128"
SAMPLES, FRESH = torch.randn(160, 8, 6, 6, generator=torch.Generator().manual_seed(0)).split([120, 40])


@pytest.fixture(scope="module")
def model():
    """Layer 0 is small, so its bits are cheap, and layer 5 holds most of the weights."""
    torch.manual_seed(0)
    convolutions = nn.Conv2d(8, 16, 1), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, 48)).eval()


@pytest.fixture(scope="module")
def offset_model():
    """Layer 2's result lies on an offset, which layer 3 takes off again. 8 bits are too few between them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), *(nn.Conv2d(8, 8, 2) for _ in range(3))).requires_grad_(False)
    model[2].bias += 8
    model[3].bias -= model[3].weight.sum((1, 2, 3)) * 8
    return model.eval()


@pytest.fixture
def npu(tmp_path):
    """Without the slower formats, which a search does not look at."""
    pytest.importorskip("ethosu")
    (tmp_path / "npu.toml").write_text(f'extends = "{NPU}"\nformats = ["tflite", "vela"]\n')
    return tmp_path / "npu.toml"


def precisions(build):
    return {layer.module: layer.precision for layer in build.report.layers if layer.flash_bytes}


def fresh_db(model, build):
    return sqnr(model, build, [(x[None],) for x in FRESH])[0]


def test_costs_are_met_by_vela_s_figures_beat_one_width_for_all_and_replay(model, npu, tmp_path):
    uniform = eq.compile(model, SAMPLES, npu, precision="a8w4")
    flash, cycles = uniform.report.npu.flash_kib * 1.05, uniform.report.npu.cycles * 1.05
    build = eq.compile(model, SAMPLES, NPU, budget=eq.Budget(flash_kib=flash, cycles=cycles))
    figures = build.report.npu
    assert 0.9 * flash < figures.flash_kib <= flash and figures.cycles <= cycles
    assert [goal.reached for goal in build.report.goals] == [figures.flash_kib, figures.cycles]
    assert precisions(build)["0"][-1] > precisions(build)["5"][-1]
    assert fresh_db(model, build) > fresh_db(model, uniform) + 1
    build.save(tmp_path)
    assert eq.compile(model, SAMPLES, NPU, recipe=tmp_path / "recipe.toml").files == build.files


def test_a_floor_is_kept_on_held_out_samples_with_fewer_bits_and_overrides_stand(model, npu):
    build = eq.compile(model, SAMPLES, npu, effort="fast", overrides={"2": "a8w7"}, budget=eq.Budget(min_sqnr_db=20))
    assert 20 <= build.report.sqnr_db < 27 and "held-out" in build.report.measured_on and fresh_db(model, build) > 19
    assert precisions(build)["2"] == "a8w7" and precisions(build)["5"] in ("a8w4", "a8w5")


@pytest.mark.exhaustive
def test_vela_plans_for_the_sram_that_there_is(npu, tmp_path):
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Conv2d(4, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 1)).eval()
    samples = torch.randn(20, 4, 40, 40)
    limit = eq.compile(wide, samples, npu, effort="fast").report.npu.sram_kib * 0.6
    build = eq.compile(wide, samples, npu, effort="fast", budget=eq.Budget(sram_kib=limit))
    assert build.report.npu.sram_kib <= limit
    build.save(tmp_path)
    assert eq.compile(wide, samples, npu, effort="fast", recipe=tmp_path).files["vela"] == build.files["vela"]


@pytest.mark.exhaustive
def test_the_plain_model_s_own_costs_are_a_budget_that_it_meets(model, npu):
    options = {"effort": "fast", "precision": "a16w8"}
    plain = eq.compile(model, SAMPLES, npu, **options).report
    budget = eq.Budget(flash_kib=plain.npu.flash_kib, cycles=plain.npu.cycles, sram_kib=100)
    assert eq.compile(model, SAMPLES, npu, budget=budget, **options).report.precision == "a16w8"


def test_a_cost_that_cannot_be_met_gives_the_closest(model, npu):
    with pytest.raises(eq.Error, match=r"closest result \(a8w2, SQNR .*flash_kib \d.*for at most 3\b"):
        eq.compile(model, SAMPLES, npu, effort="fast", budget=eq.Budget(flash_kib=3))


def test_flash_that_the_weights_alone_pass_is_refused_before_the_data_is_read(model):
    batches = iter(SAMPLES.split(1))
    with pytest.raises(eq.Error, match="weights alone take over"):
        eq.compile(model, batches, budget=eq.Budget(flash_kib=1))
    assert len(list(batches)) > 100


def test_bits_that_save_nothing_are_kept_and_16_are_used_only_when_needed(model):
    plain = eq.compile(model, SAMPLES, budget=eq.Budget(min_sqnr_db=10))
    assert plain.report.precision == "a8w8"
    floor = plain.report.sqnr_db + 3
    build = eq.compile(model, SAMPLES, budget=eq.Budget(min_sqnr_db=floor))
    assert build.report.sqnr_db >= floor and "a16w8" in precisions(build).values()
    with pytest.raises(eq.Error, match=r"cannot be met.*\(a16w8, .*sqnr_db \d\d\..*for at least 90"):
        eq.compile(model, SAMPLES, budget=eq.Budget(min_sqnr_db=90))


def test_a_floor_holds_with_its_margin_on_fresh_data():
    torch.manual_seed(0)
    small = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1)).eval()
    build = eq.compile(small, torch.randn(100, 4), budget=eq.Budget(min_sqnr_db=38))
    assert build.report.goals[0].reached == build.report.sqnr_interval[0] >= 38
    assert sqnr(small, build, [(torch.randn(1000, 4),)])[0] >= 38


def test_held_out_samples_that_reject_a_choice_get_a_safer_one_and_a_note(model, monkeypatch):
    plain = eq.compile(model, SAMPLES, effort="fast").report.sqnr_interval[0]
    honest = searching.least_sqnr_db
    monkeypatch.setattr(searching, "least_sqnr_db", lambda measured: honest(measured) - 3)
    report = eq.compile(model, SAMPLES, effort="fast", budget=eq.Budget(min_sqnr_db=plain - 1.5)).report
    assert report.sqnr_interval[0] >= plain + 1.5 and any("rejected" in note for note in report.notes)


def test_a_limit_that_is_already_met_buys_no_16_bits_for_a_model_that_8_serve(model):
    assert eq.compile(model, SAMPLES, effort="fast", budget=eq.Budget(flash_kib=100)).report.precision == "a8w8"


def test_16_bits_go_only_where_they_are_needed_and_are_noted(offset_model):
    report = eq.compile(offset_model, SAMPLES, effort="fast", budget=eq.Budget(flash_kib=100)).report
    assert [layer.module for layer in report.layers if layer.precision == "a16w8"] == ["2", "3"]
    assert any("2 of 5 layers 16-bit" in note for note in report.notes)


def test_a_floor_needs_a_sample_to_hold_out(model):
    with pytest.raises(eq.Error, match="so few leave none"):
        eq.compile(model, SAMPLES[:1], budget=eq.Budget(min_sqnr_db=10))


@pytest.mark.exhaustive
def test_at_the_best_effort_the_final_candidate_has_that_effort(model):
    build = eq.compile(model[:1], SAMPLES, effort="best", budget=eq.Budget(min_sqnr_db=20))
    assert (build.report.effort, build.report.precision) == ("best", "a8w8")


def test_a_failure_at_16_bits_leaves_the_search_at_8_and_says_so(offset_model, monkeypatch):
    solve = searching.solve

    def refusing(problem, *rest):
        if problem.options.effort != "fast" and any(
            each.activation_bits == 16 for each in problem.options.selection.precisions()
        ):
            raise eq.Error("No kernel.")
        return solve(problem, *rest)

    monkeypatch.setattr(searching, "solve", refusing)
    report = eq.compile(offset_model, SAMPLES, budget=eq.Budget(flash_kib=100)).report
    assert report.precision == "a8w8" and "The search left out 16-bit activations (No kernel)." in report.notes


def test_uint8_ports_stay_8_bits_wide(model):
    build = eq.compile(model, SAMPLES, effort="fast", io="uint8", budget=eq.Budget(flash_kib=100))
    assert {port.dtype for port in build.report.interface} == {"uint8"}


@pytest.mark.exhaustive
def test_the_arena_of_tflite_micro_limits_the_16_bit_layers(model):
    pytest.importorskip("tflite_micro")
    limit = eq.compile(model, SAMPLES, "tflite-micro", effort="fast").report.arena_bytes / 1024
    build = eq.compile(model, SAMPLES, "tflite-micro", effort="fast", budget=eq.Budget(sram_kib=limit))
    assert build.report.arena_bytes / 1024 <= limit


def test_a_metric_is_given_the_float_model_and_then_real_builds(model, npu):
    given, gradients, expected = [], [], model(FRESH).detach()

    def metric(candidate):
        given.append(type(candidate))
        gradients.append(torch.is_grad_enabled())
        return 1 - (candidate(FRESH) - expected).norm() / expected.norm()

    build = eq.compile(model, SAMPLES, npu, effort="fast", budget=eq.Budget(metric=metric, max_drop=0.1))
    assert given[0] is nn.Sequential and set(given[1:]) == {eq.Build} and not any(gradients)
    assert 0.9 <= metric(build) < 0.96 and build.report.goals[0].reached == pytest.approx(float(metric(build)))


@pytest.mark.exhaustive
def test_a_wrong_cost_model_is_corrected_by_the_real_file(model, npu, monkeypatch):
    honest = searching.narrow_costs
    monkeypatch.setattr(searching, "narrow_costs", lambda *args: honest(*args) * [[[0.6]], [[1]], [[1]]])
    monkeypatch.setattr(searching, "other_costs", lambda _: np.zeros(3))
    assert (
        14 < eq.compile(model, SAMPLES, npu, effort="fast", budget=eq.Budget(flash_kib=17)).report.npu.flash_kib <= 17
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "is empty"),
        ({"flash_kib": 0}, "more than 0"),
        ({"cycles": "1M"}, "finite number"),
        ({"sram_kib": True}, "finite number"),
        ({"min_sqnr_db": math.nan}, "finite number"),
        ({"max_drop": 0.1}, "together"),
        ({"metric": len}, "together"),
        ({"metric": len, "max_drop": -1}, "may fall"),
        ({"metric": "accuracy", "max_drop": 1}, "must be a function"),
        ({"metric": lambda _: None, "max_drop": 1}, "one finite number"),
        ({"cycles": 1e6}, "cycles cannot be measured for target litert"),
        ({"sram_kib": 64}, "sram_kib cannot be measured"),
    ],
)
def test_a_budget_that_makes_no_sense(model, fields, cause):
    with pytest.raises(eq.Error, match=cause):
        eq.compile(model, SAMPLES, budget=eq.Budget(**fields))


@pytest.mark.parametrize("seed", range(4))
def test_the_allocation_is_near_the_best_of_all_that_fit(seed):
    random, bits = np.random.default_rng(seed), np.array([2, 4, 6, 8])
    costs = random.uniform(1, 9, (3, 4, 1, 1)) * np.array([[1], [1.3]]) * bits
    errors = np.outer(random.uniform(0.1, 9, 4), 4.0**-bits)
    menu = Menu(costs, np.zeros(3), errors, random.uniform(0, 1e-3, 3), np.eye(3, 4, dtype=bool), 0.0)
    limits = menu.totals(menu.plain) * [0.8, 0.85, 1]
    everything = itertools.product(itertools.product(range(4), repeat=4), itertools.product((False, True), repeat=4))
    fitting = [choice for choice in itertools.starmap(Allocation, everything) if (menu.totals(choice) <= limits).all()]
    chosen, rungs = most_accurate(menu, limits), ladder(menu, limits)
    assert {chosen, *rungs} <= set(fitting) and rungs == sorted(rungs, key=menu.sqnr_db)
    assert menu.sqnr_db(chosen) > max(map(menu.sqnr_db, fitting)) - 1.5
