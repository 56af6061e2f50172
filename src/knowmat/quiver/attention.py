"""The derivative of fused attention, which holds no matrix of weights."""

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
class AttentionTangent(Arrow):
    """From changes in the query, key and value, flattened and joined, to that in the output.

    The three are (batch, heads, positions, width). `mask` is added to the scores.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    is_causal: bool
    scale: float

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

    @property
    def cost(self) -> int:
        return 4 * math.prod(self.target) * self.key.shape[-2]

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
        """Those of a few queries at a time, up to the last key that they may see."""
        count, keys = self.query.shape[-2], self.key.shape[-2]
        step = max(16, _WEIGHTS_AT_ONCE // (math.prod(self.query.shape[:-2]) * keys))
        for first in range(0, count, step):
            rows = slice(first, first + step)
            seen = min(keys, rows.stop) if self.is_causal else keys
            scores = (self.query[..., rows, :] * self.scale) @ self.key[..., :seen, :].mT
            if self.mask is not None:
                scores += self.mask.expand(*self.target[:-1], keys)[..., rows, :seen]
            if self.is_causal:
                late = scores[..., first:]
                late += torch.full_like(late[0, 0], -torch.inf).triu(1)
            weights = scores.softmax(-1)
            yield rows, weights if self.mask is None else weights.nan_to_num_()
