"""Every row of the operator table, on every back end, in the real runtime against torch.

A `tflite-micro` build is checked in LiteRT too, and an Ethos-U build in the TOSA reference model. So `litert` and
`tosa` are given only the families for which they choose other forms. ExecuTorch takes up to seconds to write a row,
so `xnnpack` and `cadence` are given only `DIRECT_ROWS`. With EXHAUSTIVE=1, every back end gets everything.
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
OWN_FORMS = FAMILIES if EXHAUSTIVE else ("activations", "functions", "windows", "reductions")
DIRECT = ("xnnpack", "cadence")  # They write a .pte from the Q/DQ graph, and may leave operators in float.
# A row for each of their integer paths, and for each operator that ExecuTorch cannot be handed as it is.
DIRECT_ROWS = {
    "convolutions": "conv_stride_2 conv_same_even conv_dilated conv_grouped conv_unbatched conv_relu6 conv_clamp "
    "conv_batch_norm depthwise_multiplier conv1d transposed_output_padding transposed_grouped transposed1d",
    "products": "linear_vector linear_rank_3 linear_on_image addmm addmm_scaled constant_on_the_left matmul_broadcast",
    "arithmetic": "add add_both_broadcast add_alpha_relu add_rank_6 sub scalars mul square batch_norm",
    "activations": "relu relu6 clamp clamp_above_zero prelu prelu_one_slope",
    "windows": "max_pool_padded max_pool_ceil max_pool_dilated max_pool1d global_pool",
    "reductions": "mean mean_of_all argmax",
    "movers": "identity cat stack slice pad pad_with_value pad_negative pad_replicate permute_and_reshape expand",
    "sequences": "layer_norm embedding attention_constant_mask rnn_cell",
    "volumes": "conv3d max_pool3d avg_pool3d_divisor",
    "rarities": "any_and_all bilinear_layer exp2",
}
SETTINGS = {
    **{("tflite-micro", precision): FAMILIES for precision in ("a8w8", "a16w8")},
    **{(target, precision): OWN_FORMS for target in ("litert", "tosa") for precision in ("a8w8", "a16w8")},
    **{(target, "a8w8"): FAMILIES for target in ("ethos-u55-128", "neutron")},
    **{(target, "a8w8"): FAMILIES if EXHAUSTIVE else DIRECT_ROWS for target in DIRECT},
    ("ethos-u85-256", "a16w8"): FAMILIES,
    **{(target, "a8w4"): ("convolutions",) for target in ("litert", "tosa", "ethos-u65-256")},
}
CASES = [(*setting, family) for setting, families in SETTINGS.items() for family in families]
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
    # No host runs a Cadence program, so its figures are those of the kernels' model.
    decibels = sqnr(model, build, samples[-8:]) if report.measured_in else [each.sqnr_db for each in report.outputs]
    reached = zip(owners, decibels, strict=True)
    floors = {name: row.floor + INT8_INSIDE.get((target, name), 0) for name, row in FAMILIES[family].items()}
    assert {name: db for name, db in reached if db < floors[name] + ALLOWANCE[precision]} == {}
