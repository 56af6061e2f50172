"""Samples that share a pass must get what they would get alone."""

import pytest
import timm
import torch
from torch import nn

import knowmat as km
from knowmat.trace.record import record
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


def test_features_are_all_that_the_last_weight_layers_read_and_no_adapters_own():
    head, down, up, x = nn.Linear(6, 3), nn.Linear(6, 2), nn.Linear(2, 3), torch.randn(2, 6)
    assert km.features(lambda h: head(h) + 0.5 * up(down(h)), x).equal(x)
    assert km.features(lambda h: torch.cat([head(h), down(h)], 1), x).equal(x)
    wide_and_deep = km.features(lambda h: head(h) + up(down(h).relu()), x)
    torch.testing.assert_close(wide_and_deep, torch.cat([x, down(x).relu()], 1))


def test_a_padding_mask_for_each_sample_keeps_the_batch_together():
    attention, passes = nn.MultiheadAttention(8, 2, batch_first=True).eval(), []

    def model(x):
        passes.append(len(x))
        return attention(x, x, x, key_padding_mask=(x == 0).all(-1))[0][:, 0]

    km.matrices(model, torch.randn(8, 5, 8))
    assert passes == [1, 8, 1]


ACROSS = {
    "a running maximum": lambda x: x >= x.cummax(0)[0],
    "a neighbour": lambda x: x >= x.roll(1, 0) - 9 * (x > 5),
    "a sort": lambda x: x >= x.sort(0)[0].flip(0) - 9 * (x > 5),
    "a count of decisions": lambda x: ((x > 0).cumsum(0) < 2) | (x > 5),
    "the first sample": lambda x: x >= x[:1].expand_as(x) - 9 * (x > 5),
    "a scrambling view": lambda x: (x.view(4, -1).T > 0) | (x > 5),
    "a softmax": lambda x: (x.softmax(0) > 0.5) | (x > 5),
}


@pytest.mark.parametrize("name", ACROSS)
def test_a_middle_sample_gets_its_own_matrix_though_the_ends_are_unaffected(name):
    layer, batch = nn.Linear(4, 3).double(), torch.randn(5, 4).double()
    batch[0], batch[-1] = 6, 7

    def model(x):
        return layer(x * ACROSS[name](x) + x)

    expected = torch.stack([autograd_matrix(model, x[None]) for x in batch])
    assert relative(km.matrices(model, batch), expected) < 1e-12
    assert not record(model, batch, batched=True).apart


class Steps(nn.Module):
    def forward(self, x):
        out = x.new_zeros(x.shape[1], len(x), x.shape[2])
        for step, value in enumerate(x.unbind(1)):
            out[step] = value.tanh() + out[step - 1]
        return out.transpose(0, 1)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), (5, 4)),
        (lambda: nn.GRU(4, 3, batch_first=True), (5, 4)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), (5, 4)),
        (lambda: nn.InstanceNorm2d(2), (2, 4, 4)),
        (lambda: nn.GroupNorm(2, 4), (4, 3)),
        (Steps, (5, 4)),
        (lambda: timm.create_model("test_resnet"), (3, 32, 32)),
        (lambda: timm.create_model("test_efficientnet"), (3, 32, 32)),
        (lambda: timm.create_model("test_convnext"), (3, 32, 32)),
        (lambda: timm.create_model("test_vit", img_size=32), (3, 32, 32)),
    ],
)
def test_ordinary_layers_keep_samples_apart(layer, shape):
    assert record(layer().eval(), torch.randn(3, *shape), batched=True).apart
