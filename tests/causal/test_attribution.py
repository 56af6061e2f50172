import pytest
import torch
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.support import randomised

captum = pytest.importorskip("captum.attr")


@pytest.fixture
def model():
    layers = [nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)]
    return randomised(nn.Sequential(*layers)).double()


@pytest.mark.parametrize("target", [3, [0, 4, 1, 1], torch.tensor([0, 4, 1, 1]), torch.tensor(2)])
def test_it_is_captums_input_times_gradient_on_a_relu_network(model, target):
    x = torch.randn(4, 3, 8, 8).double().requires_grad_()
    theirs = captum.InputXGradient(model).attribute(x, target=target)
    assert_close(km.Attribution(model).attribute(x, target=target), theirs)


def test_tuples_and_further_arguments_follow_captum():
    layer = nn.Linear(3, 4).double()

    def model(a, b, weight, power):
        return layer(a * weight + b).tanh() ** power

    inputs = tuple(torch.randn(5, 2, 3).double().requires_grad_() for _ in range(2))
    options = {
        "target": [(0, 1), (1, 3), (0, 0), (1, 1), (1, 2)],
        "additional_forward_args": (torch.rand(5, 1, 1).double(), 2),
    }
    ours = km.Attribution(model, "tangent").attribute(inputs, **options)
    assert_close(ours, captum.InputXGradient(model).attribute(inputs, **options))


def test_a_heat_map_is_shared_among_channels(model):
    x = torch.randn(2, 3, 8, 8).double()
    found = km.Attribution(model, heatmap=True).attribute(x, target=[1, 2])
    assert_close(found[1].sum(0), km.matrix(model, x[1:], [2]).heatmap()[0])


def test_a_missing_or_short_target_is_refused(model):
    x = torch.randn(3, 3, 8, 8).double()
    with pytest.raises(km.InvalidInput, match="5 outputs"):
        km.Attribution(model).attribute(x)
    with pytest.raises(km.InvalidInput, match="2 entries for 3 samples"):
        km.Attribution(model).attribute(x, target=[0, 1])
    with pytest.raises(km.InvalidInput, match="no output 5"):
        km.Attribution(model).attribute(x, target=[0, 1, 5])


def test_captums_infidelity_is_zero_within_a_linear_piece(model):
    from captum.metrics import infidelity

    def shrunk(x):
        share = 1e-7 * torch.rand_like(x)
        return share, x * (1 - share)

    x, target = torch.randn(4, 3, 8, 8).double(), torch.tensor([0, 4, 1, 1])
    ours = km.Attribution(model).attribute(x, target=target)
    right, wrong = (infidelity(model, shrunk, x, a, target=target) for a in (ours, ours.flip(3)))
    assert (right < 1e-9 * wrong).all()
