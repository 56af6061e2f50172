"""The matrix must not follow PyTorch's choice of kernel, or its stand-ins for derivatives."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import knowmat as km
from tests.support import autograd_matrix, relative
from tests.trace.oracles import chord, softmax_chord


def double(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("trainable", [False, True])
def test_a_softmax_before_a_linear_layer_takes_the_chord_in_any_batch(trainable):
    a, b = nn.Linear(4, 6).double(), nn.Linear(5, 3).double().requires_grad_(trainable)
    batch = double(3, 5, 4)
    found = km.matrices(lambda x: b(a(x).softmax(1).mT), batch)
    for matrix, x in zip(found, batch.split(1), strict=True):
        assert relative(matrix, autograd_matrix(lambda z: b(softmax_chord(a(z), 1).mT), x)) < 1e-12


def test_a_softmax_with_no_way_round_it_takes_the_chord_in_every_spelling():
    keys, values, x = double(7, 4), double(7, 4), double(1, 5, 4)
    expected = autograd_matrix(lambda z: softmax_chord(z @ keys.T / 2, -1) @ values, x)
    for model in (
        lambda z: (z @ keys.T / 2).softmax(-1) @ values,
        lambda z: torch.einsum("bqk,kd->bqd", (z @ keys.T / 2).softmax(-1), values),
        lambda z: F.scaled_dot_product_attention(z[None], keys[None, None], values[None, None]),
    ):
        assert relative(km.matrix(model, x).dense(), expected) < 1e-12


def test_constant_values_beside_a_skip_go_to_the_bias_column_in_every_spelling():
    keys, values, batch = double(7, 4), double(7, 4), double(3, 5, 4)

    def weights(z):
        return (z @ keys.T / 2).softmax(-1)

    def fused(z):
        heads = [tensor.expand(len(z), 1, -1, 4) for tensor in (z[:, None], keys, values)]
        return F.scaled_dot_product_attention(*heads)[:, 0]

    expected = autograd_matrix(lambda z: z + weights(batch[1:2]) @ values, batch[1:2])
    for attend in (
        lambda z: weights(z) @ values,
        lambda z: F.linear(2 * weights(z), values.T / 2),
        lambda z: torch.einsum("bqk,kd->bqd", weights(z), values),
        fused,
    ):
        model = partial(lambda attend, z: z + attend(z), attend)
        assert relative(km.matrix(model, batch[1:2]).dense(), expected) < 1e-12
        assert relative(km.matrices(model, batch)[1], expected) < 1e-12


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


def test_logaddexp_with_a_constant_is_softplus():
    x = double(4)
    found = km.matrix(lambda z: z.logaddexp(torch.zeros_like(z)), x).dense()
    assert relative(found, autograd_matrix(chord(F.softplus), x)) < 1e-12


@pytest.mark.parametrize(
    ("model", "rule"),
    [(lambda x: x.logcumsumexp(0), "tangent"), (lambda x: x.logaddexp(2 * x.flip(0)), "chord")],
)
def test_soft_maxima_give_their_derivative(model, rule):
    x = double(4)
    assert relative(km.matrix(model, x, rule=rule).dense(), autograd_matrix(model, x)) < 1e-12
