"""Piecewise-linear models, each as name -> (build, input shape). Their oracle is autograd."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import randomised

IMAGE, VECTOR = (1, 4, 9, 8), (1, 12)


class Net(nn.Module):
    """`function(x, *layers)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def conv(*args, **kwargs):
    return nn.Conv2d(4, 4, *args, **kwargs)


def between(function, shape=IMAGE):
    """`function` after a convolution and a leaky ReLU, so that biases and masks pass through it."""
    kind = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}[len(shape)]
    inner = [function] if isinstance(function, nn.Module) else []

    def run(x, first, *layer):
        return (layer[0] if layer else function)(F.leaky_relu(first(x), 0.3))

    return lambda: Net(run, kind(shape[1], 4, 3, padding=1), *inner), shape


def residual_in_place(x, a, b):
    h = F.relu(a(x), inplace=True)
    shortcut = h
    h = b(h)
    h += shortcut
    return h.relu_()


def through_views(x):
    h = x.clone()
    first = h[:, :2]
    first.clamp_(min=0)
    h[:, 2:, ::2] += 2 * h[:, :2, ::2]
    h.transpose(2, 3)[:, 3, 1] = 0.5
    h.flatten(1)[:, 5:9].mul_(-3)
    return torch.cat([h.flatten(), first.flatten()])


def into_buffer(x):
    out = torch.ones(1, 6, 9, 8, dtype=x.dtype)
    out[:, 1:3] = x[:, :2]
    if x.requires_grad:  # The oracle's pass: autograd has no `out=`.
        out[:, 4:5] = x[:, 2:3] + x[:, 3:]
    else:
        torch.add(x[:, 2:3], x[:, 3:], out=out[:, 4:5])
    out[:, 1:3, :4].zero_()
    return out


def into_garbage(x):
    out = x.new_full((1, 4, 10, 8), torch.nan)
    out[:, :, 1:] = x
    out[:, :2] = out[:, 2:].clone()
    out[:, :, 0] = out[:, :, -1].clone()
    return out


def constant_changes_later(x):
    scale = torch.full((8,), 2.0, dtype=x.dtype)
    h = x * scale.clone() if x.requires_grad else x * scale
    scale += 1
    return h + x.flip(-1) * scale


def reshaped_in_place(x):
    h = x.clone()
    h.transpose_(2, 3).squeeze_(0)
    return h[1:].relu()


def indexed_write(x, accumulate=False):
    h = x.flatten().clone()
    return h.index_put_((torch.tensor([3, 1, 7]),), 2 * x.flatten()[10:13], accumulate=accumulate)


def masked_write(x):
    h = x.clone()
    h[h < 0] = 0
    return h


def looping(x, layer):
    for _ in range(int(x.abs().sum()) % 2 + 2):
        x = layer(x).relu() if x.sum() > 0 else layer(-x)
    return x


def unused_branch(x, a, b):
    torch.fft.fft(b(x)).abs().cumprod(1)
    return a(x)


INDEX = torch.tensor([3, 0, 0, 2])
ADJACENCY = torch.eye(9).roll(1, 0) + 2 * torch.eye(9)
GRID = torch.linspace(-1.1, 1.1, 40).view(1, 4, 5, 2)

CASES = {
    "residual in place": (lambda: Net(residual_in_place, conv(1), conv(3, padding=1)), IMAGE),
    "one ReLU used twice": (
        lambda: Net(lambda x, a, relu: relu(a(relu(a(x)))), conv(1), nn.ReLU(inplace=True)),
        IMAGE,
    ),
    "module made in forward": between(lambda x: nn.Identity()(nn.ReLU()(x - 0.1))),
    "in place on the input": (lambda: Net(lambda x, a: a(x.mul_(2).relu_()), conv(1)), IMAGE),
    "writes through views": between(through_views),
    "writes into a buffer": between(into_buffer),
    "copies of memory that is filled later": between(into_garbage),
    "constant changed after use": between(constant_changes_later),
    "reshaped in place": between(reshaped_in_place),
    "indexed write": between(indexed_write),
    "indexed sum": between(lambda x: indexed_write(x, True)),
    "masked write": between(masked_write),
    "control flow": (lambda: Net(looping, nn.Linear(12, 12)), VECTOR),
    "unused branch": (lambda: Net(unused_branch, conv(1), conv(1)), IMAGE),
    "view by size": (lambda: Net(lambda x, a: a(x.view(x.size(0), -1)), nn.Linear(288, 3)), IMAGE),
    "normalisation inside": between(
        lambda x: (x - torch.arange(4.0).view(4, 1, 1)) / torch.arange(1.0, 5).view(4, 1, 1)
    ),
    "add with alpha": between(lambda x: torch.add(x, x.flip(1), alpha=2) - (3 - x.roll(2, 3))),
    "broadcast sum": between(lambda x: x[:, :1] + x.mean((2, 3), keepdim=True) + x.sum()),
    "vector": (lambda: nn.Sequential(nn.Linear(12, 7), nn.ReLU(), nn.Linear(7, 3)), (12,)),
    "single output": (lambda: Net(lambda x, a: a(x).relu().sum(), nn.Linear(12, 9)), VECTOR),
    "identity": (nn.Identity, VECTOR),
    "grey with global pooling": (
        lambda: nn.Sequential(nn.Conv2d(1, 5, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
        (1, 1, 8, 8),
    ),
    "batch norm": between(nn.BatchNorm2d(4)),
    "batch norm, no affine": between(nn.BatchNorm1d(4, affine=False), (1, 4, 7)),
    "instance norm with statistics": between(nn.InstanceNorm2d(4, track_running_stats=True)),
    "eval dropout": between(nn.Sequential(nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout())),
    "weight norm": between(nn.utils.parametrizations.weight_norm(conv(3))),
    "conv grouped": between(nn.Conv2d(4, 6, 3, groups=2)),
    "conv depthwise": between(nn.Conv2d(4, 8, (3, 2), (2, 1), (2, 0), groups=4)),
    "conv strided dilated": between(conv(3, 2, 1, 2)),
    "conv same": between(conv(3, padding="same", dilation=2)),
    "conv reflect": between(conv(3, padding=2, padding_mode="reflect")),
    "conv circular": between(conv(3, padding=1, padding_mode="circular")),
    "conv replicate": between(conv(3, padding=1, padding_mode="replicate")),
    "conv unbatched": (lambda: Net(lambda x, a: a(x[0]), conv(3)), IMAGE),
    "conv over frames": (
        lambda: Net(lambda x, a: a(x[0]).relu(), conv(3, groups=2)),
        (1, 3, 4, 5, 5),
    ),
    "conv 1d": between(nn.Conv1d(4, 6, 4, 3, 2, groups=2), (1, 2, 17)),
    "conv 3d": between(nn.Conv3d(4, 3, (2, 3, 1), (1, 2, 2), 1), (1, 2, 4, 5, 4)),
    "transposed 1d": between(nn.ConvTranspose1d(4, 3, 3, 2), (1, 2, 7)),
    "transposed 2d": between(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, dilation=2)),
    "transposed 3d": between(nn.ConvTranspose3d(4, 2, 2, 2), (1, 2, 3, 2, 3)),
    "max pool 48×32": between(nn.MaxPool2d(5, 4), (1, 1, 48, 32)),
    "max pool 32×48": between(nn.MaxPool2d(5, 4), (1, 1, 32, 48)),
    "max pool ceil": between(nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    "max pool dilated": between(nn.MaxPool2d(2, 1, dilation=3)),
    "max pool with ties": between(lambda x: F.max_pool2d(F.interpolate(x, scale_factor=2), 3)),
    "max pool 1d": between(nn.MaxPool1d(3, 2), (1, 2, 11)),
    "max pool 3d": between(nn.MaxPool3d(2, 1), (1, 2, 3, 4, 3)),
    "adaptive max pool": between(nn.AdaptiveMaxPool2d((4, 3))),
    "max unpool": between(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
    "average pool tiled": between(nn.AvgPool2d((3, 2))),
    "average pool without padding": between(nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
    "average pool ceil": between(nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
    "average pool divisor": between(nn.AvgPool2d(2, 3, ceil_mode=True, divisor_override=3)),
    "average pool unbatched": between(lambda x: F.avg_pool2d(x[0], 4, 2)),
    "average pool 1d": between(nn.AvgPool1d(3, 2, 1), (1, 2, 11)),
    "average pool 3d": between(nn.AvgPool3d(2, 1), (1, 2, 3, 4, 3)),
    "adaptive average pool": between(nn.AdaptiveAvgPool2d((4, 3))),
    "adaptive average pool 3d": between(nn.AdaptiveAvgPool3d((3, 2, 1)), (1, 2, 3, 4, 3)),
    "pad": between(lambda x: F.pad(x, (1, 2, 0, 3, 1, 0))),
    "pad with a value, and crop": between(lambda x: F.pad(x, (-1, 2, 1, -3), value=1.0)),
    "pad with -inf": between(lambda x: F.max_pool2d(F.pad(x, (1,) * 4, value=-torch.inf), 3)),
    "nearest": between(nn.Upsample((13, 5))),
    "bilinear": between(nn.Upsample(scale_factor=1.5, mode="bilinear", align_corners=True)),
    "bicubic": between(lambda x: F.interpolate(x, (5, 4), mode="bicubic", antialias=True)),
    "trilinear": between(nn.Upsample(scale_factor=2, mode="trilinear"), (1, 2, 2, 3, 2)),
    "grid sample": between(lambda x: F.grid_sample(x, GRID.to(x), align_corners=False)),
    "shuffles": between(nn.Sequential(nn.ChannelShuffle(2), nn.PixelShuffle(2))),
    "unfold and fold": between(lambda x: F.fold(F.unfold(x, 3).relu(), (9, 8), 3)),
    "sliding windows": between(lambda x: x.unfold(2, 3, 2).unfold(3, 4, 1)),
    "slices": between(lambda x: x[0, 1:, ::2, -3:].permute(2, 0, 1).reshape(3, -1)),
    "diagonal and expand": between(lambda x: x.diagonal(1, 2, 3)[..., None].expand(-1, -1, -1, 3)),
    "indexing": between(lambda x: x[:, INDEX, INDEX + 1] + x.index_select(1, INDEX)[:, :, 0]),
    "triangle, repeat, cumsum": between(lambda x: x.tril().repeat(1, 1, 1, 2).cumsum(2)),
    "concatenation": between(lambda x: torch.cat([x, torch.ones_like(x), x[:, :0], x.relu()], 1)),
    "stack and chunk": between(lambda x: torch.stack(x.chunk(2, 1)[::-1], -1)),
    "index add": between(lambda x: torch.ones_like(x).index_add(1, INDEX, x, alpha=2)),
    "einsum": between(lambda x: torch.einsum("ij,bcjk->bkic", ADJACENCY.to(x), x)),
    "weights on the left": between(lambda x: ADJACENCY.to(x) @ x[0, 0]),
    "matrix and vector": between(
        lambda x: x[0, 0].T @ ADJACENCY.to(x)[0] + x[0, 1, 0] @ x.new_ones(8)
    ),
    "addmm with factors": between(
        lambda x: torch.addmm(x[0, 1], ADJACENCY.to(x), x[0, 0], beta=0.5, alpha=3)
    ),
    "sparse weights": between(lambda x: torch.sparse.mm(ADJACENCY.to(x).to_sparse(), x[0, 0])),
    "packed sequence": between(
        lambda x: nn.utils.rnn.pack_padded_sequence(x[0, :2], [5, 3], True).data
    ),
    "negative log-likelihood": between(
        lambda x: F.nll_loss(x[0, :, 0], INDEX, x.new_ones(8).cumsum(0))
    ),
    "outer product": between(lambda x: torch.addr(x[0, 0], x[0, 1, :, 0], x.new_ones(8), alpha=2)),
    "summed products": between(
        lambda x: torch.addbmm(x[0, 0], x[0], x.new_ones(4, 8, 8).tril(), beta=2)
    ),
    "bounded by a tensor": between(lambda x: x[:, 0].clamp_min(x[:, 1])),
    "PReLU": between(nn.PReLU(4)),
    "eval RReLU": between(nn.RReLU()),
    "abs": between(torch.abs),
    "clamps at zero": between(lambda x: x.clamp(min=0) + 2 * x.clamp_max(0) + F.threshold(x, 0, 0)),
    "maximum with zeros": between(lambda x: torch.maximum(x, torch.zeros_like(x))),
    "where": between(lambda x: torch.where(x > 0.1, x, 0.2 * x.flip(1)).masked_fill(x > 1, 2.0)),
    "times a comparison": between(lambda x: x * (x > 0) + x * (x.flip(1) > 0).to(x.dtype)),
    "maxout": between(lambda x: torch.max(x[:, :2], x[:, 2:]) + torch.minimum(x[:, :2], x[:, 2:])),
    "clamp between tensors": between(lambda x: x[:, 0].clamp(x[:, 1] - 1, x[:, 1] + 0.1)),
    "max along an axis": between(lambda x: x.max(1).values + x.min(1, keepdim=True).values),
    "amax with ties": between(lambda x: torch.cat([x, x], 1).amax((1, 3)) + x.max()),
    "top-k and sort": between(lambda x: x.topk(3, 2).values + x.sort(2).values[:, :, :3]),
    "median": between(lambda x: x.median(2).values + x.kthvalue(2, 2).values + x.median()),
    "gather by argmax": between(lambda x: x.gather(1, x.flip(2).argmax(1, keepdim=True))),
    "scatter maximum": between(
        lambda x: x[0, 0, 0].scatter_reduce(0, INDEX, x[0, 1, 0, :4], "amax", include_self=False)
    ),
    "ReLU RNN": (
        lambda: Net(lambda x, a: a(x)[0], nn.RNN(3, 5, nonlinearity="relu", batch_first=True)),
        (1, 4, 3),
    ),
}


def build(name, dtype):
    make, shape = CASES[name]
    model = randomised(copy.deepcopy(make()), shape[1:]).to(dtype)
    return model, torch.randn(shape, dtype=dtype)
