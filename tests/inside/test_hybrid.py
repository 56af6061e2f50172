from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.inside.models import Transformer, by_autograd, case
from tests.support import autograd_matrix, randomised

EXACT = {"rtol": 1e-10, "atol": 1e-12}


def with_chords(model):
    """The same function, on which autograd gives chords for activations and holds 1/σ."""

    def activation(module, arguments, output):
        return arguments[0] * (output / arguments[0]).detach()

    def norm(module, arguments, output):
        centred = arguments[0] - arguments[0].mean(-1, keepdim=True)
        scale = (centred.square().mean(-1, keepdim=True) + module.eps).rsqrt()
        return centred * scale.detach() * module.weight + module.bias

    for module in model.modules():
        if isinstance(module, nn.GELU | nn.LayerNorm):
            module.register_forward_hook(activation if isinstance(module, nn.GELU) else norm)
    return model


@pytest.mark.parametrize("spelling", ["fused", "plain", "transposed", "exp"])
def test_hybrid_is_chord_with_the_tangent_through_attention(spelling):
    model, x = randomised(Transformer(spelling)).double(), torch.randn(1, 7, 6).double()
    found = km.matrix(model, x, rule="hybrid").dense()
    assert_close(km.matrices(model, x.repeat(3, 1, 1), rule="hybrid")[1], found, **EXACT)
    assert_close(found, autograd_matrix(with_chords(model), x), **EXACT)


@pytest.mark.parametrize("name", ["residual", "recurrent", "views"])
def test_without_attention_hybrid_is_chord(name):
    model, x = case(name)
    assert km.matrix(model, x, rule="hybrid").dense().equal(km.matrix(model, x).dense())


@pytest.mark.parametrize("rule", ["tangent", "hybrid"])
def test_patching_is_the_slope_times_the_change(rule):
    (model, corrupt), clean = case("transformer"), torch.randn(1, 7, 6).double()
    found = km.patching(model, clean, corrupt, "h.*", "h.0.attn.k", classes=[2, 0], rule=rule)
    assert list(found) == ["h.0", "h.1", "h.0.attn.k"]
    oracle = with_chords(model) if rule == "hybrid" else model
    there, here = by_autograd(oracle, clean), by_autograd(oracle, corrupt)
    for name, estimate in found.items():
        slope = (here[name][1] + there[name][1]) / 2 if rule == "hybrid" else here[name][1]
        assert_close(estimate, slope[[2, 0]] * (there[name][0] - here[name][0]), **EXACT)


def test_without_attention_patching_takes_the_slope_at_corrupt():
    (model, corrupt), clean = case("residual"), torch.randn(1, 3, 16, 12).double()
    found = km.patching(model, clean, corrupt, "blocks.0", rule="hybrid")["blocks.0"]
    there, here = (by_autograd(model, x)["blocks.0"] for x in (clean, corrupt))
    assert_close(found, here[1] * (there[0] - here[0]), **EXACT)


def test_patching_is_exact_where_the_rest_is_linear():
    (model, corrupt), clean = case("residual"), torch.randn(1, 3, 16, 12).double()
    found = km.patching(model, clean, corrupt, "blocks")["blocks"]
    assert_close(found.flatten(1).sum(1), (model(clean) - model(corrupt))[0], **EXACT)


def test_patching_refuses_inputs_of_two_lengths():
    model, x = case("transformer")
    with pytest.raises(km.InvalidInput, match="equally many tokens"):
        km.patching(model, x[:, :5], x, "h.0")


def test_patching_by_default_shares_out_the_real_change():
    layers = nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Sigmoid(), nn.Linear(6, 3)
    model, (clean, corrupt) = nn.Sequential(*layers).double(), torch.randn(2, 1, 4).double() * 9
    top = int(model(corrupt).argmax())
    found = km.patching(model, clean, corrupt, "1", "3", classes="top1")
    assert_close(found["1"].sum(), (model(clean) - model(corrupt))[0, top].detach())
    last = model[4].weight[top] * (model[:4](clean) - model[:4](corrupt))
    assert_close(found["3"][0], last.detach())


@pytest.mark.parametrize(
    ("scales", "hold"), [((1.0, 2.0), []), (tuple(torch.tensor([[1.0], [2.0]])), [1])]
)
def test_patching_inputs_that_differ_in_a_constant_takes_the_hybrid_rule(scales, hold):
    inner = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    pair = [(torch.randn(1, 4), scale) for scale in scales]
    patching = partial(km.patching, lambda x, scale: inner(x * scale), *pair, "1", hold=hold)
    with pytest.warns(RuntimeWarning, match='takes rule="hybrid"'):
        assert_close(patching(), patching(rule="hybrid"))
    with pytest.raises(km.InvalidInput, match="changes the input 1"):
        patching(rule="secant")
