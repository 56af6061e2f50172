"""The matrix must not follow PyTorch's choice of kernel, or its stand-ins for derivatives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import knowmat as km
from tests.support import autograd_matrix, relative


def double(*shape):
    return torch.randn(shape, dtype=torch.float64)


def chord_softmax(z, dim):
    return z * (z.softmax(dim) / z).detach()


@pytest.mark.parametrize("trainable", [False, True])
def test_a_softmax_before_a_linear_layer_takes_the_chord_in_any_batch(trainable):
    a, b = nn.Linear(4, 6).double(), nn.Linear(5, 3).double().requires_grad_(trainable)
    batch = double(3, 5, 4)
    found = km.matrices(lambda x: b(a(x).softmax(1).mT), batch)
    for matrix, x in zip(found, batch.split(1), strict=True):
        assert relative(matrix, autograd_matrix(lambda z: b(chord_softmax(a(z), 1).mT), x)) < 1e-12


def test_one_head_of_constant_values_is_a_linear_layer_in_every_spelling():
    keys, values, x = double(7, 4), double(7, 4), double(1, 5, 4)
    expected = autograd_matrix(lambda z: chord_softmax(z @ keys.T / 2, -1) @ values, x)
    for model in (
        lambda z: (z @ keys.T / 2).softmax(-1) @ values,
        lambda z: torch.einsum("bqk,kd->bqd", (z @ keys.T / 2).softmax(-1), values),
        lambda z: F.scaled_dot_product_attention(z[None], keys[None, None], values[None, None]),
    ):
        assert relative(km.matrix(model, x).dense(), expected) < 1e-12


def test_several_heads_of_constant_values_go_to_the_bias_column():
    keys, values, x = double(1, 2, 7, 4), double(1, 2, 7, 4), double(1, 2, 5, 4)

    def attend(z):
        return F.scaled_dot_product_attention(z, keys, values)

    expected = autograd_matrix(lambda z: z + attend(x), x)
    assert relative(km.matrix(lambda z: z + attend(z), x).dense(), expected) < 1e-12
    with pytest.warns(RuntimeWarning, match="whole output is in the bias column"):
        assert not km.matrix(attend, x).dense()[:, :-1].any()


@pytest.mark.parametrize("rule", ["chord", "tangent"])
def test_fake_quantisation_is_the_staircase_that_it_computes(rule):
    x, scales, zeros = torch.randn(1, 6), torch.full((6,), 0.125), torch.zeros(6, dtype=torch.int32)
    expected = km.matrix(lambda z: (8 * z).round() / 8, x, rule=rule).dense()
    for model in (
        lambda z: torch.fake_quantize_per_tensor_affine(z, 0.125, 0, -128, 127),
        lambda z: torch.fake_quantize_per_tensor_affine(z, scales[:1], zeros[:1], -128, 127),
        lambda z: torch.fake_quantize_per_channel_affine(z, scales, zeros, 1, -128, 127),
    ):
        assert torch.allclose(km.matrix(model, x, rule=rule).dense(), expected)


@pytest.mark.parametrize("kind", ["FakeQuantize", "FusedMovingAvgObsFakeQuantize"])
def test_a_quantiser_must_stop_observing(kind):
    module, x = getattr(torch.ao.quantization, kind)().eval(), torch.randn(1, 6)
    module(2 * x)
    with pytest.raises(km.UnsupportedOperation):
        km.matrix(module, x, rule="tangent")
    module.disable_observer()
    M = km.matrix(module, x, rule="tangent")
    assert not M.dense()[:, :-1].any() and torch.equal(M.bias, module(x)[0])


@pytest.mark.parametrize("count", [3, 30])
@pytest.mark.parametrize("rule", ["chord", "tangent"])
def test_distances_to_prototypes(rule, count):
    prototypes, x = double(count, 4), double(1, 4)
    found = km.matrix(lambda z: torch.cdist(z, prototypes), x, rule=rule).dense()
    assert relative(found, autograd_matrix(lambda z: (z - prototypes).norm(dim=1), x)) < 1e-12


@pytest.mark.parametrize(
    ("model", "rule"),
    [(lambda x: x.logcumsumexp(0), "tangent"), (lambda x: x.logaddexp(2 * x.flip(0)), "chord")],
)
def test_soft_maxima_give_their_derivative(model, rule):
    x = double(4)
    assert relative(km.matrix(model, x, rule=rule).dense(), autograd_matrix(model, x)) < 1e-12
