"""Arrows for fused attention. They hold no matrix of weights, and compute it block by block."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from knowmat.core.pytorch import attention_backward, mask_size
from knowmat.quiver.arrow import Arrow
from knowmat.quiver.scores import Block, Scores


@dataclass(frozen=True, eq=False)
class Attending(Arrow):
    """An arrow that ends in an attention's output."""

    scores: Scores

    @property
    def tensors(self) -> list[Tensor]:
        held = self.scores.query, self.scores.key, self.scores.mask
        return [tensor for tensor in held if tensor is not None]


class FrozenWeights(Attending):
    """The weights times the values, with the shapes of a `MatMul` that holds them on the left.

    The source is (batch × the values' heads, keys, width). Heads that share values count as more
    queries.
    """

    def push(self, v: Tensor) -> Tensor:
        values = _side_by_side(v, self.scores.key)
        out = v.new_zeros(*self.scores.query.shape[:-1], values.shape[-1])
        for block in self.scores.blocks():
            block.put(out, self.scores.weights(block) @ block.at_keys(values))
        return out.view(*self.target[:-1], len(v), -1).movedim(-2, 0)

    def pull(self, g: Tensor) -> Tensor:
        given = _side_by_side(g, self.scores.query)
        out = g.new_zeros(*self.scores.key.shape[:-1], given.shape[-1])
        for block, own in _used(self.scores.blocks(), given):
            _add_product(block.at_keys(out), self.scores.weights(block).mT, own)
        return out.view(*self.source[:-1], len(g), -1).movedim(-2, 0)

    @property
    def cost(self) -> int:
        return math.prod(self.target) * self.source[-2]

    def has_zeros(self) -> bool:
        """Whether some weight is zero."""
        weights = map(self.scores.weights, self.scores.blocks())
        count = math.prod(self.target[:-1]) * self.source[-2]
        return sum(int(block.count_nonzero()) for block in weights) < count


@dataclass(frozen=True, eq=False)
class FusedAttention(Attending):
    """From changes in the query, key and value, flattened and joined, to that in the output.

    The three are (batch, heads, positions, width). Keys and values may have fewer heads.
    """

    value: Tensor

    def push(self, v: Tensor) -> Tensor:
        query, key, value = factors = self._factors()
        queries, keys, values = _parts(v, factors)
        out = v.new_zeros(len(v), *self.target)
        for block in self.scores.blocks(len(v)):
            weights, slopes = self._weights(block)
            change = block.at_queries(queries) @ block.at_keys(key).mT
            change += block.at_queries(query) @ block.at_keys(keys).mT
            moved = _through_softmax(change, slopes) @ block.at_keys(value)
            block.put(out, (weights @ block.at_keys(values)).add_(moved, alpha=self.scores.scale))
        return out

    def pull(self, g: Tensor) -> Tensor:
        query, key, value = factors = self._factors()
        out = g.new_zeros(len(g), *self.source)
        queries, keys, values = _parts(out, factors)
        for block, own in _used(self.scores.blocks(len(g)), g):
            weights, slopes = self._weights(block)
            _add_product(block.at_keys(values), weights.mT, own)
            change = _through_softmax((own * self.scores.scale) @ block.at_keys(value).mT, slopes)
            block.put(queries, change @ block.at_keys(key))
            _add_product(block.at_keys(keys), change.mT, block.at_queries(query))
        return out

    @property
    def cost(self) -> int:
        return 4 * math.prod(self.target) * self.value.shape[-2]

    @property
    def tensors(self) -> list[Tensor]:
        return [*super().tensors, self.value]

    def _factors(self) -> list[Tensor]:
        """The query, key and value that multiply the others' changes."""
        raise NotImplementedError

    def _weights(self, block: Block) -> tuple[Tensor, Tensor]:
        """Those that multiply the values' changes, and the L of `_through_softmax`."""
        raise NotImplementedError


class AttentionTangent(FusedAttention):
    """The derivative."""

    def pull(self, g: Tensor) -> Tensor:
        """PyTorch's kernel is quicker on the CPU. With a mask, blocks skip the unseen keys."""
        if not g.is_cpu or self.scores.mask is not None:
            return super().pull(g)
        backward = attention_backward(self._factors(), self.scores.is_causal, self.scores.scale)
        out = g.new_empty(len(g), *self.source)
        for row, own in enumerate(g):
            for part, pulled in zip(_parts(out, self._factors()), backward(own), strict=True):
                part[row] = pulled
        return out

    def _factors(self) -> list[Tensor]:
        return [self.scores.query, self.scores.key, self.value]

    def _weights(self, block: Block) -> tuple[Tensor, Tensor]:
        weights = self.scores.weights(block)
        return weights, weights


class AttentionSecant(FusedAttention):
    """Between two passes, which the query, the key and the value have on a first axis."""

    def _factors(self) -> list[Tensor]:
        return [ends.mean(0) for ends in (self.scores.query, self.scores.key, self.value)]

    def _weights(self, block: Block) -> tuple[Tensor, Tensor]:
        """The mean of the two passes' weights, and their logarithmic mean.

        That is the mean times tanh(h)/h, where h is half the difference of their logarithms.
        """
        scores = self.scores.masked(block, self.scores.unmasked(block))
        weights, highest = self.scores.softmax(scores), scores.amax(-1, keepdim=True)
        log_totals = highest - weights.amax(-1, keepdim=True).log_()
        gap = scores[0].sub_(scores[1])
        half = torch.add((log_totals[1] - log_totals[0]) / 2, gap, alpha=0.5, out=gap)
        mean = weights[0].lerp_(weights[1], 0.5)
        slopes = torch.tanh(half, out=scores[1]).div_(half).nan_to_num_(1.0).mul_(mean)
        if self.scores.mask is not None:  # A line that is masked whole has no scores to follow.
            slopes *= highest[0] >= -mask_size(scores)
        return mean, slopes


def _used(blocks: Iterator[Block], g: Tensor) -> Iterator[tuple[Block, Tensor]]:
    """Each with its part of g, unless that is zero, as most of a last layer's is."""
    parts = ((block, block.at_queries(g)) for block in blocks)
    return ((block, own) for block, own in parts if not own.is_cpu or own.count_nonzero())


def _add_product(total: Tensor, first: Tensor, second: Tensor) -> None:
    if math.prod(total.shape[:-2]) > 1:
        total += first @ second
    else:
        total, first, second = (t.view(t.shape[-2:]) for t in (total, first, second))
        total.addmm_(first, second)


def _side_by_side(stack: Tensor, like: Tensor) -> Tensor:
    """The rows of a stack along its width, with the other axes of `like`."""
    return stack.movedim(0, -2).reshape(*like.shape[:-1], -1)


def _parts(stack: Tensor, factors: list[Tensor]) -> list[Tensor]:
    parts = stack.split([tensor.numel() for tensor in factors], 1)
    return [part.unflatten(1, tensor.shape) for part, tensor in zip(parts, factors, strict=True)]


def _through_softmax(change: Tensor, slopes: Tensor) -> Tensor:
    """diag(L) − L·Lᵀ/ΣL, which is its own transpose. It overwrites `change`."""
    total = slopes.sum(-1, keepdim=True).clamp_(min=torch.finfo(slopes.dtype).tiny)
    change *= slopes
    return change.addcmul_(slopes, change.sum(-1, keepdim=True).div_(total), value=-1)
