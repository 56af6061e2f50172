"""An attention's scores, in blocks that fit a processor's cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

_WEIGHTS_AT_ONCE = 1 << 19
_MORE_ON_AN_ACCELERATOR = 64
_FEWEST_LINES = 64  # With fewer, the matrix products are slow.


@dataclass(frozen=True, slots=True)
class Block:
    """Some queries, and the keys that they may see. Heads that share keys count as more queries.

    Its methods take tensors that end in (batch, heads, positions, width).

    Attributes:
        groups: some of the keys' heads, each of which serves `copies` of the queries' heads.
    """

    batch: slice
    groups: slice
    queries: slice
    keys: slice
    copies: int

    def at_keys(self, tensor: Tensor) -> Tensor:
        """A view, (..., batch, groups, keys, width)."""
        return tensor[..., self.batch, self.groups, self.keys, :]

    def at_queries(self, tensor: Tensor) -> Tensor:
        """(..., batch, groups, copies × queries, width)."""
        return self.by_head(tensor).flatten(-3, -2)

    def put(self, tensor: Tensor, lines: Tensor) -> None:
        """Write what `at_queries` reads."""
        self.by_head(tensor).copy_(lines.unflatten(-2, (self.copies, -1)))

    def by_head(self, tensor: Tensor) -> Tensor:
        """A view, (..., batch, groups, copies, queries, width)."""
        grouped = tensor.unflatten(-3, (-1, self.copies))
        return grouped[..., self.batch, self.groups, :, self.queries, :]


@dataclass(frozen=True, eq=False)
class Scores:
    """scale · query · keyᵀ + mask. The two end in (batch, heads, positions, width)."""

    query: Tensor
    key: Tensor
    mask: Tensor | None
    is_causal: bool
    scale: float

    def blocks(self, rows: int = 1) -> Iterator[Block]:
        """All but queries that see no key. There is room for `rows` times a block's scores."""
        batch, heads, count, _ = self.query.shape[-4:]
        groups, keys, _ = self.key.shape[-3:]
        copies = heads // groups
        room = _WEIGHTS_AT_ONCE * (1 if self.query.is_cpu else _MORE_ON_AN_ACCELERATOR)
        lines = max(_FEWEST_LINES, room // (rows * keys))
        step = min(count, math.ceil(lines / copies))
        matrices = max(1, lines // (step * copies))
        spans = [(some, self._seen(some)) for some in _slices(count, step)]
        parts = _slices(batch, max(1, matrices // groups)), _slices(groups, matrices)
        for samples, own, (queries, seen) in product(*parts, spans):
            if seen is not None:
                yield Block(samples, own, queries, seen, copies)

    def unmasked(self, block: Block) -> Tensor:
        return (block.at_queries(self.query) * self.scale) @ block.at_keys(self.key).mT

    def masked(self, block: Block, scores: Tensor) -> Tensor:
        """It overwrites `scores`."""
        by_head = scores.unflatten(-2, (block.copies, -1))
        if self.mask is not None:
            whole = self.mask.expand(*self.query.shape[-4:-1], self.key.shape[-2])
            by_head += block.by_head(whole)[..., block.keys]
        if self.is_causal:
            late = by_head[..., block.queries.start :]
            late += late.new_full(late.shape[-2:], -torch.inf).triu(1)
        return scores

    def softmax(self, scores: Tensor) -> Tensor:
        """Like the fused kernels, this gives zeros where a query may see no key."""
        weights = scores.softmax(-1)
        return weights if self.mask is None else weights.nan_to_num_()

    def weights(self, block: Block) -> Tensor:
        return self.softmax(self.masked(block, self.unmasked(block)))

    def _seen(self, queries: slice) -> slice | None:
        """From the first key that any of these queries may see to the last."""
        count, keys = self.query.shape[-2], self.key.shape[-2]
        if self.is_causal:
            return slice(0, min(keys, queries.stop))
        # On an accelerator, asking would wait for the device.
        if self.mask is None or not self.mask.is_cpu or queries == slice(0, count):
            return slice(0, keys)
        lines = self.mask.expand(*self.mask.shape[:-2], count, keys)[..., queries, :]
        seen = (lines.amax(list(range(lines.ndim - 1))) != -torch.inf).nonzero()
        return slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else None


def _slices(count: int, step: int) -> list[slice]:
    return [slice(first, min(count, first + step)) for first in range(0, count, step)]
