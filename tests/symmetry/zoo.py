"""Small models, each written in a way that a rule keyed on module types would get wrong."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import randomised


class Custom(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def conv(a, b, k=3, **options):
    return nn.Conv2d(a, b, k, padding=k // 2, **options)


def mlp(activation=nn.ReLU):
    return nn.Sequential(
        nn.Linear(6, 8), activation(), nn.Linear(8, 7), activation(), nn.Linear(7, 4)
    )


def residual(m, x):
    h = F.relu(m.norm(m.stem(x)), inplace=True)
    out = m.branch(h)
    out += h
    out = torch.add(m.act(out), m.side(x), alpha=2)
    return m.head(m.act(out).mean((2, 3)))


def reused(m, x):
    h = m.stem(x).relu()
    for _ in range(2):
        h = F.leaky_relu(m.norm(m.loop(h)), 0.1)
    return m.head(F.adaptive_avg_pool2d(h, 1).squeeze())


def flattened(m, x):
    h = F.max_pool2d(m.stem(x).clamp(min=0), 2, return_indices=True)[0]
    return m.head(h.view(h.size(0), -1))


def channels_last(m, x):
    return m.head(m.stem(x).relu().permute(0, 2, 3, 1).flatten(1))


def lenet(m, x):
    h = m.second(m.stem(x).relu()).relu()
    return m.head(m.hidden(h.view(-1, 4 * 8 * 8)).relu())


def split(m, x):
    a, b = m.stem(x).chunk(2, 1)
    h = torch.cat([a.relu().flip(2), x, m.branch(b).abs(), b], 1)
    return m.head(m.mix(h).relu().amax((2, 3)))


def treated_apart(m, x):
    h = m.stem(x)
    h[:, :3].relu_()
    return m.head(m.mix(h).relu().mean((2, 3)))


def gated(m, x):
    h = m.stem(x).relu()
    h = h * m.channel(h.mean((2, 3), keepdim=True)).sigmoid() * m.spatial(h).sigmoid()
    return m.head(m.mix(h).relu().sum(3).sum(2) / 64)


def raw(m, x):
    h = (x.flatten(1) @ m.first + m.shift).relu() * m.gain.view(1, -1)
    return (h @ m.second.T).relu() @ m.head.weight.t()


def tied(m, x):
    h = m.encode(m.stem(x.flatten(1)).relu()).relu()
    return m.head(m.hidden(F.linear(h, m.encode.weight.t())).relu())


def read_twice(m, x):
    h = m.stem(x).relu() * m.stem.weight[0].sum()
    return m.head(m.mix(h).relu().mean((2, 3)))


def unknown(m, x):
    h = m.stem(x).cumsum(1)
    h = m.mix(torch.where(h > 0.1, h, 0.2 * h) + 1).relu()
    return {"logits": m.head(h.mean((2, 3))), "hidden": [m.side(x)]}


def pooled(*layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4))


def parameter(*shape):
    return nn.Parameter(torch.empty(shape))


def stemmed(forward, head=6, **parts):
    return Custom(forward, stem=conv(3, 6), head=nn.Linear(head, 4), **parts)


ZOO = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 6), nn.BatchNorm1d(6), *mlp()),
    "residual": lambda: stemmed(
        residual, norm=nn.BatchNorm2d(6), branch=conv(6, 6), side=conv(3, 6, 1), act=nn.ReLU(True)
    ),
    "reused": lambda: stemmed(reused, loop=conv(6, 6, bias=False), norm=nn.BatchNorm2d(6)),
    "flattened": lambda: stemmed(flattened, head=96),
    "channels_last": lambda: stemmed(channels_last, head=384),
    "lenet": lambda: stemmed(lenet, second=conv(6, 4), hidden=nn.Linear(256, 6)),
    "split": lambda: stemmed(split, branch=conv(3, 5), mix=conv(14, 6, 1)),
    "treated_apart": lambda: stemmed(treated_apart, mix=conv(6, 6)),
    "gated": lambda: stemmed(gated, channel=conv(6, 6, 1), spatial=conv(6, 1), mix=conv(6, 6)),
    "read_twice": lambda: stemmed(read_twice, mix=conv(6, 6)),
    "unknown": lambda: stemmed(unknown, mix=conv(6, 6), side=conv(3, 2)),
    "raw": lambda: Custom(
        raw,
        first=parameter(192, 6),
        shift=parameter(6),
        gain=parameter(6),
        second=parameter(5, 6),
        head=nn.Linear(5, 4),
    ),
    "tied": lambda: Custom(
        tied,
        stem=nn.Linear(192, 6),
        encode=nn.Linear(6, 5),
        hidden=nn.Linear(6, 6),
        head=nn.Linear(6, 4),
    ),
    "grouped": lambda: pooled(
        conv(3, 6),
        nn.PReLU(6),
        conv(6, 6, groups=6),
        conv(6, 12, groups=2, bias=False),
        nn.BatchNorm2d(12, affine=False),
        nn.ReLU(),
        nn.ChannelShuffle(2),
        nn.ConvTranspose2d(12, 9, 2, stride=2, groups=3, bias=False),
        nn.BatchNorm2d(9),
        nn.ReLU(),
        conv(9, 18, groups=9),
        conv(18, 6, 1),
        nn.ReLU(),
        width=6,
    ),
    "normalised": lambda: pooled(
        conv(3, 6, padding_mode="reflect"),
        nn.GroupNorm(2, 6),
        nn.Upsample(scale_factor=2),
        nn.ConstantPad2d(1, 0.5),
        nn.Dropout(),
        nn.utils.parametrizations.weight_norm(conv(6, 6)),
        conv(6, 6),
        nn.ReLU(),
        width=6,
    ),
}


def built(name):
    return randomised(ZOO[name]().double(), (3, 8, 8))
