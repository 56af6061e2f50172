import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import knowmat as km
from knowmat.quiver import attention
from knowmat.trace.rules import fused_attention
from tests.support import autograd_matrix

MASK = torch.arange(40)[:, None] % 3 != torch.arange(40) % 4
OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "masked": {"attn_mask": MASK},
    "shared keys": {"enable_gqa": True},
    "constant keys": {},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_the_fused_tangent_is_autograds_and_has_the_spellings_heads(name, monkeypatch):
    weights, x = torch.randn(3, 4, 8).double(), torch.randn(1, 40, 4).double()

    def model(x):
        q, k, v = ((x @ w + 0.5).view(1, 40, 4, 2).transpose(1, 2) for w in weights)
        if name == "shared keys":
            k, v = k[:, :2], v[:, :2]
        if name == "constant keys":
            k = torch.arange(320.0).double().view(k.shape).cos()
        return F.scaled_dot_product_attention(q, k, v, **OPTIONS[name])[:, :, 19::20].tanh()

    spelled = km.matrix(model, x, rule="tangent")
    monkeypatch.setattr(fused_attention, "LEAST_WEIGHTS", 1)
    monkeypatch.setattr(attention, "_WEIGHTS_AT_ONCE", 1)
    fused = km.matrix(model, x, rule="tangent")
    assert max(map(torch.Size.numel, map(torch.Size, fused.quiver().shapes))) < 40 * 40
    assert_close(fused.dense(), autograd_matrix(model, x))
    assert_close(fused.heads(), spelled.heads())
