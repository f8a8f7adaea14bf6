"""Random graphs in the real runtimes against torch. For a long run: FUZZ_EXAMPLES=2000 pytest -k random_graphs"""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, assume, given, note, seed, settings, strategies as st
from models import Net, sqnr, trained, uniform
from operator_table import FAMILIES
from torch import nn

import edgequant as eq

EXAMPLES, SEED = (
    int(os.environ.get("FUZZ_EXAMPLES", 12 if os.environ.get("EXHAUSTIVE") else 3)),
    int(os.environ.get("FUZZ_SEED", 0)),
)
# The table's rows that take one float tensor of any sign. Each is used wherever it runs on the shape at hand.
ROWS = {
    name: row.module
    for rows in FAMILIES.values()
    for name, row in rows.items()
    if len(row.inputs) == 1 and isinstance(row.inputs[0], tuple) and (row.low < 0 or "pool" in name)
}
STEEP = ("exp", "expm1", "exp2", "pow", "power_of_three", "tan", "sinh", "cosh")  # They magnify any rounding.
ROWS = {name: module for name, module in ROWS.items() if name not in ("lstm", *STEEP)}


def function(run):
    return Net(lambda _, *x: run(*x))


def window(draw, axes, least=1, most=3):
    return tuple(draw(st.integers(least, most)) for _ in range(axes))


def convolution(draw, shape):
    axes, channels, transposed = len(shape) - 2, shape[1], draw(st.booleans())
    groups = draw(st.sampled_from([g for g in (1, 1, 2, channels) if channels % g == 0]))
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    geometry = {"stride": window(draw, axes), "padding": window(draw, axes, 0, 2), "dilation": window(draw, axes, 1, 2)}
    if transposed:
        geometry["output_padding"] = tuple(draw(st.integers(0, step - 1)) for step in geometry["stride"])
    outputs, kernel = groups * draw(st.sampled_from([1, 2, 3, 9])), window(draw, axes, 1, 4)
    layer = kind(channels, outputs, kernel, groups=groups, bias=draw(st.booleans()), **geometry)
    return nn.Sequential(layer, *[trained(getattr(nn, f"BatchNorm{axes}d")(outputs))] * draw(st.booleans()))


def pool(draw, shape):
    axes = len(shape) - 2
    kernel = window(draw, axes, 1, 5)
    geometry = kernel, window(draw, axes), tuple(draw(st.integers(0, size // 2)) for size in kernel)
    if draw(st.booleans()):
        return getattr(nn, f"MaxPool{axes}d")(*geometry, window(draw, axes, 1, 2), ceil_mode=draw(st.booleans()))
    divisor = [draw(st.sampled_from([None, None, 3]))] * (axes == 2)
    return getattr(nn, f"AvgPool{axes}d")(*geometry, draw(st.booleans()), draw(st.booleans()), *divisor)


def resize(draw, shape):
    linear = "linear" if len(shape) == 3 else "bilinear"
    mode = draw(st.sampled_from(["nearest", "nearest-exact", linear, "area"]))
    sizes = tuple(draw(st.sampled_from([size, 2 * size, 2 * size - 1, 3 * size, 1, 5])) for size in shape[2:])
    return nn.Upsample(sizes, mode=mode, align_corners=draw(st.booleans()) if mode == linear else None)


def move(draw, shape):
    rank = len(shape)
    axis, order = draw(st.integers(0, rank - 1)), draw(st.permutations(range(rank)))
    widths, (start, step) = window(draw, 2 * draw(st.integers(1, rank)), -1, 2), window(draw, 2, 1, 2)
    moves = {
        "permute": lambda x: x.permute(order),
        "flatten": lambda x: x.flatten(axis, min(axis + step, rank - 1)),
        "unflatten": lambda x: x.unflatten(axis, (start, -1)),
        "unsqueeze": lambda x: x.unsqueeze(axis),
        "slice": lambda x: x[(slice(None),) * axis + (slice(start, None, step),)],
        "select": lambda x: x.select(axis, -1),
        "pad": lambda x: F.pad(x, widths, value=0.5 * (step - 1)),
        "mean": lambda x: x.mean(order[:step], keepdim=start == 1),
        "amax": lambda x: x.amax(order[:step], keepdim=start == 1),
        "softmax": lambda x: (x * 4).softmax(axis),
        "gate": lambda x: x * x.mean(axis, keepdim=True).sigmoid(),
        "gram": lambda x: x @ x.mT,
    }
    name = draw(st.sampled_from(sorted(moves)))
    note(f"{name}: {axis=} {order=} {widths=} {start=} {step=}")
    return function(moves[name])


def from_table(draw, shape):
    return ROWS[draw(st.sampled_from(sorted(ROWS)))]


def linear(draw, shape):
    return nn.Linear(shape[-1], draw(st.integers(2, 9)))


def join(draw):
    axis = draw(st.integers(0, 3))
    joins = [torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: torch.cat([a, b], axis)]
    return function(draw(st.sampled_from(joins)))


@st.composite
def graphs(draw):
    """A model whose layers each read any earlier values, and the shape of its input."""
    torch.manual_seed(draw(st.integers(0, 99)))
    shape = draw(st.sampled_from([(1, 4, 9, 12), (2, 3, 8, 6), (1, 1, 10, 8), (1, 4, 11), (1, 6, 16), (3, 16)]))
    values, layers, sources = [uniform(*shape)], [], []
    for _ in range(draw(st.integers(6, 14))):
        maker = draw(st.sampled_from([convolution, pool, resize, move, move, from_table, from_table, linear, join]))
        reads = [-1, draw(st.integers(0, len(values) - 1))] if maker is join else [draw(st.sampled_from([-1, -1, 0]))]
        if maker in (convolution, pool, resize) and values[reads[0]].ndim not in (3, 4):
            continue
        try:
            layer = (join(draw) if maker is join else maker(draw, values[reads[0]].shape)).eval()
            result = layer(*(values[index].clone() for index in reads)).detach()
        except (RuntimeError, ValueError, IndexError, AttributeError, TypeError, AssertionError):
            continue  # The layer does not fit the shape.
        if 4 <= result.numel() <= 5000 and result.ndim <= 6 and result.isfinite().all() and result.std() > 1e-2:
            note(f"{maker.__name__} {layer} reads {reads}: {list(result.shape)}")
            values, layers, sources = [*values, result], [*layers, layer], [*sources, reads]
    assume(layers)

    def run(model, x):
        results = [x]
        for layer, reads in zip(model.layers, sources, strict=True):
            results.append(layer(*(results[index].clone() for index in reads)))
        return results[-1], results[len(results) // 2]

    return Net(run, layers=nn.ModuleList(layers)).eval(), shape


@pytest.mark.parametrize("target", [pytest.param("litert", marks=pytest.mark.exhaustive), "tflite-micro", "tosa"])
def test_random_graphs_match_torch(target):
    @seed(SEED)
    @settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(graphs(), *map(st.sampled_from, (["a8w8", "a16w8"], ["auto", "model"], ["fast", "default"])))
    def check(graph, precision, layout, effort):
        model, shape = graph
        samples = [(uniform(*shape),) for _ in range(12)]
        options = {"example_inputs": samples[0], "precision": precision, "layout": layout, "effort": effort}
        # Compiling holds each operator to the simulation, and the float graph to torch. This checks the whole.
        build = eq.compile(model, samples, target, **options)
        assert not build.report.float_operators
        assert min(sqnr(model, build, samples[:4])) > (12 if precision == "a8w8" else 25)

    check()
