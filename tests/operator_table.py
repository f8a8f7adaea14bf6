"""One row for each operator and each of its awkward settings. Height, width and channels all differ."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from models import Net, trained, uniform
from torch import nn

IMAGE, SIGNAL, TOKENS = (1, 4, 9, 12), (1, 4, 11), (1, 6, 16)
VOLUME = (2, 4, 5, 6, 8)
CAUSAL = torch.full((6, 6), -torch.inf).triu(1)


@dataclass
class Row:
    """`floor` is the least SQNR at a8w8, in dB. An input given as a function is drawn by it."""

    module: nn.Module
    inputs: tuple
    low: float
    high: float
    floor: float

    def draw(self):
        return tuple(s() if callable(s) else uniform(*s, low=self.low, high=self.high) for s in self.inputs)


def row(subject, *inputs, low=-1.0, high=1.0, floor=33.0):
    module = subject if isinstance(subject, nn.Module) else Net(lambda _, *x: subject(*x))
    return Row(module.eval(), inputs or (IMAGE,), low, high, floor)


def positive(subject, *inputs, **options):
    return row(subject, *inputs, low=0.5, high=4.0, **options)


def wide(subject, floor=33.0):
    return row(subject, low=-4.0, high=4.0, floor=floor)


def ids():
    return torch.randint(20, (1, 6))


def off_edges():
    """Far from every multiple of a half."""
    return torch.randint(-12, 12, (3, 8)) / 2 + uniform(3, 8, low=0.15, high=0.35)


def distinct(*shape):
    """Several steps apart, so that rounding makes no ties."""
    count = torch.Size(shape).numel()
    return lambda: torch.randperm(count).reshape(shape) / count


def mask(length=6):
    return lambda: (torch.arange(length) < torch.randint(2, length + 1, (1, 1))).long()


def _write_through_views(x):
    y = x * 2
    y[:, 1:3] = y[:, :2].sigmoid()
    y[:, 0] += 1
    y[..., ::3] = 0
    return y


def _write_by_index(x):
    y = x.clone()
    y[:, [0, 2]] = x[:, 1:2] * 2
    y[y < 0] = 0
    return y


def _padded_attention(m, x, seen):
    return m.attention(x, x, x, key_padding_mask=seen == 0, need_weights=False)[0]


def _additive_mask(x, seen):
    return (x @ x.mT / 4 + (1.0 - seen[:, None].float()) * torch.finfo(torch.float32).min).softmax(-1) @ x


torch.manual_seed(0)
Seq = nn.Sequential
FAMILIES = {
    "convolutions": {
        "conv": row(nn.Conv2d(4, 6, (3, 2))),
        "conv_stride_2": row(nn.Conv2d(4, 6, 3, 2, 1)),
        "conv_same_even": row(nn.Conv2d(4, 6, (2, 4), padding="same")),
        "conv_dilated": row(nn.Conv2d(4, 6, 3, padding=(2, 1), dilation=(2, 3), bias=False)),
        "conv_over_padded": row(nn.Conv2d(4, 6, 1, (3, 1), 2)),
        "conv_grouped": row(nn.Conv2d(4, 6, (3, 5), groups=2)),
        "conv_unbatched": row(nn.Conv2d(4, 6, 3), IMAGE[1:]),
        "conv_batch_of_3": row(nn.Conv2d(4, 6, 3), (3, *IMAGE[1:])),
        "conv_one_channel": row(nn.Conv2d(1, 8, (5, 4), 2, (2, 1)), (1, 1, 21, 10)),
        "conv_three_channels": row(nn.Conv2d(3, 8, 3, 2, 1), (1, 3, 20, 32)),
        "conv_circular": row(nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular")),
        "conv_relu6": row(Seq(nn.Conv2d(4, 6, 3), nn.ReLU6()), low=-9, high=9),
        "conv_clamp": row(Seq(nn.Conv2d(4, 6, 3), nn.Hardtanh(0.1, 0.6))),
        "conv_batch_norm": row(Seq(nn.Conv2d(4, 6, 3, bias=False), trained(nn.BatchNorm2d(6, eps=0.3)), nn.ReLU(True))),
        "depthwise": row(nn.Conv2d(4, 4, 3, 2, 1, groups=4)),
        "depthwise_multiplier": row(nn.Conv2d(4, 8, (3, 5), dilation=(2, 1), groups=4)),
        "conv1d": row(Seq(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(4, 6, 3, dilation=2), nn.Conv1d(6, 5, 3, 2)), SIGNAL),
        "transposed": row(nn.ConvTranspose2d(4, 6, (3, 2), 2)),
        "transposed_same": row(Seq(nn.ConvTranspose2d(4, 6, 4, 2, 1), nn.ReLU())),
        "transposed_output_padding": row(nn.ConvTranspose2d(4, 6, 3, (2, 3), (1, 0), (1, 2))),
        "transposed_short_kernel": row(nn.ConvTranspose2d(4, 6, (1, 2), 3)),
        "transposed_dilated": row(nn.ConvTranspose2d(4, 6, 3, 2, dilation=2)),
        "transposed_grouped": row(Seq(nn.ConvTranspose2d(4, 6, 3, 2, 3, groups=2), trained(nn.BatchNorm2d(6)))),
        "transposed_depthwise": row(nn.ConvTranspose2d(4, 4, 4, 2, 1, groups=4)),
        "transposed1d": row(nn.ConvTranspose1d(4, 6, 4, 2, 1, output_padding=1), SIGNAL),
    },
    "products": {
        "linear": row(nn.Linear(16, 7), (3, 16)),
        "linear_vector": row(nn.Linear(16, 7), (16,)),
        "linear_rank_3": row(Seq(nn.Linear(16, 7, bias=False), nn.ReLU()), TOKENS),
        "linear_rank_5": row(nn.Linear(6, 7), (2, 3, 4, 5, 6)),
        "linear_on_image": row(Seq(nn.Conv2d(4, 6, 1), nn.Linear(12, 5))),
        "flatten_into_linear": row(Seq(nn.Conv2d(4, 6, 3), nn.Flatten(), nn.Linear(420, 9)), floor=30),
        "addmm": row(Net(lambda m, x: torch.addmm(m.b, x, m.w), w=torch.randn(16, 7), b=torch.randn(7)), (3, 16)),
        "addmm_scaled": row(lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=0.5), (3, 5), (3, 4), (4, 5)),
        "mm_plus_bias": row(Net(lambda m, x: x @ m.w + m.b, w=torch.randn(16, 7), b=torch.randn(7)), TOKENS),
        "constant_on_the_left": row(Net(lambda m, x: m.w @ x, w=torch.randn(5, 6)), TOKENS),
        "bmm": row(torch.bmm, (2, 3, 5), (2, 5, 4)),
        "matmul_broadcast": row(torch.matmul, (2, 3, 4, 5), (3, 5, 6)),
        "matmul_vector": row(torch.matmul, (7, 5), (5,)),
        "einsum": row(lambda a, b: torch.einsum("bhd,bkd->bkh", a, b), TOKENS, (1, 5, 16)),
    },
    "arithmetic": {
        "add": row(torch.add, IMAGE, IMAGE),
        "add_broadcast": row(torch.add, IMAGE, (4, 1, 12)),
        "add_both_broadcast": row(torch.add, (1, 4, 1, 12), (9, 1)),
        "add_alpha_relu": row(lambda x, y: torch.add(x, y, alpha=3).relu(), IMAGE, IMAGE),
        "add_rank_6": row(torch.add, (2, 3, 2, 4, 2, 3), (4, 2, 3)),
        "sub": row(lambda x, y: x - y, IMAGE, (12,)),
        "scalars": row(lambda x: (1 - x) / 3 * 0.5 + 2),
        "mul": row(torch.mul, IMAGE, (1, 4, 1, 1)),
        "square": row(lambda x: x**2),
        "div": positive(torch.div, IMAGE, IMAGE, floor=30),
        "neg": row(torch.neg),
        "maximum": row(torch.maximum, IMAGE, (4, 1, 1)),
        "minimum": row(lambda x, y: torch.min(x, y * 3), IMAGE, IMAGE),
        "batch_norm": row(trained(nn.BatchNorm2d(4))),
        "batch_norm_rank_2": row(trained(nn.BatchNorm1d(16)), (3, 16)),
        "glu": row(lambda x: F.glu(x, 1)),
        "where": row(lambda x, y: torch.where(x > 0, y, -y), IMAGE, IMAGE, floor=15),
    },
    "activations": {
        "relu": row(F.relu),
        "relu6": row(F.relu6, low=-9, high=9),
        "clamp": row(lambda x: x.clamp(-0.3, 0.6)),
        "clamp_above_zero": row(lambda x: x.clamp(min=0.3)),
        "leaky_relu": row(nn.LeakyReLU(0.2, inplace=True)),
        "leaky_relu_negative": row(nn.LeakyReLU(-2.0)),
        "prelu": row(Net(lambda m, x: F.prelu(x, m.slope), slope=torch.tensor([0.1, -0.4, 1.5, 0.0]))),
        "prelu_one_slope": row(nn.PReLU(), TOKENS),
        **{name: wide(getattr(F, name)) for name in ("sigmoid", "tanh", "hardswish", "hardsigmoid", "silu", "gelu")},
        **{name: wide(getattr(F, name)) for name in ("elu", "celu", "selu", "softplus", "mish", "logsigmoid")},
        "gelu_tanh": wide(nn.GELU("tanh")),
        "softmax": wide(nn.Softmax(-1), floor=30),
        "softmax_channels": wide(nn.Softmax(1), floor=30),
        "log_softmax": wide(nn.LogSoftmax(2)),
    },
    "functions": {
        **{name: row(getattr(torch, name)) for name in ("abs", "exp", "expm1", "erf", "sin", "cos", "atan")},
        **{name: positive(getattr(torch, name)) for name in ("log", "log1p", "log2", "log10", "sqrt", "rsqrt")},
        "reciprocal": positive(torch.reciprocal),
        "pow": row(lambda x: x**3),
    },
    "windows": {
        "max_pool": row(nn.MaxPool2d(2)),
        "max_pool_padded": row(nn.MaxPool2d(3, 2, 1), low=-6, high=-1),
        "max_pool_ceil": row(nn.MaxPool2d((2, 3), 2, ceil_mode=True), low=-6, high=-1),
        "max_pool_dilated": row(nn.MaxPool2d(3, 2, 1, 2, ceil_mode=True)),
        "max_pool1d": row(nn.MaxPool1d(3, 2, 1), SIGNAL),
        "avg_pool": positive(nn.AvgPool2d((2, 3))),
        "avg_pool_counts_padding": positive(nn.AvgPool2d(3, 2, 1)),
        "avg_pool_skips_padding": positive(nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
        "avg_pool_ceil_skips": positive(nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)),
        "avg_pool_ceil_counts": positive(nn.AvgPool2d(4, 3, 1, ceil_mode=True)),
        "avg_pool_divisor": positive(nn.AvgPool2d(3, 2, 1, ceil_mode=True, divisor_override=5)),
        "avg_pool1d": positive(nn.AvgPool1d(4, 2, 2), SIGNAL),
        "global_pool": positive(nn.AdaptiveAvgPool2d(1)),
        "adaptive_avg_pool": positive(nn.AdaptiveAvgPool2d((3, 4))),
        "adaptive_avg_pool_uneven": positive(nn.AdaptiveAvgPool2d((4, 5))),
        "adaptive_max_pool_uneven": row(nn.AdaptiveMaxPool2d((4, 5))),
        "nearest": row(nn.Upsample(scale_factor=(2, 3))),
        "nearest_uneven": row(nn.Upsample(scale_factor=1.7)),
        "nearest1d": row(nn.Upsample(scale_factor=2), SIGNAL),
        "bilinear": row(nn.Upsample(scale_factor=2, mode="bilinear")),
        "bilinear_corners": row(nn.Upsample((17, 23), mode="bilinear", align_corners=True)),
        "bilinear_uneven": row(nn.Upsample((20, 7), mode="bilinear")),
        "bicubic": row(nn.Upsample(scale_factor=1.5, mode="bicubic")),
    },
    "reductions": {
        "mean": positive(lambda x: x.mean((1, 3))),
        "mean_of_all": positive(torch.mean),
        "sum": positive(lambda x: x.sum(1, keepdim=True)),
        "amax": row(lambda x: x.amax((2, 3))),
        "amin": row(lambda x: x.amin(1, keepdim=True)),
        "max_dim": row(lambda x: x.max(-1).values),
        "argmax": row(lambda x: x.argmax(1), lambda: torch.randperm(24).float().reshape(1, 6, 4), floor=100),
        "variance": row(lambda x: x.var(-1)),
        "logsumexp": row(lambda x: x.logsumexp(1)),
        "cumsum": positive(lambda x: x.cumsum(-1)),
    },
    "movers": {
        "identity": row(lambda x: x),
        "cat": row(lambda x, y: torch.cat([x, y.sigmoid(), x], 1), IMAGE, IMAGE),
        "cat_of_twelve": row(lambda x: torch.cat(x.split(1, -1)[::-1], -1)),
        "stack": row(lambda x, y: torch.stack([x, y], 2), IMAGE, IMAGE),
        "slice": row(lambda x: x[:, 1:, -7::2, 3]),
        "pad": row(lambda x: F.pad(x, (1, 2, 0, 3, 1, 0))),
        "pad_with_value": row(lambda x: F.pad(x.sigmoid(), (1, 2), value=-3.0)),
        "pad_negative": row(lambda x: F.pad(x, (-2, 1, 3, -1))),
        "pad_reflect": row(nn.ReflectionPad2d((2, 1, -1, 3))),
        "pad_replicate": row(nn.ReplicationPad1d((2, 3)), SIGNAL),
        "permute_and_reshape": row(lambda x: x.permute(3, 0, 2, 1).reshape(6, -1)),
        "expand": row(lambda x: x[:, :1].expand(2, 3, -1, -1)),
        "repeat": row(lambda x: x.repeat(2, 1, 2, 1)),
        "flip_and_roll": row(lambda x: x.flip(2).roll(5, 3)),
        "index": row(lambda x: x[:, [3, -1, 0], :, [1, 2, 5]]),
        "pixel_shuffle": row(Seq(nn.Conv2d(4, 12, 1), nn.PixelShuffle(2), nn.Conv2d(3, 5, 1))),
        "pixel_unshuffle": row(nn.PixelUnshuffle(3)),
        "channel_shuffle": row(Seq(nn.Conv2d(4, 6, 1), nn.ChannelShuffle(2), nn.Conv2d(6, 5, 1))),
        "unfold": row(nn.Unfold(2, padding=1, stride=3)),
        "write_through_views": row(_write_through_views),
    },
    "sequences": {
        "layer_norm": row(trained(nn.LayerNorm(16)), TOKENS),
        "layer_norm_uneven_tokens": row(
            Net(lambda m, x: m.norm(x * torch.logspace(0, -1, 6)[:, None]), norm=nn.LayerNorm(16)), TOKENS, floor=28
        ),
        "rms_norm": row(trained(nn.RMSNorm(16)), TOKENS),
        "group_norm": row(trained(nn.GroupNorm(2, 4))),
        "instance_norm": row(nn.InstanceNorm2d(4)),
        "normalize": row(lambda x: F.normalize(x, dim=-1), TOKENS),
        "embedding": row(Net(lambda m, x: m.table(x + 1), table=nn.Embedding(21, 16)), ids),
        "integers_as_floats": row(lambda x: x * 0.5 + 1, ids),
        "masked_mean": row(lambda x, seen: (x * seen[..., None]).sum(1) / seen.sum(1), TOKENS, mask(), floor=27),
        "attention_causal": row(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), (1, 2, 20, 8)),
        "attention_padded": row(
            Net(_padded_attention, attention=nn.MultiheadAttention(16, 2, batch_first=True)), TOKENS, mask(), floor=27
        ),
        "attention_constant_mask": row(
            Net(lambda m, x: (x @ x.mT / 4 + m.bias).softmax(-1) @ x, bias=torch.randn(6, 6) + CAUSAL), TOKENS, floor=30
        ),
        "attention_additive_mask": row(_additive_mask, TOKENS, mask(), floor=30),
        "lstm": row(nn.LSTM(5, 4, 2, bidirectional=True), (3, 1, 5), floor=27),
        "gru": row(nn.GRU(5, 4, batch_first=True), (1, 3, 5), (1, 1, 4), floor=30),
        "rnn_cell": row(nn.RNNCell(5, 4), (2, 5), (2, 4), floor=30),
    },
    "volumes": {
        "conv3d": row(nn.Conv3d(4, 6, (3, 2, 3), (2, 1, 1), (1, 0, 1), groups=2), VOLUME),
        "conv3d_same": row(nn.Conv3d(4, 3, 2, padding="same", dilation=(3, 1, 1)), VOLUME[1:]),
        "max_pool3d": row(nn.MaxPool3d(3, 2, 1, ceil_mode=True), VOLUME),
        "avg_pool3d": positive(nn.AvgPool3d((2, 3, 3), 2, 1, True, False), VOLUME),
        "avg_pool3d_divisor": positive(nn.AvgPool3d(2, divisor_override=3), VOLUME),
        "adaptive_avg_pool3d": positive(nn.AdaptiveAvgPool3d((2, 3, 4)), VOLUME),
        "local_response_norm": row(nn.LocalResponseNorm(3, alpha=0.5)),
    },
    "roundings": {
        **{name: row(getattr(torch, name), off_edges) for name in ("floor", "ceil", "round", "trunc")},
        "floor_divide": row(lambda x: x // -2, off_edges),
        "remainder": row(lambda x: x % 3 + x.fmod(2), off_edges, floor=30),
        "to_integers": row(lambda x: (x.long(), x.floor().int()), off_edges, floor=99),
        "integer_quotients": row(
            lambda n: ((n - 9) // 4, (n - 9) % -3, n.div(7, rounding_mode="trunc")), ids, floor=99
        ),
        "power_of_tensors": positive(lambda x, y: x ** (y / 3), IMAGE, IMAGE, floor=28),
        "negative_base": row(lambda x: (x - 2) ** torch.tensor([2.0, 3.0, 1.0]), (1, 5, 3), floor=28),
        "atan2": row(lambda y, x: torch.atan2(y, x + 0.1), off_edges, off_edges, floor=30),
        "mean_in_float64": positive(lambda x: x.mean(-1, dtype=torch.float64)),
    },
    "orderings": {
        "topk": row(lambda x: tuple(x.topk(3)), distinct(2, 20)),
        "least_of_ties": row(lambda x: x.relu().topk(8, 0, largest=False).values + 1, (12, 3)),
        "argmax_of_a_batch": row(lambda x: x.argmax(-1), distinct(2, 3, 2, 5), floor=99),
        "sort": row(lambda x: tuple(x.sort(0, descending=True)), distinct(11, 3)),
        "median": row(lambda x: tuple(x.median(1)), distinct(3, 6)),
        "pool_indices": row(nn.MaxPool2d(3, 2, 1, return_indices=True, ceil_mode=True), distinct(1, 2, 5, 6)),
        "adaptive_pool3d": row(nn.AdaptiveMaxPool3d((2, 1, 3), return_indices=True), distinct(1, 1, 3, 4, 5)),
        "unpool": row(lambda x: F.max_unpool2d(*F.max_pool2d_with_indices(x, 3, 2), 3, 2), distinct(1, 2, 5, 7)),
    },
    "scatters": {
        "index_put": row(lambda x, at, y: x.index_put((at[0, :1] - 20,), y), (20, 3), ids, (3,)),
        "index_add": row(lambda x, at, y: x.index_add(1, at[0], y, alpha=2), (2, 20), ids, (2, 6), floor=30),
        "scatter_add": row(lambda x, at, y: x.scatter_add(1, at, y), (1, 20), ids, (1, 6), floor=30),
        **{
            f"bag_{mode}": row(nn.EmbeddingBag(20, 5, mode=mode, padding_idx=3), ids, floor=30)
            for mode in ("mean", "max")
        },
        "fold": row(nn.Fold((7, 8), (3, 2), (1, 2), 1, 2), (1, 12, 16)),
        "grid_sample": row(
            lambda x, at: F.grid_sample(x, at * 1.2, align_corners=True), (2, 3, 4, 5), (2, 3, 2, 2), floor=27
        ),
        "computed_kernel": row(lambda x, w: F.conv2d(x, w, None, (2, 1), (0, 1), groups=2), IMAGE, (6, 2, 3, 2)),
        "transposed3d": row(nn.ConvTranspose3d(4, 6, (3, 2, 3), 2, (1, 0, 1), (1, 0, 0), 2), (1, 4, 3, 4, 5)),
        "resize3d": row(lambda x: F.interpolate(x, (3, 5, 4), mode="trilinear") + F.interpolate(x, (3, 5, 4)), VOLUME),
        "losses": row(lambda x, y: (F.mse_loss(x, y), F.huber_loss(x, y, delta=0.5), F.l1_loss(x, y)), SIGNAL, SIGNAL),
        "cross_entropy": row(lambda x, at: F.cross_entropy(x, at[0], ignore_index=3), (6, 20), ids),
        "binary_entropy": row(lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()), SIGNAL, SIGNAL),
    },
    "rarities": {
        **{name: row(getattr(torch, name)) for name in ("tan", "sinh", "cosh", "asinh", "exp2")},
        **{name: row(getattr(torch, name), low=0.1, high=0.9) for name in ("asin", "acos", "atanh", "logit")},
        "power_of_three": row(lambda x: 3**x),
        "rrelu": row(nn.RReLU()),
        "addcdiv": positive(lambda x, y: torch.addcdiv(x, y, x, value=2), IMAGE, IMAGE, floor=30),
        "nan_to_num": row(torch.nan_to_num),
        "any_and_all": row(lambda x, seen: x * seen.any(1) + seen.all(), (1, 6), mask()),
        "bilinear_layer": row(nn.Bilinear(8, 6, 4), (2, 8), (2, 6), floor=30),
        "batch_statistics": row(trained(nn.BatchNorm2d(4, track_running_stats=False)), (2, 4, 9, 12)),
        "cosine_similarity": row(F.cosine_similarity, IMAGE, IMAGE),
        "cdist": row(torch.cdist, (1, 5, 8), (1, 4, 8)),
        "std_mean": positive(lambda x: torch.std_mean(x, -1)),
        "prod": positive(lambda x: x[:, :3].prod(1), floor=30),
        "diagonal": row(lambda x: x.diagonal(1, 1, 3)),
        "rot90": row(lambda x: x.rot90(1, (2, 3))),
        "index_fill": row(lambda x: x.index_fill(-2, torch.tensor([0, -2]), 0.5)),
        "write_by_index": row(_write_by_index),
    },
}
