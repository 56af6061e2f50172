"""A small transformer in several forms, and its edges by their definition, one port at a time."""

import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn

from tests.causal.secant_by_autograd import Secant
from tests.support import randomised

WIDTH, HEADS, HEAD = 12, 4, 3


class Attention(nn.Module):
    def __init__(self, groups, kind):
        super().__init__()
        self.groups, self.kind = groups, kind
        self.q, self.o = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.k, self.v = nn.Linear(WIDTH, groups * HEAD), nn.Linear(WIDTH, groups * HEAD)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        if self.kind == "fused":
            mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        else:
            k, v = (t.repeat_interleave(HEADS // self.groups, 1) for t in (k, v))
            if self.kind == "keys first":
                weights = (torch.einsum("bhkd,bhqd->bhqk", k, q) / HEAD**0.5).softmax(-1)
                return self.o(torch.einsum("bhqk,bhkd->bqhd", weights, v).flatten(2))
            q, k, v = (t.transpose(0, 1).flatten(0, 1) for t in (q, k, v))  # Heads, then samples.
            mixed = torch.bmm((torch.bmm(q, k.mT) / HEAD**0.5).softmax(-1), v)
            mixed = mixed.unflatten(0, (HEADS, -1)).transpose(0, 1)
        return self.o(mixed.transpose(1, 2).flatten(2))

    def write_of(self, head, inputs):
        """What one head adds to the stream, from the inputs of its query, key and value."""
        own, shared = (slice(n * HEAD, (n + 1) * HEAD) for n in (head, head * self.groups // HEADS))
        q, k, v = (
            f(x)[..., part]
            for f, x, part in zip(
                (self.q, self.k, self.v), inputs, (own, shared, shared), strict=True
            )
        )
        return (q.matmul(k.mT) / HEAD**0.5).softmax(dim=-1).matmul(v) @ self.o.weight[:, own].T


class Block(nn.Module):
    def __init__(self, norm, groups, kind):
        super().__init__()
        self.norm, self.first, self.second = norm, nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = Attention(groups, kind)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 8), nn.GELU(), nn.Linear(8, WIDTH))

    def forward(self, x):
        if self.norm == "parallel":
            normed = self.first(x)
            return self.attn(normed) + self.mlp(normed) + x
        for norm, branch in (self.first, self.attn), (self.second, self.mlp):
            x = norm(x + branch(x)) if self.norm == "after" else x + branch(norm(x))
        return x


class Toy(nn.Module):
    def __init__(self, norm="before", groups=HEADS, kind="fused"):
        super().__init__()
        self.embed, self.head = nn.Linear(5, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks = nn.Sequential(*(Block(norm, groups, kind) for _ in range(2)))

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)).mean(1))


def toy(*form):
    return randomised(Toy(*form).double()).requires_grad_(False)


def run_by_port(model, x, seen, by_neuron=False):
    """Output 0 less output 1, and each node's write. `seen(sender, receiver, port, write)` is what
    that port gets from that sender."""
    writes, joins = {"input": model.embed(x)}, []

    def read(receiver, port=""):
        stream = seen("input", receiver, port, writes["input"])
        for senders, bias, norm in joins:
            stream = norm(stream + bias + sum(seen(s, receiver, port, writes[s]) for s in senders))
        return stream

    def same(z):
        return z

    for n, block in enumerate(model.blocks):
        norms = block.first, block.first if block.norm == "parallel" else block.second
        before, after = ((same, same), norms) if block.norm == "after" else (norms, (same, same))
        heads = [f"blocks.{n}.attn[{head}]" for head in range(HEADS)]
        for head, name in enumerate(heads):
            writes[name] = block.attn.write_of(
                head, [before[0](read(name, port)) for port in "qkv"]
            )
        waiting = [(heads, block.attn.o.bias, after[0])]
        if block.norm != "parallel":
            joins.append(waiting.pop())
        parts = (
            {f"blocks.{n}.mlp.1[{j}]": [j] for j in range(8)}
            if by_neuron
            else {f"blocks.{n}.mlp": list(range(8))}
        )
        for name, own in parts.items():
            hidden = block.mlp[:2](before[1](read(name)))
            writes[name] = hidden[..., own] @ block.mlp[2].weight[:, own].T
        joins += [*waiting, (list(parts), block.mlp[2].bias, after[1])]
    logits = model.head(read("output").mean(1))
    return logits[:, 0] - logits[:, 1], writes


def edges_by_definition(model, clean, corrupt, by_neuron=False):
    """Each edge's sender's change, times the secant slope along that edge alone."""
    knobs = {}

    def seen(sender, receiver, port, write):
        knob = knobs[sender, receiver, port] = torch.zeros(
            (), dtype=write.dtype, requires_grad=True
        )
        ours, theirs = write.detach().chunk(2)
        return write + knob * torch.cat([ours - theirs, torch.zeros_like(ours)])

    with Secant():
        y, _ = run_by_port(model, torch.cat([clean, corrupt]).requires_grad_(), seen, by_neuron)
    slopes = torch.autograd.grad(y[: len(clean)].mean(), list(knobs.values()))
    index = pd.MultiIndex.from_tuples(knobs, names=["sender", "receiver", "port"])
    return pd.Series([float(slope) for slope in slopes], index, name="effect")


def kept_by_definition(model, clean, corrupt, edges, by_neuron=False):
    kept = set(zip(edges["sender"], edges["receiver"], edges["port"], strict=True))
    (whole, _), (none, theirs) = (
        run_by_port(model, x, lambda *edge: edge[3], by_neuron) for x in (clean, corrupt)
    )
    some, _ = run_by_port(
        model, clean, lambda *e: e[3] if e[:3] in kept else theirs[e[0]], by_neuron
    )
    return float((some - none).sum() / (whole - none).sum())
