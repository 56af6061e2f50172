import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import knowmat as km
from knowmat.contract.backends.few_rows import FewRows
from tests.contract.test_live import RandomGraph
from tests.support import autograd_matrix, randomised, relative


def by_few_rows(call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("knowmat.contract.backends.BACKENDS", [("live", FewRows)])
        return call(backend="live")


@settings(max_examples=100)
@given(st.integers(0, 10**6), st.sampled_from([1, 2, 5, 12]))
def test_random_graphs(seed, classes):
    torch.manual_seed(seed)
    model = randomised(RandomGraph(seed, classes), seed=seed)
    x = torch.randn(model.shape)
    found = by_few_rows(lambda backend: km.matrix(model, x, backend=backend).dense())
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
        found = by_few_rows(lambda backend: km.matrices(model, batch, [0, 7, 99], backend=backend))
    finally:
        torch.set_num_threads(before)
    assert relative(found[-1], autograd_matrix(model, batch[-1:], [0, 7, 99])) < 1e-5


@pytest.mark.parametrize("convolution", [nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d])
def test_other_numbers_of_axes(convolution):
    layers = convolution(2, 20, 3, 2, 1), nn.ReLU(), convolution(20, 9, 2, dilation=2), nn.ReLU()
    model = randomised(nn.Sequential(*layers))
    x = torch.randn(1, 2, 9, 8, 8) if convolution is nn.Conv3d else torch.randn(1, 2, 24)
    found = by_few_rows(lambda backend: km.matrix(model, x, "top3", backend=backend).dense())
    assert (
        relative(found, autograd_matrix(model, x, model(x).flatten().topk(3).indices.tolist()))
        < 1e-5
    )
