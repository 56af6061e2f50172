"""Samples that share a pass must get what they would get alone."""

import warnings

import pytest
import torch
from torch import nn

import knowmat as km
from tests.support import autograd_matrix, relative


@pytest.mark.parametrize(
    "shared",
    [lambda x: x[:, (x != 0).any(-1).any(0)], lambda x: (x + 1) * (x != 0).any(0)],
    ids=["trimmed padding", "mask"],
)
def test_a_decision_across_the_batch_is_seen_in_a_middle_sample(shared):
    body, head = nn.Sequential(nn.Linear(4, 6), nn.ReLU()).double(), nn.Linear(6, 3).double()
    batch = torch.randn(3, 5, 4, dtype=torch.float64)
    batch[1, 3:] = 0

    def model(x):
        return head(body(shared(x)).mean(1))

    assert relative(km.matrices(model, batch)[1], autograd_matrix(model, batch[1:2])) < 1e-12
    assert relative(km.features(model, batch)[1], body(shared(batch[1:2])).mean(1)[0]) < 1e-12


def test_features_warn_where_an_adapter_competes_with_the_head():
    head, down, up, x = nn.Linear(6, 3), nn.Linear(6, 2), nn.Linear(2, 3), torch.randn(2, 6)
    with pytest.warns(RuntimeWarning, match="Several weight layers"):
        assert km.features(lambda h: head(h) + up(down(h)), x).shape == (2, 2)
    with warnings.catch_warnings(action="error"):
        assert km.features(lambda h: torch.cat([head(h), down(h)], 1), x).equal(x)


def test_a_padding_mask_for_each_sample_keeps_the_batch_together():
    attention, passes = nn.MultiheadAttention(8, 2, batch_first=True).eval(), []

    def model(x):
        passes.append(len(x))
        return attention(x, x, x, key_padding_mask=(x == 0).all(-1))[0][:, 0]

    km.matrices(model, torch.randn(8, 5, 8))
    assert passes == [1, 8, 1]
