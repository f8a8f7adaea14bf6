"""Small, ordinary models of the kinds that users of other toolchains reported as failing.

    for case in CASES.values():
        model, calibration, fresh = case.build()

`calibration` and `fresh` are lists of input tuples in the shape to deploy. The right answer is the
float model's: on `fresh`, every output of the compiled file reaches `case.floor_db` of
signal-to-noise ratio.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from models import Net, trained
from torch import nn

Inputs = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Case:
    make: Callable[[], nn.Module]
    draw: Callable[[], Inputs]
    floor_db: float = 25.0

    def build(self) -> tuple[nn.Module, list[Inputs], list[Inputs]]:
        torch.manual_seed(0)
        return self.make().eval(), [self.draw() for _ in range(256)], [self.draw() for _ in range(16)]


def uniform(*shapes: tuple[int, ...], low: float = -1.0, high: float = 1.0) -> Callable[[], Inputs]:
    return lambda: tuple(torch.empty(shape).uniform_(low, high) for shape in shapes)


def conv(cin: int = 4, cout: int = 6, kernel: int | tuple[int, int] = 3, **options) -> nn.Conv2d:
    return nn.Conv2d(cin, cout, kernel, **options)


def bn(channels: int = 6, **options) -> nn.Module:
    return trained(nn.BatchNorm2d(channels, **options))


def _faint_channel() -> nn.Module:
    norm = bn(4)
    norm.weight.data[1], norm.bias.data[1] = 1e-9, 3.0
    return nn.Sequential(conv(4, 4, groups=4, bias=False), norm)


def _dead_rows() -> nn.Module:
    layer = nn.Linear(16, 8)
    layer.weight.data[0], layer.weight.data[1] = 0.0, 1e-40
    return layer


def _uneven_channels() -> nn.Module:
    first, second = conv(4, 8, 1), conv(8, 8, groups=8)
    spread = torch.logspace(0, 2.7, 8)
    first.weight.data *= spread.view(-1, 1, 1, 1)
    first.bias.data *= spread
    second.weight.data /= spread.view(-1, 1, 1, 1)
    return nn.Sequential(first, nn.ReLU(), second)


def _residual_in_place(m, x):
    out = m.act(m.b(m.act(m.a(x))))
    out += x
    return out.relu_()


def _attention(fill: float) -> Callable:
    def run(m, x):
        q, k, v = m.qkv(x).chunk(3, -1)
        later = torch.ones(6, 6, dtype=torch.bool).triu(1)
        return (q @ k.transpose(1, 2) / 4).masked_fill(later, fill).softmax(-1) @ v

    return run


def _three_heads(m, x):
    a, b = m.a(x), m.b(x)
    return b, a, b


IMAGE = (1, 4, 9, 12)
image, images = uniform(IMAGE), uniform(IMAGE, IMAGE)
positive, negative = uniform(IMAGE, low=2, high=6), uniform(IMAGE, low=-6, high=-1)
tokens = uniform((1, 6, 16))
Seq = nn.Sequential

CASES = {
    # Batch-norm folding
    "conv_bn_called_twice": Case(lambda: Net(lambda m, x, y: m.f(x) + m.f(y), f=Seq(conv(), bn())), images),
    "linear_bn_rank3": Case(lambda: Seq(nn.Linear(4, 6), trained(nn.BatchNorm1d(6))), uniform((1, 6, 4))),
    "conv_bn_no_bias_big_eps": Case(lambda: Seq(conv(bias=False), bn(eps=0.3), nn.ReLU()), image),
    "bn_after_cat": Case(
        lambda: Net(lambda m, x: m.n(torch.cat([m.a(x), m.b(x)], 1)).relu(), a=conv(), b=conv(), n=bn(12)), image
    ),
    "deconv_bn_no_bias": Case(lambda: Seq(nn.ConvTranspose2d(4, 6, 3, 2, bias=False), bn()), image),
    "deconv_grouped_bn": Case(lambda: Seq(nn.ConvTranspose2d(4, 6, 3, 2, groups=2), bn(affine=False)), image),
    # Convolution, pooling, padding, arithmetic
    "deconv1d_output_padding": Case(lambda: nn.ConvTranspose1d(4, 6, 4, 2, 1, output_padding=1), uniform((1, 4, 11))),
    "same_padding_even_kernel": Case(lambda: nn.Conv1d(3, 5, 4, padding="same"), uniform((1, 3, 17))),
    "stride2_symmetric_padding": Case(lambda: conv(stride=2, padding=1), image),
    "dilated_reflect_conv": Case(lambda: conv(dilation=2, padding=2, padding_mode="reflect"), image),
    "depthwise_multiplier": Case(lambda: conv(4, 8, (3, 5), groups=4), image),
    "grouped_conv": Case(lambda: conv(4, 6, (3, 5), groups=2), image),
    "max_pool_negative": Case(lambda: nn.MaxPool2d(3, 2, 1), negative, 35),
    "zero_pad_then_max_pool": Case(lambda: Seq(nn.ZeroPad2d(1), nn.MaxPool2d(3, 2)), negative, 35),
    "avg_pool_counts_padding": Case(lambda: nn.AvgPool2d(3, 2, 1), positive, 35),
    "avg_pool_ceil_skips_padding": Case(
        lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), positive, 35
    ),
    "add_alpha": Case(lambda: Net(lambda m, x, y: torch.add(x, y, alpha=3)), images),
    "scalar_arithmetic": Case(lambda: Net(lambda m, x: (1 - m.a(x)) / 3 * 0.5 + 2, a=conv()), image, 45),
    "bilinear_odd_size": Case(
        lambda: Seq(conv(), nn.Upsample(scale_factor=2, mode="bilinear", align_corners=False)), image
    ),
    # Fusion and shared scales
    "in_place_shared_silu": Case(
        lambda: Net(_residual_in_place, a=conv(4, 4, padding=1), b=conv(4, 4, padding=1), act=nn.SiLU(True)), image
    ),
    "cat_unequal_ranges": Case(lambda: Net(lambda m, x, y: torch.cat([x.sigmoid(), y * 20], 1)), images, 38),
    "cat_with_itself": Case(lambda: Net(lambda m, x: torch.cat([x, x, m.a(x)], 1), a=conv(4, 4, 1)), image),
    "relu6_into_signed_cat": Case(lambda: Net(lambda m, x: torch.cat([x, F.relu6(m.a(x))], 1), a=conv(4, 4, 1)), image),
    "conv_with_two_consumers": Case(lambda: Net(lambda m, x: (z := m.a(x)) + z.relu(), a=conv()), image),
    "gated_halves": Case(lambda: Net(lambda m, x: F.glu(m.a(x), 1), a=conv()), image),
    "squeeze_excite": Case(
        lambda: Net(lambda m, x: x * F.hardsigmoid(m.a(x.mean((2, 3), keepdim=True))), a=conv(4, 4, 1)), image
    ),
    "token_ids": Case(
        lambda: Net(
            lambda m, x: m.out((m.emb(x + 1) + m.pos(torch.arange(6))) * 0.5),
            emb=nn.Embedding(21, 16),
            pos=nn.Embedding(6, 16),
            out=nn.Linear(16, 5),
        ),
        lambda: (torch.randint(20, (1, 6)),),
    ),
    "layer_norm_gelu": Case(lambda: Seq(nn.Linear(16, 24), nn.LayerNorm(24), nn.GELU(), nn.Linear(24, 8)), tokens, 22),
    "log_softmax": Case(lambda: Seq(nn.Linear(16, 10), nn.LogSoftmax(-1)), tokens),
    # Numeric edges
    "mask_minus_inf": Case(lambda: Net(_attention(float("-inf")), qkv=nn.Linear(16, 48)), tokens, 22),
    "dead_and_subnormal_rows": Case(_dead_rows, tokens),
    "bias_overflow": Case(_faint_channel, image),
    "tiny_plus_large": Case(lambda: Net(lambda m, x, y: x * 1e-6 + y * 10), images),
    "uneven_channels": Case(_uneven_channels, image),
    # Layout and interface
    "flatten_into_linear": Case(lambda: Seq(conv(), nn.ReLU(), nn.Flatten(), nn.Linear(420, 5)), image),
    "broadcast_constants": Case(
        lambda: Net(
            lambda m, x: m.b(m.a(x) * m.row + m.full),
            a=conv(),
            b=conv(6, 4),
            row=torch.randn(10),
            full=torch.randn(6, 7, 10),
        ),
        image,
    ),
    "channel_shuffle": Case(
        lambda: Net(
            lambda m, x: m.b(m.a(x).view(1, 2, 3, 7, 10).transpose(1, 2).reshape(1, 6, 7, 10)), a=conv(), b=conv(6, 4)
        ),
        image,
    ),
    "outputs_reordered_and_repeated": Case(lambda: Net(_three_heads, a=conv(), b=conv()), image),
    # Recurrent
    "lstm": Case(lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(16, 12, batch_first=True)), tokens, 20),
    "gru_step_with_state": Case(
        lambda: Net(lambda m, x, y: m.cell(x, y), cell=nn.GRUCell(16, 12)), uniform((1, 16), (1, 12)), 22
    ),
}
