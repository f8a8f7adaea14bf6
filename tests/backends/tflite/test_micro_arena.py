"""The calculated arena against what TFLite Micro used with CMSIS-NN, on the emulated cores of docs/firmware.md."""

import re

import pytest
import torch
from tosa_graphs import UNPADDED, Net

import edgequant as eq
from edgequant._backends.tflite.legalize import legalize
from edgequant._backends.tflite.micro.arena import arena_bytes
from edgequant._backends.tflite.writer import nodes_by_name, write
from edgequant._targets import load_target

MICRO = load_target("tflite-micro")
SAME = (1, 1), (1, 1)


def branches(n):
    x = n.x(1, 16, 16, 8)
    wide = n.conv(n.conv(x, 24, (1, 1)), 24, (3, 3), padding=SAME, groups=24)
    return n.binary("add", n.conv(wide, 8, (1, 1)), n.conv(x, 8, (3, 3), padding=SAME))


# Name -> (type, what writes the nodes, the bytes used on Cortex-M55 and on Cortex-M4)
USED = {
    "conv": ("int8", lambda n: n.conv(n.x(1, 6, 6, 64), 4, (5, 5)), 9188, 9188),
    "row": ("int8", lambda n: n.conv(n.x(1, 1, 40, 128), 4, (1, 9), padding=((0, 0), (4, 4))), 7412, 10356),
    "wide_conv": ("int16", lambda n: n.conv(n.x(1, 6, 6, 64), 4, (5, 5)), 17908, 11508),
    "depthwise": ("int8", lambda n: n.conv(n.x(1, 8, 8, 16), 16, (5, 5), groups=16), 14244, 2644),
    "deep_depthwise": ("int8", lambda n: n.conv(n.x(1, 5, 5, 400), 400, (5, 5), groups=400), 26436, 34036),
    "scattered": ("int8", lambda n: n.conv_transpose(n.x(1, 1, 30, 4), 8, (4, 4), (2, 2), UNPADDED), 10564, 10564),
    "reversed": ("int8", lambda n: n.conv_transpose(n.x(1, 2, 2, 64), 8, (4, 4), (2, 2), UNPADDED), 13348, 13348),
    "wide_transposed": (
        "int16",
        lambda n: n.conv_transpose(n.x(1, 8, 8, 4), 4, (3, 3), (3, 3), UNPADDED),
        24036,
        24036,
    ),
    "linear": ("int8", lambda n: n.linear(n.x(40, 8), 600), 31956, 29556),
    "matmul": ("int8", lambda n: n.binary("matmul", n.x(1, 2, 8), n.x(1, 8, 600)), 13716, 11316),
    "pool": ("int8", lambda n: n.pool("avg_pool", n.x(1, 2, 2, 1000), (2, 2), (1, 1)), 5412, 9412),
    "softmax": ("int16", lambda n: n.softmax(n.x(40, 30)), 7348, 7348),
    "mean": ("int8", lambda n: n.reduce("mean", n.x(2, 1000, 2), (0, 2)), 9428, 9428),
    "branches": ("int8", branches, 20340, 15876),
}


def file_and_arena(dtype, make):
    n = Net(dtype)
    graph = legalize(n.graph(make(n)), MICRO)
    data = write(graph)
    return data, arena_bytes(data, nodes_by_name(graph, data), MICRO.kernels)


@pytest.mark.parametrize("name", USED)
def test_the_arena_holds_what_was_used_and_little_more(name):
    dtype, make, *used = USED[name]
    assert max(used) <= file_and_arena(dtype, make)[1] <= max(used) + 1024


def test_a_builds_header_report_and_budget_count_the_scratch():
    model, samples = torch.nn.Conv2d(64, 4, 5), torch.randn(8, 64, 6, 6)
    build = eq.compile(model, samples, "tflite-micro", effort="fast", budget=eq.Budget(sram_kib=16))
    stated = int(re.search(rb"#define MODEL_ARENA_BYTES (\d+)", build.files["c_header"])[1])
    assert stated == build.report.arena_bytes == build.report.goals[0].reached * 1024 >= max(USED["conv"][2:])
