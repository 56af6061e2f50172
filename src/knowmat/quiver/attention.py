"""The tangent and the secant of fused attention, which hold no matrix of weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from knowmat.quiver.arrow import Arrow

_WEIGHTS_AT_ONCE = 1 << 19


@dataclass(frozen=True, eq=False)
class FusedAttention(Arrow):
    """From changes in the query, key and value, flattened and joined, to that in the output.

    The three are (batch, heads, positions, width). `mask` is added to the scores.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    is_causal: bool
    scale: float

    @property
    def cost(self) -> int:
        return 4 * math.prod(self.target) * self.key.shape[-2]


class AttentionTangent(FusedAttention):
    """The derivative."""

    def push(self, v: Tensor) -> Tensor:
        given = self.query, self.key, self.value
        parts = v.split([tensor.numel() for tensor in given], 1)
        queries, keys, values = (p.view(-1, *t.shape) for p, t in zip(parts, given, strict=True))
        # One product then gives the change in the scores.
        left = torch.cat([queries, self.query.expand_as(queries)], -1) * self.scale
        right = torch.cat([self.key.expand_as(keys), keys], -1).mT
        out = v.new_empty(len(v), *self.target)
        for rows, weights in self._weights():
            seen = weights.shape[-1]
            change = (left[..., rows, :] @ right[..., :seen]).mul_(weights)
            moved = change @ self.value[..., :seen, :] + weights @ values[..., :seen, :]
            out[..., rows, :] = moved - change.sum(-1, keepdim=True) * self._pass[0][..., rows, :]
        return out

    def pull(self, g: Tensor) -> Tensor:
        out, inputs = self._pass
        rows = (torch.autograd.grad(out, inputs, row, retain_graph=True) for row in g)
        return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])

    @cached_property
    def _pass(self) -> tuple[Tensor, list[Tensor]]:
        """The output, and the inputs that autograd has for it."""
        with torch.enable_grad():
            q, k, v = (t.clone().requires_grad_() for t in (self.query, self.key, self.value))
            out = F.scaled_dot_product_attention(
                q, k, v, self.mask, 0, self.is_causal, scale=self.scale
            )
        return out, [q, k, v]

    def _weights(self) -> Iterator[tuple[slice, Tensor]]:
        for rows, scores in _scores(self.query, self.key, self.mask, self.is_causal, self.scale):
            weights = scores.softmax(-1)
            yield rows, weights if self.mask is None else weights.nan_to_num_()


class AttentionSecant(FusedAttention):
    """Between two passes, which the query, the key and the value have on a first axis."""

    def push(self, v: Tensor) -> Tensor:
        query, key, value = middles = self._middles
        parts = v.split([tensor.numel() for tensor in middles], 1)
        queries, keys, values = (p.view(-1, *t.shape) for p, t in zip(parts, middles, strict=True))
        out = v.new_empty(len(v), *self.target)
        for rows, weights, slopes in self._weights(len(v)):
            seen = slice(weights.shape[-1])
            scores = queries[..., rows, :] @ key[..., seen, :].mT
            scores += query[..., rows, :] @ keys[..., seen, :].mT
            moved = _through_softmax(scores, slopes) @ value[..., seen, :]
            out[..., rows, :] = moved * self.scale + weights @ values[..., seen, :]
        return out

    def pull(self, g: Tensor) -> Tensor:
        query, key, value = middles = self._middles
        out = g.new_zeros(len(g), *self.source)
        parts = out.split([tensor.numel() for tensor in middles], 1)
        queries, keys, values = (p.view(-1, *t.shape) for p, t in zip(parts, middles, strict=True))
        for rows, weights, slopes in self._weights(len(g)):
            seen, own = slice(weights.shape[-1]), g[..., rows, :]
            values[..., seen, :] += weights.mT @ own
            scores = _through_softmax((own * self.scale) @ value[..., seen, :].mT, slopes)
            queries[..., rows, :] = scores @ key[..., seen, :]
            keys[..., seen, :] += scores.mT @ query[..., rows, :]
        return out

    @property
    def _middles(self) -> list[Tensor]:
        return [ends.mean(0) for ends in (self.query, self.key, self.value)]

    def _weights(self, count: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The mean of the two passes' weights, and their logarithmic mean, for `count` rows."""
        given = self.query, self.key, self.mask, self.is_causal, self.scale
        for rows, scores in _scores(*given, count):
            logs = scores.log_softmax(-1)
            slopes = logarithmic_mean(*logs)
            if self.mask is not None:  # A line that is masked whole has no scores to follow.
                slopes.masked_fill_(scores[0] < torch.finfo(scores.dtype).min / 1024, 0)
            yield rows, logs.exp_().nan_to_num_().mean(0), slopes


def logarithmic_mean(first: Tensor, second: Tensor) -> Tensor:
    """(p − q) / (log p − log q), from the two logarithms."""
    gap = (first - second).abs_().clamp_(min=torch.finfo(first.dtype).tiny).neg_()
    return torch.maximum(first, second).exp_().mul_(gap.expm1().div_(gap)).nan_to_num_(0.0)


def _through_softmax(change: Tensor, slopes: Tensor) -> Tensor:
    """diag(L) − L·Lᵀ/ΣL, which is its own transpose. It overwrites `change`."""
    total = slopes.sum(-1, keepdim=True).clamp_(min=torch.finfo(slopes.dtype).tiny)
    change *= slopes
    return change.addcmul_(slopes, change.sum(-1, keepdim=True).div_(total), value=-1)


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float, rows: int = 1
) -> Iterator[tuple[slice, Tensor]]:
    """Those of a few queries at a time, up to the last key that they may see."""
    count, keys = query.shape[-2], key.shape[-2]
    step = max(16, _WEIGHTS_AT_ONCE // (rows * math.prod(query.shape[:-2]) * keys))
    for first in range(0, count, step):
        some = slice(first, first + step)
        seen = min(keys, some.stop) if is_causal else keys
        scores = (query[..., some, :] * scale) @ key[..., :seen, :].mT
        if mask is not None:
            scores += mask.expand(*query.shape[:-1], keys)[..., some, :seen]
        if is_causal:
            late = scores[..., first:]
            late += late.new_full(late.shape[-2:], -torch.inf).triu(1)
        yield some, scores
