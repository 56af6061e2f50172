"""Random programs: any wiring of these operations must keep its function, or be refused."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from tests.support import randomised, relative
from tests.symmetry.zoo import conv

OPERATIONS = {
    "conv": lambda m, i, a, b: m.convs[i](a),
    "another conv": lambda m, i, a, b: m.convs[i + 2](a),
    "grouped": lambda m, i, a, b: m.grouped[i](a),
    "norm": lambda m, i, a, b: m.norms[i](a),
    "group norm": lambda m, i, a, b: m.group_norm(a),
    "join": lambda m, i, a, b: m.join(torch.cat([a, b], 1)),
    "relu": lambda m, i, a, b: F.relu(a, inplace=bool(i)),
    "tanh": lambda m, i, a, b: a.tanh_() if i else a.tanh(),
    "part": lambda m, i, a, b: (a[:, i : i + 2].relu_(), a)[1],
    "rows": lambda m, i, a, b: (a[:, :, :2].add_(b[:, :, 2:].clone()), a)[1],
    "add": lambda m, i, a, b: a.add_(b.clone()) if i else a - b,
    "shift": lambda m, i, a, b: a + m.shift if i else 1 - a,
    "multiply": lambda m, i, a, b: a * (b.sigmoid() if i else b),
    "gain": lambda m, i, a, b: a * m.shift if i else a / 3,
    "one channel": lambda m, i, a, b: a * b[:, 1:2] if i else a + b[:, :1],
    "maximum": lambda m, i, a, b: torch.maximum(a, b) if i else a * (b > 0),
    "pool": lambda m, i, a, b: (F.max_pool2d if i else F.avg_pool2d)(a, 3, 1, 1),
    "mean": lambda m, i, a, b: a + b.mean(1 + i, keepdim=True),
    "halves": lambda m, i, a, b: torch.cat([a[:, 2:], b[:, :2]], 1),
    "reorder": lambda m, i, a, b: a.flip(1) if i else a.roll(1, 1),
    "shuffle": lambda m, i, a, b: a.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2),
    "transpose": lambda m, i, a, b: a.transpose(1 + i, 3).contiguous(),
}
STEPS = st.tuples(
    st.sampled_from(list(OPERATIONS)), st.integers(0, 1), st.integers(1, 2), st.integers(1, 4)
)


class Program(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.stems = nn.ModuleList(conv(2, 4) for _ in range(4))
        self.convs = nn.ModuleList(conv(4, 4, 1, bias=i < 2) for i in range(4))
        self.grouped = nn.ModuleList(conv(4, 4, groups=groups) for groups in (2, 4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(4, affine=affine) for affine in (True, False))
        self.group_norm, self.join, self.head = nn.GroupNorm(2, 4), conv(8, 4, 1), nn.Linear(64, 3)
        self.shift = nn.Parameter(torch.empty(4, 1, 1))

    def forward(self, x):
        stack = [stem(x) for stem in self.stems]
        for name, variant, first, second in self.steps:
            stack.append(OPERATIONS[name](self, variant, stack[-first], stack[-second]))
        return self.head(stack[-1].flatten(1)) + self.head(stack[-2].flatten(1))


@pytest.mark.filterwarnings("ignore:The model does not use")
@settings(max_examples=60)
@example([("gain", 1, 1, 3), ("part", 1, 2, 3), ("halves", 1, 2, 2)], 0)
@example([("shuffle", 1, 2, 4), ("reorder", 1, 2, 4), ("rows", 0, 2, 3), ("pool", 1, 2, 1)], 0)
@given(st.lists(STEPS, min_size=1, max_size=7), st.integers(0, 100))
def test_any_program_keeps_its_function(steps, seed):
    model = randomised(Program(steps).double(), (2, 4, 4), seed)
    x = torch.randn(4, 2, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    for name in km.symmetry.__all__:
        options = {"signs": True} if name == "teleport" else {}
        try:
            new = getattr(km.symmetry, name)(model, x[:1], seed, **options)
        except km.UnsupportedOperation as error:
            assert "can change nothing" in str(error)
            continue
        with torch.no_grad():
            assert relative(new(x), model(x)) < 1e-10
