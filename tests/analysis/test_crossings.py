"""`crossings` and `hamming`, against patterns that plain forward passes give."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from knowmat.analysis import walls
from tests.support import autograd_matrix, randomised, relative


class Small(nn.Module):
    """Has max pooling and a skip. `pattern` lists its signs and winners, a row for each input."""

    def __init__(self, side=4):
        super().__init__()
        self.conv, self.skip = nn.Conv2d(1, 2, 3, padding=1), nn.Linear(side**2 // 2, 6)
        self.hidden, self.last = nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        first = self.conv(x)
        pooled, winners = F.max_pool2d(F.leaky_relu(first, 0.1), 2, return_indices=True)
        second = self.skip(pooled.flatten(1))
        third = self.hidden(second.relu()) + second
        self.parts = first > 0, winners, second > 0, third > 0
        return self.last(third.abs())

    def pattern(self, x):
        self(x)
        return torch.cat([part.flatten(1).long() for part in self.parts], 1)


def regions(model, x, y):
    """Times on both sides of every wall, and the number of changes, by sampling and bisection."""
    times = torch.linspace(0, 1, 2001).double()
    for _ in range(36):
        patterns = model.pattern(x + times.view(-1, 1, 1, 1) * (y - x))
        changes = (patterns[1:] != patterns[:-1]).sum(1)
        left, right = times[:-1][changes > 0], times[1:][changes > 0]
        times = torch.cat([left, (left + right) / 2, right]).unique()
    return [0, *((left + right) / 2).tolist(), 1], int(changes.sum())


def holds(model, x, y, tolerance=1e-12):
    walk = km.crossings(model, x, y)
    change = autograd_matrix(model, y) - autograd_matrix(model, x)
    assert relative(walk.smooth + walk.jumps, change) < tolerance
    assert walk.jumps.sum(1).abs().max() < tolerance * change.abs().sum(1).max()
    assert not walk.smooth[:, -1].any()
    assert walk.hamming == km.hamming(model, x, y) <= walk.count
    return walk


@settings(max_examples=6)
@given(st.integers(0, 10**6))
def test_count_and_both_parts_match_brute_force(seed):
    torch.manual_seed(seed)
    model, (x, y) = randomised(Small(), seed=seed).double(), torch.randn(2, 1, 1, 4, 4).double()
    walk = holds(model, x, y)
    times, count = regions(model, x, y)
    assert walk.count == count
    assert walk.hamming == int((model.pattern(x) != model.pattern(y)).sum())
    smooth = 0
    for start, end in itertools.pairwise(times):
        slope = torch.autograd.functional.jacobian(model, x.lerp(y, (start + end) / 2))
        smooth += (end - start) * slope.view(3, -1) * (y - x).flatten()
    assert relative(walk.smooth[:, :-1], smooth) < 1e-10


def test_more_than_a_thousand_crossings_with_max_pooling():
    model = nn.Sequential(
        *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(6, 8, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(128, 16), nn.PReLU(16), nn.Linear(16, 5)),
    )
    model = randomised(model, (3, 16, 16)).double()
    assert holds(model, *torch.randn(2, 1, 3, 16, 16).double()).count > 1000


def mlp(activation=nn.ReLU, bias=True):
    sizes = itertools.pairwise((4, 12, 12, 3))
    layers = [part for a, b in sizes for part in (nn.Linear(a, b, bias), activation())]
    return randomised(nn.Sequential(*layers[:-1])).double()


def test_without_pooling_count_and_hamming_share_parity():
    walks = [holds(mlp(), *3 * torch.randn(2, 4).double()) for _ in range(10)]
    assert all((walk.count - walk.hamming) % 2 == 0 for walk in walks)
    assert any(walk.count > walk.hamming for walk in walks)


def test_one_wall_by_hand():
    x, y = torch.tensor([0.0, 0.0]), torch.tensor([4.0, 0.0])
    walk = km.crossings(lambda z: 3 * (z[:1] + 2 * z[1:] - 1).relu(), x, y)
    assert (walk.count, walk.smooth.tolist(), walk.jumps.tolist()) == (1, [[9, 0, 0]], [[3, 0, -3]])


def test_simultaneous_crossings():
    x, y = torch.randn(2, 4).double()
    # With no biases, every unit of every layer meets its wall at the origin.
    through_origin = holds(mlp(bias=False), x, -2 * x)
    assert through_origin.count == through_origin.hamming > 12
    twice = holds(mlp(lambda: nn.Sequential(nn.ReLU(), nn.ReLU())), x, y)
    assert twice.count == 2 * holds(mlp(), x, y).count


@pytest.mark.parametrize("unit", [torch.relu, torch.abs, lambda z: z.clamp(min=0), F.leaky_relu])
def test_ends_that_lie_on_walls(unit):
    layer = randomised(nn.Linear(4, 3)).double()
    x, y = torch.tensor([[0.0, 0, 0, 1], [1, -1, 0, 0]]).double()
    for ends in ((x, y), (y, x)):
        walk = holds(lambda z: layer(unit(z)), *ends)
        assert walk.count == 2
        assert relative(walk.smooth[:, :-1], layer.weight * (unit(ends[1]) - unit(ends[0]))) < 1e-14


def test_ties_in_pooling_windows():
    model, x = randomised(Small(6)).double(), torch.randn(1, 1, 6, 6).double()
    for ends in ((torch.ones_like(x), x), (x, 0 * x), (x.round(), (2 * x).round().flip(3))):
        holds(model, *ends)


@pytest.mark.parametrize(
    "model",
    [lambda z: F.max_pool1d(z.relu(), 2), lambda z: (2 * F.max_pool1d(z, 2)).relu()],
    ids=["relu first", "pooling first"],
)
@pytest.mark.parametrize(
    ("x", "y", "distance"), [([-1, -2], [-2, -1], 0), ([-1, -2], [-2, 1], 1), ([1, 2], [2, 1], 1)]
)
def test_windows_that_are_wholly_off_count_as_no_change(model, x, y, distance):
    x, y = torch.tensor([[x]]).double(), torch.tensor([[y]]).double()
    assert km.hamming(model, x, y) == km.crossings(model, x, y).count == distance


def test_a_window_that_wakes_with_another_winner_is_a_crossing():
    x, y = torch.tensor([[[1.0, -3]]]), torch.tensor([[[-3.0, 1]]])
    walk = holds(lambda z: F.max_pool1d(z.relu(), 2), x.double(), y.double())
    assert (walk.count, walk.hamming) == (3, 3)


def test_float32_with_an_operator_and_in_inference_mode():
    layers = nn.Upsample(scale_factor=1.5, mode="bicubic"), nn.Conv2d(1, 2, 3), nn.ReLU()
    model = randomised(nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 3)))
    x, y = torch.randn(2, 1, 1, 4, 4)
    walk = holds(model, x, y, 1e-5)
    with torch.inference_mode():
        assert km.crossings(model, x, y).jumps.equal(walk.jumps)
    assert walk.jumps.dtype == torch.float32


def test_no_walls():
    x, y = torch.randn(2, 4).double()
    still = km.crossings(mlp(), x, x)
    assert still.count == 0 and not still.smooth.any() and not still.jumps.any()
    assert holds(nn.Linear(4, 2).double(), x, y).count == 0


def test_a_wrong_jump_cannot_hide(monkeypatch):
    true = walls.Change
    monkeypatch.setattr(walls, "Change", lambda u, s, w: true(u, s, [1.01 * v for v in w]))
    with pytest.raises(km.Inexact, match="misses"):
        km.crossings(mlp(), *torch.randn(2, 4).double())


def test_too_many_walls_are_refused():
    x = torch.ones(200_000)
    assert km.hamming(torch.relu, x, -x) == 200_000
    with pytest.raises(km.TooLarge, match=r"at least 200,000 walls.*10,000"):
        km.crossings(torch.relu, x, -x)
    ends = torch.tensor([[-2.0], [2.0]])
    with pytest.raises(km.TooLarge, match="more than 2"):
        km.crossings(lambda z: (z.abs() - 1).relu(), *ends, limit=2)
    assert km.crossings(lambda z: (z.abs() - 1).relu(), *ends, limit=3).count == 3


@pytest.mark.parametrize("function", [km.crossings, km.hamming])
def test_other_models_and_inputs_are_refused(function):
    x, y = torch.tensor([[1.0, 2, 3, 4], [-1, 2, 3, 9]]).double()
    for model in (mlp(nn.GELU), mlp(nn.ReLU6), lambda z: z * (z > 0)):
        with pytest.raises(km.UnsupportedOperation, match="not ReLU-like"):
            function(model, x, y)
    with pytest.raises(km.UnsupportedOperation, match="one branch"):
        function(lambda z: z.relu() if z[0] > 0 else 2 * z, x, y)
    for other in (y[:3], y.float(), y * torch.nan):
        with pytest.raises(km.InvalidInput):
            function(mlp(), x, other)


def test_a_pretrained_network(hub, photos):
    from knowmat.inputs import open_inputs
    from knowmat.models import ModelSpec

    loaded = ModelSpec.parse("timm:resnet18.a1_in1k", size=32).load()
    network = loaded.module.double()
    x = loaded.prepare(open_inputs(photos[:1])[0]).x
    y = x + 1e-3 * torch.randn_like(x)
    assert holds(lambda z: network(z)[:, :3], x, y, 1e-10).count > 5
