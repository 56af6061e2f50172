import os
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from knowmat.contract.backends.live import stencil, tile
from tests.support import autograd_matrix, randomised, relative


class RandomGraph(nn.Module):
    """Feature maps that each come from one or two random earlier ones."""

    def __init__(self, seed, classes):
        super().__init__()
        rng = random.Random(seed)
        self.layers, self.steps = nn.ModuleList(), []
        maps = [torch.zeros(1, 3, rng.randint(6, 11), rng.randint(6, 11))]
        self.shape = maps[0].shape
        for _ in range(rng.randint(3, 14)):
            a, b = rng.randrange(max(0, len(maps) - 3), len(maps)), rng.randrange(len(maps))
            self.steps.append((self.draw(rng, maps[a].shape[1]), a, b))
            maps.append(self.eval().steps[-1][0](maps[a], maps[b]))
        self.head = nn.Linear(maps[-1].shape[1] + maps[len(maps) // 2].shape[1], classes)

    def draw(self, rng, width):
        def resized(b, a):
            return F.interpolate(b, a.shape[2:])

        def layer(module):
            self.layers.append(module)
            return lambda a, _: module(a)

        groups = rng.choice([g for g in (1, 1, 2, 3, width) if width % g == 0])
        out, size = groups * rng.randint(1, 9 if groups < 4 else 1), rng.choice([1, 3])
        geometry = (size, rng.choice([1, 1, 2]), size // 2)
        kinds = [
            lambda: layer(nn.Conv2d(width, out, *geometry, groups=groups)),
            lambda: layer(nn.Sequential(nn.Conv2d(width, out, *geometry), nn.ReLU(True))),
            lambda: layer(
                nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, out, 1))
            ),
            lambda: layer(nn.ConvTranspose2d(width, out, 2, groups=groups)),
            lambda: layer(
                rng.choice([nn.ReLU(), nn.PReLU(width), nn.GELU(), nn.GroupNorm(1, width)])
            ),
            lambda: layer(rng.choice([nn.MaxPool2d, nn.AvgPool2d])(3, rng.choice([1, 2]), 1)),
            lambda: layer(nn.AdaptiveAvgPool2d((5, 3))),
            lambda: lambda a, b: a + resized(b, a)[:, torch.arange(width) % b.shape[1]],
            lambda: lambda a, b: (a + b if a.shape == b.shape else a - 0.5 * a.flip(1)).relu(),
            lambda: lambda a, b: torch.cat([a, resized(b, a)], 1),
            lambda: lambda a, b: a * b.mean().sigmoid() + a.mean(1, keepdim=True),
            lambda: lambda a, b: F.pad(a, (1, 0, 0, 2))[:, : max(1, width - 1)].transpose(2, 3),
        ]
        return rng.choice(kinds)()

    def forward(self, x):
        maps = [x]
        for step, a, b in self.steps:
            maps.append(step(maps[a], maps[b]))
        ends = maps[-1], maps[len(maps) // 2]
        return self.head(torch.cat([end.relu().mean((2, 3)) for end in ends], 1))


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.sampled_from([1, 17, 50, 150]))
def test_random_graphs(seed, classes):
    torch.manual_seed(seed)
    model = randomised(RandomGraph(seed, classes), seed=seed)
    x = torch.randn(model.shape)
    live, dense = (km.matrix(model, x, backend=backend) for backend in ("live", "dense"))
    # One row at a time never goes through a cut.
    expected = torch.cat([dense.rows([row]) for row in {0, classes - 1}])
    assert relative(live.dense(), dense.dense()) < 1e-5
    assert relative(live.dense()[list({0, classes - 1})], expected) < 1e-5


def wide_network(classes=300):
    block = [nn.Conv2d(48, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU()]
    layers = nn.Conv2d(3, 48, 3), nn.ReLU(), *block, nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return randomised(nn.Sequential(*layers, nn.Linear(48, classes)), (3, 20, 21))


@pytest.mark.parametrize("layer", [0, 3])
@pytest.mark.parametrize("skip", [False, True])
def test_a_whole_layer_that_is_off(layer, skip):
    network = wide_network(40)
    network[layer].bias.data.fill_(-1e3)

    def model(x):
        return network(x) + skip * x.flatten(1)[:, :40]

    x = torch.randn(1, 3, 20, 21)
    live = km.matrix(model, x, backend="live").dense()
    assert relative(live, autograd_matrix(model, x)) < 1e-5
    assert live[:, :-1].count_nonzero() == 40 * skip


@pytest.mark.parametrize(
    ("space", "kernel", "stride", "padding"),
    [
        ((14, 16), 7, 2, 3),
        ((13, 18), (5, 3), (4, 1), (2, 0)),
        ((9, 10), 4, 4, 0),
        ((23,), 5, 3, 4),
        ((5, 6, 7), 4, (1, 2, 3), 1),
    ],
)
@pytest.mark.parametrize("with_skip", [False, True])
def test_strided_stems(space, kernel, stride, padding, with_skip):
    """They are pulled in patches, which need not divide the input."""

    class Stem(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = getattr(nn, f"Conv{len(space)}d")(3, 5, kernel, stride, padding)
            self.head, self.skip = nn.LazyLinear(20), nn.LazyLinear(20)

        def forward(self, x):
            x = torch.cat([x, -x])  # Two images in one sample.
            x = x.relu() if with_skip else x
            out = self.head(self.conv(x).relu().view(1, -1))
            return out + self.skip(x.view(1, -1)) if with_skip else out

    model, x = Stem().eval(), torch.randn(1, 3, *space)
    model(x)
    model.skip = model.skip if with_skip else None
    assert relative(km.matrix(model, x, backend="live").dense(), autograd_matrix(model, x)) < 1e-5


def test_a_step_that_is_written_past_the_caches():
    layers = nn.Conv2d(1, 40, 1), nn.PReLU(40), nn.Conv2d(40, 2, 3), nn.AdaptiveAvgPool2d(6)
    model = randomised(nn.Sequential(*layers, nn.Flatten()))
    x = torch.randn(1, 1, 60, 60)
    assert 4 * 64 * model[0](x).numel() > stencil._BYPASS_BYTES
    live = km.matrix(model, x, range(64), backend="live").dense()
    assert relative(live[::21], autograd_matrix(model, x, range(0, 64, 21))) < 1e-5


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("max_memory", [None, 5_000_000])
def test_threads_and_block_sizes_do_not_change_the_result(threads, max_memory):
    model, x = wide_network(), torch.randn(1, 3, 20, 21)
    expected, before = autograd_matrix(model, x, range(0, 300, 30)), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for backend in ("live", "dense"):
            M = km.matrix(model, x, backend=backend, max_memory=max_memory)
            assert relative(M.dense()[::30], expected) < 1e-5
    finally:
        torch.set_num_threads(before)


def test_the_cut_counts_live_units_and_skips():
    first, middle, last, skip = (
        nn.Linear(400, 64),
        nn.Linear(64, 90),
        nn.Linear(90, 200),
        nn.Linear(5, 200),
    )
    x = torch.randn(1, 400)

    def model(x):
        return last(middle(first(x).relu()).tanh()) + skip(side)

    def with_skip(x):
        nonlocal side
        side = x[:, :5].clone()
        return model(x)

    side = torch.zeros(1, 5)
    live = int((first(x) > 0).sum())
    for function, width in ((model, live), (with_skip, live + 5)):
        M = km.matrix(function, x)
        head = M.slope.head()
        assert head.shape == (200, width)
        assert relative(head @ torch.cat(list(M.slope.body())), M.effective()[:, :-1]) < 1e-5


def run(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_small_problems_load_neither_kernels_nor_compiler():
    run(
        "import sys, torch, knowmat as km\n"
        "km.matrix(torch.nn.Conv2d(3, 4, 3), torch.randn(1, 3, 9, 9)).dense()\n"
        "assert not {'numba', 'torch._dynamo', 'timm', 'matplotlib', 'scipy'} & set(sys.modules)"
    )


@pytest.mark.parametrize(
    ("features", "shape"), [("+avx512f", (16, 4)), ("+avx", (8, 2)), ("+neon", (4, 4))]
)
def test_the_tiles_of_other_processors(tmp_path, features, shape):
    """The compiler splits or widens vectors, so any processor can run any tile's logic."""
    if shape == (tile.LANES, tile.VECTORS):
        pytest.skip("the other tests use this tile")
    run(
        "from unittest import mock\n"
        "import numba.core.codegen as codegen\n"
        "import numba.core.registry as registry\n"
        "registry.cpu_target.target_context\n"
        f"with mock.patch.object(codegen, 'get_host_cpu_features', lambda: {features!r}):\n"
        "    from knowmat.contract.backends.live import tile\n"
        f"assert (tile.LANES, tile.VECTORS) == {shape}\n"
        "import torch, knowmat as km\n"
        "from tests.contract.test_live import relative, wide_network\n"
        "depthwise, x = torch.nn.Conv2d(3, 3, 3, groups=3), torch.randn(1, 3, 22, 23)\n"
        "model = torch.nn.Sequential(depthwise, wide_network())\n"
        "live, dense = (km.matrix(model, x, backend=b).dense() for b in ('live', 'dense'))\n"
        "few = km.matrix(model, x, range(10), backend='live').dense()\n"
        "assert relative(live, dense) < 1e-5 and relative(few, dense[:10]) < 1e-5",
        NUMBA_CACHE_DIR=str(tmp_path),
    )
