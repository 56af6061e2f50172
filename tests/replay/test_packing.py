"""Folded and packed weights, which only float32 has, against autograd in float64."""

import copy

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from tests.support import autograd_matrix, is_replayed, randomised, relative
from tests.trace.cases import CASES, Net, build

pytestmark = pytest.mark.filterwarnings("error:Preparing cannot")


def assert_right(model, shape, classes=None, tolerance=2e-5):
    example, x = torch.randn(2, *shape).split(1)
    found = km.matrix(km.prepare(model, example), x, classes)
    expected = autograd_matrix(copy.deepcopy(model).double(), x.double(), classes)
    assert relative(found.dense(), expected) < tolerance
    # The fused steps are given up if they disagree with the model, which would hide their faults.
    assert is_replayed(found) and not stopped
    return found, x


stopped = []


@pytest.fixture(autouse=True)
def _note_stops(monkeypatch):
    stopped.clear()
    monkeypatch.setattr("knowmat.trace.replay.template.Template.stop_fusing", stopped.append)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=80)
@given(
    channels=st.sampled_from([(3, 8, 1), (1, 4, 1), (16, 6, 1), (6, 6, 6), (4, 8, 2), (4, 8, 4)]),
    kernel=pairs(1, 4),
    stride=pairs(1, 3),
    padding=pairs(0, 4),
    dilation=st.sampled_from([1, 1, 2]),
    size=pairs(7, 10),
    parts=st.tuples(*[st.booleans()] * 4),
)
def test_any_convolution(channels, kernel, stride, padding, dilation, size, parts):
    (inputs, outputs, groups), (bias, norm, adds, relu) = channels, parts
    options = inputs, outputs, kernel, stride, padding, dilation, groups, bias

    def run(x, first, second, after):
        h = after(first(x)) + second(x) if adds else after(first(x))
        return (h.relu() if relu else h).flatten(2).cumsum(2)[..., -1]

    after = nn.BatchNorm2d(outputs, affine=bias) if norm else nn.Identity()
    model = Net(run, nn.Conv2d(*options), nn.Conv2d(*options), after)
    assert_right(randomised(model, (inputs, *size)), (inputs, *size))


@pytest.mark.parametrize("name", list(CASES)[::3])
def test_other_steps_take_images_in_another_order(name):
    model, x = build(name, torch.float32)
    found = km.matrix(km.prepare(model, torch.randn_like(x)), x)
    assert relative(found.dense(), km.matrix(model, x).dense()) < 1e-5 and not stopped


def test_a_resnet_in_every_way_that_it_is_pulled():
    model = randomised(torchvision.models.resnet18(num_classes=24), (3, 32, 32))
    found, x = assert_right(model, (3, 32, 32), [0, 5], 1e-4)
    fast, fresh = km.prepare(model, x), km.matrix(model, x, [0, 5])
    names = "conv1", "layer1.0.conv1", "layer1.0.bn1", "layer3"
    for ours, theirs in zip(*(m.through(*names).values() for m in (found, fresh)), strict=True):
        assert relative(ours, theirs) < 1e-4
    for backend in ("few_rows", "live"):
        assert relative(km.matrix(fast, x, [0, 5], backend=backend).dense(), fresh.dense()) < 1e-4
    assert relative(km.matrix(fast, x).dense(), km.matrix(model, x).dense()) < 1e-4
    options = {"classes": [0, 5], "baseline": x.flip(2)}
    assert relative(*(km.matrix(m, x, **options).dense() for m in (fast, model))) < 1e-3


@pytest.mark.parametrize("onednn", [False, True])
def test_linear_layers_and_a_wide_head(onednn, monkeypatch):
    monkeypatch.setattr("knowmat.core.pytorch.PREFERS_ONEDNN", onednn)
    layers = nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256, bias=False), nn.ReLU()
    model = randomised(nn.Sequential(*layers, layers[0], nn.Linear(256, 4096)))
    found, x = assert_right(model, (3, 256), [7, 9000])
    assert (
        relative(found.through("1")["1"], km.matrix(model, x, [7, 9000]).through("1")["1"]) < 1e-5
    )


def test_one_kernel_under_two_norms():
    def run(x, conv, first, second):
        return second(conv(first(conv(x)).relu())).mean((2, 3))

    model = Net(run, nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.BatchNorm2d(4))
    assert_right(randomised(model, (4, 5, 5)), (4, 5, 5))


def test_what_a_quantiser_reads_is_not_folded():
    def run(x, conv, norm):
        return norm(conv(x)).mul(2**22).round().remainder(2).mean((2, 3)) + x.mean((2, 3))

    model = randomised(Net(run, nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)), (4, 8, 8))
    example, x = torch.randn(2, 4, 8, 8).split(1)
    found = km.matrix(km.prepare(model, example), x)
    assert found.logits.equal(model(x)[0]) and is_replayed(found) and not stopped


def test_folding_stops_where_it_changes_the_output(monkeypatch):
    def run(x, conv, norm):
        return norm(conv(x)).mul(1e5).sin().mean((2, 3))

    monkeypatch.undo()
    model = randomised(Net(run, nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)), (4, 8, 8))
    example, x = torch.randn(2, 4, 8, 8).split(1)
    found = km.matrix(km.prepare(model, example), x)
    assert found.logits.equal(model(x)[0]) and is_replayed(found)


def test_with_little_memory_nothing_is_packed(monkeypatch):
    model = randomised(nn.Conv2d(4, 4, 3))
    monkeypatch.setattr("knowmat.trace.replay.weights.free_memory", lambda _: 1000)
    assert assert_right(model, (4, 5, 5))[0].slope.trace.packing is None
