"""Heads against gradient × activation before the output projection."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import knowmat as km
from tests.support import randomised


def before_projections(model, ending, run, heads):
    """For each projection, (heads, positions)."""
    seen, named = [], model.named_modules()
    found = [module for name, module in named if name.endswith(ending)]
    hooks = [m.register_forward_pre_hook(lambda _, given: seen.append(given[0])) for m in found]
    slopes = torch.autograd.grad(run().flatten()[1], seen)
    for hook in hooks:
        hook.remove()
    units = [(g * a).flatten(0, -2) for g, a in zip(slopes, seen, strict=True)]
    return [own.unflatten(1, (heads, -1)).sum(2).T for own in units]


def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def in_chunks(*qkv):
    return attend(*(t.unflatten(2, (3, 4)) for t in qkv)).flatten(2, 3)


def in_merged_windows(*qkv, attend=attend):
    return attend(*(t.reshape(1, -1, 4, t.shape[-1]) for t in qkv)).reshape(qkv[0].shape)


def dilated(*qkv):
    return (
        attend(*(t.unflatten(2, (4, 3)).transpose(2, 3) for t in qkv)).transpose(2, 3).flatten(2, 3)
    )


def positions_first(q, k, v):
    weights = torch.einsum("bhqd,bhkd->bqhk", q, k).softmax(-1)
    return torch.einsum("bqhk,bhkd->bhqd", weights, v)


SPELLINGS = {
    "chunks": in_chunks,
    "merged windows": in_merged_windows,
    "fused windows": lambda *qkv: in_merged_windows(*qkv, attend=F.scaled_dot_product_attention),
    "dilated": dilated,
    "positions first": positions_first,
    "loop over queries": lambda q, k, v: torch.cat([attend(p, k, v) for p in q.split(5, 2)], 2),
    "loop over heads": lambda *qkv: torch.stack(
        [attend(*(t[:, n] for t in qkv)) for n in range(qkv[0].shape[1])], 1
    ),
    "by logarithms": lambda q, k, v: (q @ k.mT - (q @ k.mT).logsumexp(3, True)).exp() @ v,
    "shared keys": lambda q, k, v: attend(q.flatten(1, 2), k[:, 0], v[:, 0]).view(q.shape),
    "local and global": lambda *qkv: in_chunks(*qkv) + attend(*qkv),
}


class Attention(nn.Module):
    def __init__(self, spelling, heads):
        super().__init__()
        self.qkv, self.out = nn.Linear(4, 12), nn.Linear(4, 4)
        self.spelling, self.heads = spelling, heads

    def forward(self, x):
        qkv = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(self.spelling(*qkv).transpose(1, 2).flatten(2)).sin().sum(1)


@pytest.mark.parametrize("heads", [1, 2, 4])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_chunks_and_windows_are_positions(spelling, heads):
    model = randomised(Attention(SPELLINGS[spelling], heads)).double()
    x = torch.randn(1, 12, 4).double()
    expected = before_projections(model, "out", lambda: model(x), heads)
    assert_close([h[0] for h in km.matrix(model, x, [1], "tangent").heads().values()], expected)
    M = km.matrix(model, x, [1])
    units = M.through("out:input")["out:input"].view(1, 12, heads, -1)
    assert_close(list(M.heads().values()), [units.sum(3).mT])


@pytest.mark.parametrize(
    ("kind", "options", "length"),
    [
        ("longformer", {"attention_window": 4, "pad_token_id": 0}, 12),
        ("big_bird", {"block_size": 2, "num_random_blocks": 1}, 18),
    ],
)
def test_sparse_attention_of_transformers(kind, options, length):
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=4, **sizes, **options)
    model = randomised(transformers.AutoModelForSequenceClassification.from_config(config))
    ids = torch.randint(3, 40, (1, length))
    expected = before_projections(model, "attention.output.dense", lambda: model(ids).logits, 4)
    found = km.matrix(model, {"input_ids": ids}, [1], "tangent").heads()
    assert_close([values[0] for values in found.values()], expected)


@pytest.mark.parametrize(
    "after",
    [
        lambda h: h.mean(1),
        lambda h: h[:, :, 0].flatten(1) @ torch.ones(8, 1),
        lambda h: h.flatten(1) @ torch.ones(96, 1),
        lambda h: h.transpose(1, 2).flatten(2).sum(1),
    ],
)
def test_the_usual_layout_needs_no_projection(after):
    x = torch.randn(1, 2, 12, 4)
    mixed = attend(x, x, x).requires_grad_()
    (slope,) = torch.autograd.grad(after(mixed).flatten()[0], mixed)
    found = km.matrix(lambda x: after(attend(x, x, x)), x, [0]).heads()
    assert_close(found, {"attention": (slope * mixed).sum(3)})


def test_chunks_that_cannot_be_told_from_heads_are_refused():
    M = km.matrix(lambda x: in_chunks(x, x, x).mean(1), torch.randn(1, 2, 12, 4), [0])
    with pytest.raises(km.UnsupportedOperation, match="chunks"):
        M.heads()


JOINS = {
    "transposed": lambda h, w: h.transpose(2, 3).reshape(1, 4, -1) @ w,
    "reshaped": lambda h, w: h.reshape(1, 4, -1) @ w,
    "summed": lambda h, w: sum(h.unbind(1)) @ w[:2],
    "projected one by one": lambda h, w: sum(h[:, n] @ w[2 * n : 2 * n + 2] for n in range(3)),
    "one projection for all": lambda h, w: h @ w[:2],
    "one dropped": lambda h, w: h[:, 1:].transpose(1, 2).flatten(2) @ w[:4],
    "one returned": lambda h, w: torch.cat(
        [h[:, 2], h[:, :2].transpose(1, 2).flatten(2) @ w[:4]], 2
    ),
}


@pytest.mark.parametrize("join", JOINS)
def test_the_usual_layout_stands_however_heads_are_joined(join):
    x, (first, last) = torch.randn(1, 4, 6).double(), torch.randn(2, 6, 6).double()

    def heads(x):
        return attend(*[(x @ first).unflatten(2, (3, 2)).transpose(1, 2)] * 3)

    def rest(h):
        return JOINS[join](h, last).sin().sum()[None]

    mixed = heads(x).requires_grad_()
    (slope,) = torch.autograd.grad(rest(mixed), mixed)
    found = km.matrix(lambda x: rest(heads(x)), x, rule="tangent").heads()
    assert_close(found, {"attention": (slope * mixed).sum(3)})
