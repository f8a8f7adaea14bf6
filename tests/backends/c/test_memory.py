"""The schedule and the arena. That they lose no value is shown by test_kernels.py, which runs them."""

import pytest
from c_graphs import NO_PADDING, written
from c_kernel_graphs import chain, sketched


def planned(draw, kernels="helium"):
    program, _ = written(sketched(draw).graph(), kernels)
    return program.arena.size, [len(stage.layers) for stage in program.stages]


@pytest.mark.parametrize("kernels", ["helium", "dsp"])
def test_a_result_overwrites_the_input_that_it_has_finished_with(kernels):
    def separable(s):
        x = s.input(1, 40, 8, 32)
        for _ in range(3):
            x = s.conv(s.depthwise(x), 32, (1, 1))

    size, stages = planned(separable, kernels)
    assert 40 * 8 * 32 < size < 1.25 * 40 * 8 * 32 and stages == [1] * 6


def test_a_wide_tensor_between_narrow_ones_is_never_whole():
    def bottleneck(s):
        x = s.input(1, 32, 16, 8)
        s.op("add", s.conv(s.depthwise(s.conv(x, 48, (1, 1))), 8, (1, 1)), x)

    size, stages = planned(bottleneck)
    assert size < 32 * 16 * 48 / 2 and max(stages) >= 3


def test_only_the_layers_at_the_peak_are_fused():
    def early_peak(s):
        x = s.op("max_pool", s.conv(s.input(1, 32, 32, 1), 32), kernel=(4, 4), stride=(4, 4), padding=NO_PADDING)
        s.conv(s.conv(s.conv(x, 8), 8), 8)

    size, stages = planned(early_peak)
    assert size < 32 * 32 * 32 / 3 and stages == [3, 1, 1]


def test_the_chain_that_the_kernels_are_tested_on_is_fused():
    assert planned(chain, "portable")[1] == [1, 4, 4, 1]


def test_reshapes_and_functions_take_no_memory():
    size, stages = planned(lambda s: s.op("abs", s.op("reshape", s.input(64, 16), shape=(1024,)), function=abs))
    assert (size, stages) == (1024 + 32, [1])
