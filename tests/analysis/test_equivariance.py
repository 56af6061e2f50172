import pytest
import torch
from torch import nn

import knowmat as km
from tests.support import autograd_matrix, randomised


def shift(t):
    return t.roll((1, 2), (-2, -1))


def circular(*tail):
    convs = [nn.Conv2d(a, b, 3, padding=1, padding_mode="circular") for a, b in ((2, 4), (4, 3))]
    return randomised(nn.Sequential(convs[0], nn.GELU(), convs[1], *tail).double())


@pytest.fixture
def x():
    return torch.randn(1, 2, 4, 5, dtype=torch.float64)


@pytest.mark.parametrize("rule", ["chord", "tangent"])
def test_circular_convolutions_commute_with_shifts(x, rule):
    defect = km.equivariance_defect(circular(), x, shift, shift, rule=rule)
    assert max(defect.matrix, defect.effective, defect.logits) < 1e-13
    assert km.equivariance_defect(circular(), x, shift, rule=rule).matrix > 0.1


def test_invariance_needs_no_output_action(x):
    with torch.inference_mode():
        defect = km.equivariance_defect(circular(nn.AdaptiveAvgPool2d(1)), x, shift)
    assert max(defect.matrix, defect.effective, defect.logits) < 1e-13


def test_a_rotation_keeps_only_the_effective_law():
    rotation = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64)).Q

    def radial(v):
        return v * (v * v).sum().tanh()

    x = torch.tensor([0.3, -0.5, 0.4], dtype=torch.float64)
    defect = km.equivariance_defect(radial, x, rotation, rotation.numpy(), rule="tangent")
    assert max(defect.effective, defect.logits) < 1e-13
    assert defect.matrix > 0.1


def test_the_defects_are_those_of_the_dense_formula():
    model = randomised(nn.Sequential(nn.Linear(5, 9), nn.ReLU(), nn.Linear(9, 20)).double())
    x, pi, rho = (torch.randn(shape, dtype=torch.float64) for shape in ((5,), (5, 5), (20, 20)))
    one = torch.ones(1, dtype=torch.float64)
    before, after = autograd_matrix(model, x), autograd_matrix(model, pi @ x)

    def gap(a, b):
        return pytest.approx(float((a - b).norm() / max(a.norm(), b.norm())), rel=1e-10)

    defect, right = km.equivariance_defect(model, x, pi, rho), torch.block_diag(pi, one)
    assert defect.matrix == gap(after @ right, rho @ before)
    assert defect.logits == gap(after.sum(1), rho @ before.sum(1))
    before, after = before / torch.cat([x, one]), after / torch.cat([pi @ x, one])
    assert defect.effective == gap(after @ right, rho @ before)


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda t: t + 1, "not linear"),
        (torch.relu, "not linear"),
        (lambda t: t[..., 1:], "shape"),
        (lambda t: torch.from_numpy(t.numpy()), "PyTorch"),
        (torch.eye(3), "matrix of shape"),
        ("flip", "is a str"),
    ],
)
def test_bad_actions(x, action, cause):
    with pytest.raises(km.InvalidInput, match=f"input_action .*{cause}"):
        km.equivariance_defect(circular(), x, action)
