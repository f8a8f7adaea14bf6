"""How a call's arguments reach a file's inputs. A function stands in for the runtime, to show what it is given."""

import numpy as np
import pytest
import torch

from edgequant import Error
from edgequant._build.calls import bind, nest, run
from edgequant._build.manifest import Manifest, PortSpec


def port(name, *shape, dtype="int8", scale=1.0, dynamic_axes=()):
    return PortSpec(name, shape, tuple(range(len(shape))), shape, dtype, scale, scale and 0, dynamic_axes)


def call(inputs, outputs, function, *args):
    def runner(arrays):
        for spec, array in zip(inputs, arrays, strict=True):
            assert array.dtype == spec.dtype and (array.shape == spec.shape or spec.dynamic_axes)
        return function(*arrays)

    return run(Manifest("t", "r", {}, inputs, outputs, None), runner, bind(inputs, args, {}))


A, B, C = (np.full((1, 2), value) for value in (1.0, 2.0, 3.0))


@pytest.mark.parametrize(
    ("names", "args", "kwargs"),
    [
        ("a b c", (A, B, C), {}),
        ("a b c", (A,), {"c": C, "b": B}),
        ("a b c", ({"c": C, "a": A, "b": B},), {}),
        ("a b c", (A, None, B, C), {}),
        ("x state_0 state_1", (A, (B, C)), {}),
        ("x state_0 state_1", (), {"state": [B, C], "x": A}),
        ("x state_0 state_1", (A,), {"state_1": C, "state_0": B}),
        ("x eyes_far_left eyes_left", (A, {"Left": C, "far-left": B}), {}),
        ("one_k two_k x", ({"k": A}, {"k": B}, C), {}),
        ("first_k b_k x", ({"k": A}, {"k": B}, C), {}),
        ("a_k b_k x", ({"k": A},), {"b": {"k": B}, "x": C}),
    ],
)
def test_arguments_find_their_inputs(names, args, kwargs):
    arrays = bind([port(name, 1, 2) for name in names.split()], args, kwargs)
    assert [array[0, 0] for array in arrays] == [1, 2, 3]


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((A,), {}, "takes 2 tensor.*given 1"),
        ((A, B, True), {}, "given 3"),
        ((A, B), {"mask": B}, "given 3"),
        ((B,), {"image": A}, "'image' is given both"),
        ((A,), {"musk": B}, "no input 'musk'.*Did you mean 'mask'"),
        (({"musk": B, "image": A},), {}, "keys .* do not name the inputs"),
        ((A, "text"), {}, "'mask' must be a tensor"),
        ((A, B * np.nan), {}, "'mask' holds NaN"),
    ],
)
def test_wrong_arguments_are_named(args, kwargs, cause):
    with pytest.raises(Error, match=cause):
        bind([port("image", 1, 2), port("mask", 1, 2)], args, kwargs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_any_float_tensor_is_taken(dtype):
    tensor = torch.tensor([[1.0, -2.0]], dtype=dtype, requires_grad=True)
    assert call([port("x", 1, 2)], [port("y", 1, 2)], lambda x: [x], tensor)[0].tolist() == [[1, -2]]


@pytest.mark.parametrize("value", [2**31, 0.5])
def test_a_plain_integer_input_is_never_wrapped_or_rounded(value):
    with pytest.raises(Error, match="whole numbers"):
        bind([port("ids", 1, dtype="int32", scale=None)], [np.array([value])], {})


@pytest.mark.parametrize(("batch", "count"), [(1, 5), (2, 6), (4, 6), (4, 1)])
def test_a_stack_is_run_a_batch_at_a_time_and_a_single_input_serves_every_call(batch, count):
    x, offset = np.arange(count * 3.0).reshape(count, 3), np.array([10.0, 20, 30])
    (y,) = call([port("x", batch, 3), port("offset", 3)], [port("y", batch, 3)], lambda a, b: [a + b], x, offset)
    assert np.array_equal(y, x + offset)


def test_tensors_without_a_batch_axis_are_stacked_on_a_new_one():
    x = np.arange(12.0).reshape(2, 3, 2)
    total, flipped = call([port("x", 3, 2)], [port("sum"), port("y", 3, 2)], lambda a: [a.sum(), a[::-1]], x)
    assert total.tolist() == [15, 51] and np.array_equal(flipped, x[:, ::-1])


def test_a_short_batch_is_not_filled_where_samples_mix():
    with pytest.raises(Error, match="multiple of 2"):
        call([port("x", 2, 3)], [port("sum")], lambda a: [a.sum()], np.ones((3, 3)))


def test_a_dynamic_axis_goes_through_in_one_call():
    ports = [port("x", 1, 4, dynamic_axes=(1,))]
    assert call(ports, ports, lambda a: [a.cumsum(1)], np.ones((1, 6)))[0].tolist() == [[1, 2, 3, 4, 5, 6]]


@pytest.mark.parametrize(
    ("shape", "advice"),
    [
        ((3, 4, 5), "Add the batch axis"),
        ((1, 4, 5, 3), "file's layout"),
        ((1, 3, 5, 4), "stack"),
        ((0, 3, 4, 5), "stack"),
    ],
)
def test_a_wrong_shape_gets_advice(shape, advice):
    image = PortSpec("x", (1, 3, 4, 5), (0, 2, 3, 1), (1, 4, 5, 3), "int8", 1.0, 0)
    with pytest.raises(Error, match=rf"takes \[1, 3, 4, 5\].*{advice}"):
        call([image], [image], lambda a: [a], np.zeros(shape))


def test_stacks_of_different_lengths_are_refused():
    with pytest.raises(Error, match="different numbers of samples"):
        call([port("a", 1, 2), port("b", 1, 2)], [], lambda a, b: [], np.ones((3, 2)), np.ones((4, 2)))


def test_results_take_forwards_structure():
    assert nest({"pair": [1, None], "first": 0}, ["a", "b"]) == {"pair": ("b", None), "first": "a"}
