"""GPT-2 written out, with the graph of the MIB benchmark: each port reads a stream of its own."""

import contextlib

import pandas as pd
import torch
import torch.nn.functional as F

from tests.causal.secant_by_autograd import Secant


class ByHand:
    """A batch is (clean ids, corrupt ids, answers), and an answer is a target and its rival."""

    def __init__(self, lm):
        self.lm, self.blocks, self.heads = lm, lm.transformer.h, lm.config.n_head
        self.senders, self.readers = (
            ["input"],
            [],
        )  # Each reader has its ports, and a count of senders.
        for layer in range(len(self.blocks)):
            heads = [f"transformer.h.{layer}.attn[{head}]" for head in range(self.heads)]
            self.readers.append(([(h, port) for port in "qkv" for h in heads], len(self.senders)))
            self.senders += heads
            self.readers.append(([(f"transformer.h.{layer}.mlp", "")], len(self.senders)))
            self.senders.append(f"transformer.h.{layer}.mlp")
        self.readers.append(([("output", "")], len(self.senders)))

    def embed(self, ids):
        return self.lm.transformer.wte(ids) + self.lm.transformer.wpe.weight[: ids.shape[1]]

    def run(self, embedded, answers, read=None):
        """`read(reader's number, writes, stream, ports)` gives (ports, batch, positions, width)."""
        read = read or (lambda number, writes, stream, ports: stream.expand(ports, *stream.shape))
        writes, stream, count, width = [embedded[None]], embedded, self.heads, embedded.shape[-1]
        mask = torch.full((embedded.shape[1],) * 2, -1e9).triu(1)

        def norm(layer, z):
            return F.layer_norm(z, (width,), weight=layer.weight, bias=layer.bias, eps=layer.eps)

        for n, block in enumerate(self.blocks):
            z = norm(block.ln_1, read(2 * n, writes, stream, 3 * count).transpose(0, 1))
            weight = block.attn.c_attn.weight.view(width, 3 * count, -1).permute(1, 0, 2)
            bias = block.attn.c_attn.bias.view(3 * count, 1, -1)
            q, k, v = (torch.einsum("bhtd,hde->bhte", z, weight) + bias).chunk(3, 1)
            mixed = (q.matmul(k.mT) / q.shape[-1] ** 0.5 + mask).softmax(dim=-1).matmul(v)
            weight = block.attn.c_proj.weight.view(count, -1, width)
            writes.append(torch.einsum("bhte,hed->hbtd", mixed, weight))
            stream = stream + writes[-1].sum(0) + block.attn.c_proj.bias
            z = norm(block.ln_2, read(2 * n + 1, writes, stream, 1)[0])
            writes.append(block.mlp.c_proj(F.gelu(block.mlp.c_fc(z), approximate="tanh"))[None])
            stream = stream + writes[-1][0]
        z = norm(self.lm.transformer.ln_f, read(2 * len(self.blocks), writes, stream, 1)[0])[:, -1]
        unembedding = self.lm.lm_head.weight
        return (z * (unembedding[answers[:, 0]] - unembedding[answers[:, 1]])).sum(1), writes

    def edges(self, batches, method="secant"):
        """As `Circuit.edges`, by "secant", "eap" or "eap-ig" with five steps."""
        totals = [
            sum(own) for own in zip(*(self._scores(method, *b) for b in batches), strict=True)
        ]
        count = sum(len(clean) for clean, _, _ in batches)
        rows = [
            (sender, *port, effect / count)
            for (ports, _), scores in zip(self.readers, totals, strict=True)
            for port, line in zip(ports, scores.tolist(), strict=True)
            for sender, effect in zip(self.senders, line, strict=False)
        ]
        return pd.DataFrame(rows, columns=["sender", "receiver", "port", "effect"])

    @torch.no_grad()
    def faithfulness(self, edges, batches):
        kept = set(zip(edges["sender"], edges["receiver"], edges["port"], strict=True))
        patched = [
            torch.tensor([[(s, *port) not in kept for s in self.senders[:count]] for port in ports])
            for ports, count in self.readers
        ]
        totals = 0
        for clean, corrupt, answers in batches:
            none, theirs = self.run(self.embed(corrupt), answers)

            def read(number, writes, stream, ports, theirs=theirs):
                change = torch.cat(theirs[: len(writes)]) - torch.cat(writes)
                return stream + torch.tensordot(patched[number].to(change), change, 1)

            some, whole = (self.run(self.embed(clean), answers, own)[0] for own in (read, None))
            totals += torch.stack([some - none, whole - none]).sum(1)
        return float(totals[0] / totals[1])

    def _slopes(self, embedded, answers, mode=contextlib.nullcontext):
        seen = []

        def read(number, writes, stream, ports):
            seen.append(stream.expand(ports, *stream.shape).clone())
            return seen[-1]

        with mode():
            y, _ = self.run(embedded.detach().requires_grad_(), answers, read)
        return torch.autograd.grad(y.sum(), seen)

    def _scores(self, method, clean, corrupt, answers):
        with torch.no_grad():
            a, b = self.embed(clean), self.embed(corrupt)
            change = (
                torch.cat(self.run(a, answers)[1]) - torch.cat(self.run(b, answers)[1])
            ).flatten(1)
        if method == "secant":
            both = self._slopes(torch.cat([a, b]), answers.repeat(2, 1), Secant)
            slopes = [g[:, : len(a)] for g in both]
        else:
            steps = 5 if method == "eap-ig" else 1
            slopes = list(self._slopes(a, answers))
            for step in range(1, steps):
                for total, g in zip(
                    slopes, self._slopes(b + (a - b) * step / steps, answers), strict=True
                ):
                    total += g
            change /= steps
        counts = (count for _, count in self.readers)
        return [g.flatten(1) @ change[:count].T for g, count in zip(slopes, counts, strict=True)]
