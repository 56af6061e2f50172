import numpy as np
import pytest
import torch
from sklearn.covariance import LedoitWolf
from torch import nn
from torch.nn import functional

import knowmat as km
from knowmat.detect import lee, metrics, represent
from tests.support import autograd_matrix, randomised, relative


class Net(nn.Module):
    """One ReLU module used twice, in place, and a functional one."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 3, padding=1)
        self.c, self.d, self.relu = nn.Linear(36, 7), nn.Linear(7, 3), nn.ReLU(inplace=True)

    def forward(self, x):
        h = self.relu(self.a(x))
        h += self.relu(self.b(h))
        return self.d(functional.relu(self.c(h.flatten(1))))

    def layers(self, x):
        first = self.a(x).clamp(min=0)
        second = self.b(first).clamp(min=0)
        return first, second, self.c((first + second).flatten(1)).clamp(min=0)


@pytest.fixture
def net():
    return randomised(Net()).double().requires_grad_(False)


def images(n):
    return torch.randn(n, 2, 5, 5, dtype=torch.float64)


def test_activations_are_every_nonlinearitys_output(net):
    x = images(6)
    expected = torch.cat([layer.flatten(1) for layer in net.layers(x)], 1)
    assert relative(represent(net, x, "activations", batch_size=2), expected) < 1e-12


def test_penultimate_features_and_matrices(net):
    x = images(4)
    assert relative(represent(net, x, "penultimate"), net.layers(x)[-1]) < 1e-12
    expected = torch.stack(
        [autograd_matrix(lambda z: net.d(net.layers(z)[-1]), s) for s in x[:, None]]
    )
    assert relative(represent(net, x, "matrix", batch_size=2), expected.flatten(1)) < 1e-12


def test_layers_that_are_not_batch_first():
    x = torch.randn(5, 3, 2)
    found = represent(lambda z: z.transpose(0, 1).relu().sum(0), x, "activations")
    assert torch.equal(found, x.relu().flatten(1))


def test_lee_distances_share_one_covariance_a_layer(net):
    x, labels, z = images(60), np.arange(60) % 3, images(5)
    found = lee(net, x, labels).distances(z)
    for column, seen, new in zip(found.T, net.layers(x), net.layers(z), strict=True):
        seen, new = (t.mean((2, 3)).numpy() if t.ndim == 4 else t.numpy() for t in (seen, new))
        means = np.stack([seen[labels == c].mean(0) for c in range(3)])
        gaussian = LedoitWolf().fit(seen - means[labels])
        np.testing.assert_allclose(
            column, np.min([gaussian.mahalanobis(new - m) for m in means], 0)
        )


def test_lee_averages_sequences_over_positions_in_either_layout():
    conv, linear = nn.Conv1d(3, 4, 1), nn.Linear(3, 4)
    linear.load_state_dict({"weight": conv.weight[..., 0], "bias": conv.bias})
    x, labels = torch.randn(30, 3, 9), np.arange(30) % 2
    models = (lambda z: conv(z).relu()), (lambda z: linear(z.mT).relu())
    first, second = (lee(model, x, labels).distances(x) for model in models)
    assert relative(first, second) < 1e-4


def test_lee_learns_which_way_an_attack_moves(net):
    """Inputs that are too typical defeat one-class detectors; a supervised one finds them."""
    fitted, clean = lee(net, images(150), np.arange(150) % 3), images(40)
    score = fitted.tune(clean, 0.9 * images(40) + 2)
    assert metrics(score(images(50)), score(0.9 * images(50) + 2))["auroc"] > 0.95
    reverse = fitted.tune(0.9 * images(40) + 2, clean)
    assert metrics(reverse(images(50)), reverse(0.9 * images(50) + 2))["auroc"] < 0.05
    with pytest.warns(UserWarning, match="fit or tune"):
        score(clean)
    with pytest.raises(km.InvalidInput, match="at least 3"):
        fitted.tune(clean, images(2))


def test_bad_input_is_refused(net):
    with pytest.raises(km.InvalidInput, match="penultimate, activations, matrix"):
        represent(net, images(2), "pixels")
    for kind in ("germ", "logits", "no_slopes", "biases"):
        with pytest.raises(km.InvalidInput, match="NaN"):
            represent(net, images(2) * torch.nan, kind)
    with pytest.raises(km.InvalidInput, match="no activation function"):
        represent(nn.Flatten(), images(2), "activations")
    with pytest.raises(km.TrainingMode):
        represent(nn.Sequential(nn.Dropout(), net), images(2), "activations")
    with pytest.raises(km.TrainingMode):
        represent(lambda x: net(functional.dropout(x)), images(2), "activations")
    with pytest.raises(km.TooLarge, match="fewer inputs"):
        represent(net, images(1).expand(10**10, -1, -1, -1), "activations")
