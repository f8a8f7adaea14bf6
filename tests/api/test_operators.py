"""Every row of the operator table, on every back end, in the real runtime against torch.

With EXHAUSTIVE=1, every target gets every row. Otherwise `tflite-micro` does, whose builds are checked in LiteRT too,
and each other target gets the families in which it has most forms of its own. An Ethos-U build is checked in the TOSA
reference model too. ExecuTorch takes up to seconds to write a row, so `xnnpack` and `cadence` get `DIRECT_ROWS`.
"""

import os
from functools import cache

import pytest
import torch
from models import sqnr, tensors
from operator_table import FAMILIES
from torch import nn

import edgequant as eq

EXHAUSTIVE = bool(os.environ.get("EXHAUSTIVE"))
DIRECT = ("xnnpack", "cadence")  # They write a .pte from the Q/DQ graph, and may leave operators in float.
# A row for each of their integer paths, and for each operator that ExecuTorch cannot be handed as it is.
DIRECT_ROWS = {
    "convolutions": "conv_stride_2 conv_same_even conv_dilated conv_grouped conv_unbatched conv_relu6 conv_clamp "
    "conv_batch_norm depthwise_multiplier conv1d transposed_output_padding transposed_grouped transposed1d",
    "products": "linear_vector linear_rank_3 linear_on_image addmm addmm_scaled constant_on_the_left matmul_broadcast",
    "activations": "relu relu6 clamp clamp_above_zero prelu prelu_one_slope",
    "movers": "identity cat stack slice pad pad_with_value pad_negative pad_replicate permute_and_reshape expand",
    "rarities": "any_and_all bilinear_layer exp2",
    "roundings": "integer_quotients",
}
SETTINGS = {
    ("tflite-micro", "a8w8"): " ".join(FAMILIES),
    ("tflite-micro", "a16w8"): "convolutions activations functions reductions",
    ("litert", "a8w8"): "functions windows",
    ("litert", "a16w8"): "functions",
    ("tosa", "a8w8"): "activations functions",
    ("tosa", "a16w8"): "arithmetic activations",
    ("ethos-u55-128", "a8w8"): "reductions",
    ("ethos-u85-256", "a16w8"): "products",
    ("neutron", "a8w8"): "convolutions products",
    ("cortex-m4", "a8w8"): "products",
    ("cortex-m55", "a16w8"): "reductions",
    ("c", "a8w8"): "functions",
    ("xnnpack", "a8w8"): "convolutions products rarities roundings",
    ("cadence", "a8w8"): "products",
}
REFUSED = {("cadence", "a8w8", "roundings"), ("cadence", "a8w8", "scatters")}  # Its library has no floor.
CASES = [(*each, name) for each, names in SETTINGS.items() for name in (FAMILIES if EXHAUSTIVE else names.split())]
CASES = [case for case in CASES if case not in REFUSED]
CASES += [(target, "a8w4", "convolutions") for target in ("litert", *["tosa", "ethos-u65-256"] * EXHAUSTIVE)]
# What a row's floor moves by. Each weight bit is worth 6 dB; 16-bit activations leave only the weights' error.
ALLOWANCE = {"a8w8": 0, "a16w8": 4, "a8w4": -19}
# Neutron has no 16 bits for a norm's inside, where faint tokens are rounded twice more at the loudest one's step.
INT8_INSIDE = {("neutron", "layer_norm_uneven_tokens"): -2}


class Family(nn.Module):
    """The rows side by side, since one build of many is far quicker than a build of each."""

    def __init__(self, rows):
        super().__init__()
        self.rows = nn.ModuleDict({f"{name}_": row.module for name, row in rows.items()})
        self.counts = [len(row.inputs) for row in rows.values()]

    def forward(self, *inputs):
        feed = iter(inputs)
        return [row(*(next(feed) for _ in range(n))) for row, n in zip(self.rows.values(), self.counts, strict=True)]


@cache
def prepared(family, is_whole):
    torch.manual_seed(0)
    rows = FAMILIES[family] if is_whole else {name: FAMILIES[family][name] for name in DIRECT_ROWS[family].split()}
    model = Family(rows).eval()
    samples = [tuple(x for row in rows.values() for x in row.draw()) for _ in range(48)]
    results = model(*(x.clone() for x in samples[0]))
    owners = [name for name, result in zip(rows, results, strict=True) for _ in tensors(result)]
    return model, torch.export.export(model, tuple(x.clone() for x in samples[0]), strict=False), samples, owners


@pytest.mark.parametrize(("target", "precision", "family"), CASES)
def test_rows_match_torch(target, precision, family):
    model, program, samples, owners = prepared(family, EXHAUSTIVE or target not in DIRECT)
    build = eq.compile(program, samples, target, precision=precision, effort="fast")
    report = build.report
    assert report.checks and (target in DIRECT or not report.float_operators)
    # No host runs a Cadence program, so its figures are those of the kernels' model, for the typical sample.
    decibels = sqnr(model, build, samples[-8:]) if report.measured_in else [each.typical_db for each in report.outputs]
    reached = zip(owners, decibels, strict=True)
    floors = {name: row.floor + INT8_INSIDE.get((target, name), 0) for name, row in FAMILIES[family].items()}
    assert {name: db for name, db in reached if db < floors[name] + ALLOWANCE[precision]} == {}
