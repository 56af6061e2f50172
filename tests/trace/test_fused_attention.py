"""Attention that is never spelled out, as for long sequences, against its spelling."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import knowmat as km
from knowmat.quiver import scores
from knowmat.trace.rules import fused_attention
from tests.support import autograd_matrix

RULES = ["chord", "tangent", "hybrid", "secant"]
PLACES = torch.arange(40)
BEHIND = PLACES[:, None] - PLACES
OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "masked": {"attn_mask": PLACES[:, None] % 3 != PLACES % 4},
    "padded": {"attn_mask": (BEHIND >= 0) & (PLACES >= 18)},
    "padded keys": {"attn_mask": (PLACES < 31).view(1, 1, 1, 40)},
    "window": {"attn_mask": BEHIND.abs() < 5, "enable_gqa": True},
    "bias by head": {
        "attn_mask": -BEHIND.abs().double() / torch.arange(1, 5).view(1, 4, 1, 1),
        "enable_gqa": True,
    },
    "shared keys": {"enable_gqa": True, "is_causal": True},
    "constant keys": {},
    "fewer queries": {"is_causal": True},
    "two windows": {"is_causal": True},
    "one head": {"is_causal": True},
}


def attending(name):
    weights, options = torch.randn(4, 8, 8).double() / 2, OPTIONS[name]
    windows, heads = 2 if name == "two windows" else 1, 1 if name == "one head" else 4

    def model(x):
        for _ in range(2):
            shape = windows, -1, heads, 8 // heads
            q, k, v = ((x @ w + 0.5).view(shape).transpose(1, 2) for w in weights[:3])
            if "enable_gqa" in options:
                k, v = k[:, :2], v[:, :2]
            if name == "constant keys":
                k = torch.arange(320.0).double().view(k.shape).cos()
            if name == "fewer queries":
                k, v = (torch.cat([t, t.flip(2)], 2) for t in (k, v))
            mixed = F.scaled_dot_product_attention(q, k, v, **options)
            x = x + (mixed.transpose(1, 2).reshape(x.shape) @ weights[3]).tanh()
        return x[:, 19::20, :2]

    return model


@pytest.fixture
def as_if_long(monkeypatch):
    def switch(weights_at_once=1):
        monkeypatch.setattr(fused_attention, "LEAST_WEIGHTS", 1)
        monkeypatch.setattr(scores, "_WEIGHTS_AT_ONCE", weights_at_once)
        monkeypatch.setattr(scores, "_FEWEST_LINES", 16)

    return switch


def matrix(model, x, rule, **options):
    if rule == "secant":
        return km.matrix(model, x, baseline=x.flip(1) / 2, **options)
    return km.matrix(model, x, rule=rule, **options)


def largest_held(M):
    """The most numbers in one vertex, or in one tensor of an arrow."""
    quiver = M.slope.quiver
    own = [item for edge in quiver.edges for item in vars(edge.arrow).values()]
    sizes = [item.numel() for item in own if isinstance(item, torch.Tensor)]
    return max(*sizes, *map(quiver.size, range(len(quiver.shapes))))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", OPTIONS)
def test_it_gives_what_the_spelling_gives_and_holds_no_weights(name, rule, monkeypatch, as_if_long):
    model, x = attending(name), torch.randn(1, 40, 8).double()
    with monkeypatch.context() as patch:
        patch.setattr("knowmat.trace.rules.stays_fused", lambda *_: False)
        spelled = matrix(model, x, rule)
    as_if_long()
    fused = matrix(model, x, rule)
    assert largest_held(fused) <= 40 * 40 - (name != "fewer queries") < largest_held(spelled) + 1
    assert_close(fused.dense(), spelled.dense())
    assert_close(fused.heads(), spelled.heads())
    assert_close(fused.heatmap(), spelled.heatmap())
    if rule == "tangent":
        assert_close(fused.dense(), autograd_matrix(model, x))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("weights_at_once", [1, 3 * 40 * 40, 1 << 20])
def test_a_batch_in_blocks_of_any_size(rule, weights_at_once, as_if_long):
    weights, x = torch.randn(3, 8, 8).double() / 2, torch.randn(3, 40, 8).double()

    def model(x):
        q, k, v = ((x @ w).unflatten(2, (2, 4)).transpose(1, 2) for w in weights)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, -1, 0]

    options = {"baseline": 0.3} if rule == "secant" else {"rule": rule}
    expected = torch.stack([km.matrix(model, one[None], **options).dense() for one in x])
    as_if_long(weights_at_once)
    assert_close(km.matrices(model, x, **options), expected)


@pytest.mark.parametrize("rule", ["tangent", "hybrid"])
def test_a_line_that_the_lowest_number_masks_whole(rule):
    """Its scores are rounded away, so finite differences are the oracle, and autograd is not."""
    weights, mask = torch.randn(3, 8, 8).double() / 2, torch.zeros(6, 6).double()
    mask[0] = torch.finfo(torch.float64).min

    def model(x):
        q, k, v = ((x @ weight).view(1, 6, 2, 4).transpose(1, 2) for weight in weights)
        return F.scaled_dot_product_attention(q, k, v, mask).mean(2).flatten()

    x = torch.randn(1, 6, 8).double()
    M = km.matrix(model, x, rule=rule)
    torch.testing.assert_close(M @ torch.ones(49).double(), model(x))
    differences = (model(x * (1 + 1e-6)) - model(x * (1 - 1e-6))) / 2e-6
    torch.testing.assert_close(M.dense()[:, :-1].sum(1), differences)
