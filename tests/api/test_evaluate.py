from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import edgequant as eq
from edgequant._report.report import Core
from edgequant._verify.evaluation import _costs

torch.manual_seed(0)
MODEL, X = nn.Linear(6, 3).eval().requires_grad_(False), torch.randn(41, 6)
Y = torch.cat([MODEL(X).argmax(1)[:30], torch.zeros(11, dtype=torch.long)])
NAMES = ["cat", "dog", "eel"]


@pytest.fixture(scope="module")
def build():
    """Coarse enough to change some answers, and with a batch that does not divide the data."""
    return eq.compile(MODEL, X, example_inputs=X[:2], precision="a8w2", effort="fast")


def in_folders(root):
    for index, (x, y) in enumerate(zip(X, Y, strict=True)):
        (root / NAMES[y]).mkdir(exist_ok=True)
        np.save(root / NAMES[y] / f"{index}.npy", x)
    return root


def in_npz(root):
    np.savez(root / "data.npz", x=X, y=Y)
    return root / "data.npz"


def in_csv(root):
    rows = (",".join([NAMES[y], *map(str, x.tolist())]) for x, y in zip(X, Y, strict=True))
    (root / "data.csv").write_text("\n".join(["class,a,b,c,d,e,f", *rows]))
    return root / "data.csv"


FORMS = {
    "stacks": lambda _: (X, Y),
    "arrays, one-hot": lambda _: (X.numpy(), np.eye(3)[Y]),
    "a loader": lambda _: DataLoader(TensorDataset(X, Y), 7),
    "single samples": lambda _: zip(X, Y.tolist(), strict=True),
    "dicts": lambda _: [{"input": X[:9], "label": Y[:9]}, {"input": X[9:], "label": Y[9:]}],
    "class folders": in_folders,
    "npz": in_npz,
    "csv": in_csv,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_labels_gives_the_same_figures(build, form, tmp_path):
    result, exact, got = eq.evaluate(build, MODEL, FORMS[form](tmp_path)), MODEL(X), build(X)
    changed = exact.argmax(1) != got.argmax(1)
    assert result.samples == 41 and len(result.changed) == changed.sum() > 0
    assert result.agreement == pytest.approx(1 - changed.float().mean().item())
    assert result.accuracy == pytest.approx((got.argmax(1) == Y).float().mean().item())
    assert result.float_accuracy == pytest.approx((exact.argmax(1) == Y).float().mean().item())
    assert result.sqnr_db == pytest.approx(20 * torch.log10(exact.norm() / (exact - got).norm()).item(), abs=1e-3)


def test_without_labels_there_is_no_accuracy_and_they_may_come_apart(build):
    result = eq.evaluate(build, MODEL, X)
    assert result.accuracy is result.float_accuracy is None and result.agreement < 1
    named = eq.evaluate(build, MODEL, X, labels=[NAMES[::-1][y] for y in Y], classes=NAMES[::-1])
    assert named.accuracy == eq.evaluate(build, MODEL, (X, Y)).accuracy
    change = named.changed[0]
    assert (change.float_answer, change.label) == (MODEL(X[change.sample]).argmax(), Y[change.sample])


@pytest.mark.parametrize("others", [Y + 1, X[:, :3], X[:, 0]], ids=["from 1", "three values", "one value"])
def test_what_comes_with_the_data_and_is_no_class_gives_a_note(build, others):
    result = eq.evaluate(build, MODEL, (X, others))
    assert result.accuracy is None and "labels were not used" in result.notes[0]


def test_the_costs_of_c_are_those_on_its_core_and_never_the_size_of_its_text(build):
    report = replace(build.report, file_bytes={"model.c": 99_000}, arena_bytes=512)
    assert _costs(report)[:3] == (None, 0.5, None)
    assert _costs(replace(report, core=Core("cortex-m4", 700, 64, 2048)))[:3] == (2, 0.5, 700)


def test_several_builds_make_one_table(build):
    results = eq.evaluate([build, eq.compile(MODEL, X, effort="fast")], MODEL, (X, Y))
    header, in_float, coarse, fine = str(results).splitlines()[:4]
    assert header.split() == ["41", "samples", "Top-1", "Agreement", "SQNR", "Flash", "RAM", "Cycles"]
    assert in_float.split()[:2] == ["float", f"{results[0].float_accuracy:.1%}"]
    assert "a8w2" in coarse and f"{results[1].sqnr_db:.1f} dB" in fine and results[1].sqnr_db > 35


@pytest.mark.parametrize(
    ("model", "data", "options", "cause"),
    [
        (nn.Linear(6, 4), X, {}, "Give the model that was compiled"),
        (MODEL, X, {"labels": Y[:5]}, "41 samples and 5 labels"),
        (MODEL, [(X[:9], Y[:9]), (X[9:],)], {}, "41 samples and 9 labels"),
        (MODEL, X, {"labels": Y + 1}, "do not say which"),
        (MODEL, X, {"labels": ["cat"] * 41}, "--classes"),
        (MODEL, X, {"labels": ["cats"] * 41, "classes": NAMES}, "Did you mean 'cat'"),
        (MODEL, X, {"classes": NAMES}, "has no labels"),
    ],
    ids=range(7),
)
def test_a_mistake_is_named(build, model, data, options, cause):
    with pytest.raises(eq.Error, match=cause):
        eq.evaluate(build, model, data, **options)
