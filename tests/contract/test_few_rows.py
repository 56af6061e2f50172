import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from knowmat.contract.backends.few_rows import FewRows
from knowmat.contract.plan import Plan
from tests.contract.test_live import RandomGraph
from tests.support import autograd_matrix, randomised, relative


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.sampled_from([1, 2, 5, 12, 13, 40]))
def test_random_graphs(seed, classes):
    torch.manual_seed(seed)
    model = randomised(RandomGraph(seed, classes), seed=seed)
    x = torch.randn(model.shape)
    found = km.matrix(model, x, backend="few_rows").dense()
    assert relative(found, km.matrix(model, x, backend="dense").dense()) < 1e-5


@pytest.mark.parametrize("samples", [1, 3, 64])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_resnet_equals_autograd_sample_by_sample(samples, threads):
    model = randomised(torchvision.models.resnet18(num_classes=5), (3, 36, 32))
    model, before = (
        nn.Sequential(*list(model.children())[:6], nn.AvgPool2d(4)),
        torch.get_num_threads(),
    )
    batch = torch.randn(samples, 3, 36, 32)
    try:
        torch.set_num_threads(threads)
        found = km.matrices(model, batch, [0, 7, 99], backend="few_rows")
    finally:
        torch.set_num_threads(before)
    assert relative(found[-1], autograd_matrix(model, batch[-1:], [0, 7, 99])) < 1e-5


@pytest.mark.parametrize("convolution", [nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d])
def test_other_numbers_of_axes(convolution):
    layers = convolution(2, 20, 3, 2, 1), nn.ReLU(), convolution(20, 9, 2, dilation=2), nn.ReLU()
    model = randomised(nn.Sequential(*layers))
    x = torch.randn(1, 2, 9, 8, 8) if convolution is nn.Conv3d else torch.randn(1, 2, 24)
    found = km.matrix(model, x, "top3", backend="few_rows").dense()
    assert (
        relative(found, autograd_matrix(model, x, model(x).flatten().topk(3).indices.tolist()))
        < 1e-5
    )


def convolving(groups=1):
    """Without groups, a row takes 1.5e8 multiply-adds."""
    layers = nn.Conv2d(128, 128, 3, padding=1, groups=groups), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return randomised(nn.Sequential(*layers)), torch.randn(1, 128, 32, 32)


@pytest.mark.parametrize(
    ("groups", "rows", "repeats", "is_taken"),
    [
        (1, 5, 1, False),  # Loading the kernels would take longer.
        (1, 5, 100, True),
        (1, 12, 100, True),
        (1, 13, 100, False),
        (1, 1, 10**6, False),
        (2, 12, 10**6, False),
    ],
)
def test_auto_takes_it_for_much_work_on_few_rows(groups, rows, repeats, is_taken):
    slope = km.matrix(*convolving(groups)).slope
    for _ in range(2):
        backend = FewRows(Plan(slope.quiver, slope.trace.x, slope.fingerprint), budget=None)
        assert backend.pays_off(rows, repeats) == is_taken


def test_equal_calls_take_the_same_back_end(monkeypatch):
    calls, real = [], FewRows.pull_rows
    monkeypatch.setattr(FewRows, "pull_rows", lambda *a: calls.append(1) or real(*a))
    model, x = convolving()
    for _ in range(2):
        km.matrix(model, x, range(5)).dense()
    assert not calls
    km.matrix(model, x, range(5), backend="few_rows").dense()
    assert calls
