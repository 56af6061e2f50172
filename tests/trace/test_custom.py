import numpy as np
import pytest
import torch

import knowmat as km
from knowmat.trace.custom import custom_rules
from tests.support import autograd_matrix, relative

X = torch.linspace(-2, 3, 4, dtype=torch.float64)


@torch.library.custom_op("knowmat_tests::gate", mutates_args=())
def gate(z: torch.Tensor, sharpness: float) -> torch.Tensor:
    return torch.from_numpy(z.numpy() / (1 + np.exp(-sharpness * z.numpy())))


def model(x):
    return gate(x + 1, 2.0).cumsum(0)


@pytest.fixture(autouse=True)
def _forget_rules():
    yield
    custom_rules.clear()


@pytest.mark.parametrize("rule", ["chord", "tangent"])
def test_without_a_rule_the_operator_is_refused(rule):
    with pytest.raises(km.UnsupportedOperation, match="knowmat_tests::gate"):
        km.matrix(model, X, rule=rule)


@pytest.mark.parametrize("handle", [gate, torch.ops.knowmat_tests.gate])
def test_a_rule_serves_chord_and_tangent(handle):
    km.register_rule(handle)(lambda freeze, z, k: z * freeze(torch.sigmoid(k * z)))
    for rule, hold in (("chord", torch.detach), ("tangent", torch.clone)):
        M = km.matrix(model, X, rule=rule)
        expected = autograd_matrix(
            lambda x, f=hold: ((x + 1) * f((2 * x + 2).sigmoid())).cumsum(0), X
        )
        assert relative(M.dense(), expected) < 1e-12
        assert M.is_germ == (rule == "tangent")


def test_a_rule_may_call_its_operator_on_frozen_values():
    km.register_rule(gate)(lambda freeze, z, k: z * (gate(freeze(z), k) / freeze(z)))
    assert relative(km.matrix(model, X).dense().sum(1), model(X)) < 1e-12


def test_a_rule_replaces_a_built_in_one():
    km.register_rule(torch.ops.aten.tanh.default)(lambda freeze, z: z + freeze(z.tanh() - z))
    assert torch.equal(km.matrix(torch.tanh, X).effective()[:, :-1], torch.eye(4).double())


def test_a_wrong_rule_fails_the_self_check():
    km.register_rule(gate)(lambda freeze, z, k: z * freeze(torch.sigmoid(z)))
    with pytest.raises(km.Inexact, match=r"misses its logit.*register_rule"):
        km.matrix(model, X).dense()
    km.register_rule(gate)(lambda freeze, z, k: z[:2])
    with pytest.raises(km.UnsupportedOperation, match="shape"):
        km.matrix(model, X)


def test_a_plain_function_is_not_an_operator():
    with pytest.raises(km.InvalidInput, match="custom_op"):
        km.register_rule(model)


def test_only_frozen_values_leave_pytorch_in_a_rule():
    def sigmoid(z):
        return torch.from_numpy(1 / (1 + np.exp(-z.numpy())))

    km.register_rule(gate)(lambda freeze, z, k: z * freeze(sigmoid(k * z)))
    with pytest.raises(km.UnsupportedOperation, match="out of PyTorch"):
        km.matrix(model, X)
    km.register_rule(gate)(lambda freeze, z, k: z * sigmoid(freeze(k * z)))
    M = km.matrix(model, X)
    expected = autograd_matrix(lambda x: ((x + 1) * (2 * X + 2).sigmoid()).cumsum(0), X)
    assert not M.is_germ and relative(M.dense(), expected) < 1e-12
    with pytest.raises(km.UnsupportedOperation, match="out of PyTorch"):
        km.matrix(model, X, rule="tangent")
