"""The dense back end: blocks of rows through batched PyTorch operations, on any device."""

from collections.abc import Callable

import torch
from torch import Tensor

from knowmat.core.pytorch import matmul
from knowmat.quiver import Quiver

Seeds = Callable[[int, int], Tensor]
"""(first, end) -> the rows' values at the output, (end - first, *output shape)."""

# On a CPU, larger stacks fall out of the cache and cost page faults, for no gain.
_CPU_STACK_BYTES = 1 << 24
_TILE_BYTES = 1 << 24


def row_bytes(quiver: Quiver, itemsize: int) -> int:
    """Peak memory for each row of a block: the waiting sums, and one arrow's temporaries."""
    waiting, total, peak = {quiver.output}, quiver.size(quiver.output), 0
    for vertex in range(quiver.output, 0, -1):
        for edge in quiver.incoming[vertex]:
            if edge.source not in waiting:
                waiting.add(edge.source)
                total += quiver.size(edge.source)
            peak = max(peak, total + quiver.size(edge.source) + quiver.size(vertex))
        total -= quiver.size(vertex) if vertex in waiting else 0
    return max(peak, total) * itemsize


def block_rows(quiver: Quiver, like: Tensor, budget: int) -> int:
    """How many rows to carry at once."""
    rows = budget // row_bytes(quiver, like.element_size())
    if like.device.type == "cpu":
        widest = max(map(quiver.size, range(len(quiver.shapes)))) * like.element_size()
        rows = min(rows, max(4, _CPU_STACK_BYTES // widest))
    return max(1, rows)


def pull_rows(quiver: Quiver, seeds: Seeds, out: Tensor, budget: int) -> None:
    """Fill `out`, (samples, rows, d), with the pulled seeds."""
    samples, count, width = out.shape
    step = block_rows(quiver, out, budget)
    for first in range(0, count, step):
        end = min(count, first + step)
        pulled = quiver.pull(seeds(first, end))
        out[:, first:end] = pulled.reshape(end - first, samples, width).transpose(0, 1)


def push_rows(quiver: Quiver, v: Tensor, budget: int) -> Tensor:
    """(R, d) -> (R, C), through the linear part."""
    stacks = v.reshape(len(v), *quiver.shapes[0]).split(block_rows(quiver, v, budget))
    return torch.cat([quiver.push(stack).flatten(1) for stack in stacks])


def expand_in_place(head: Tensor, out: Tensor, budget: int) -> None:
    """out = head @ out[:k], for a head of shape (rows, k), a tile of columns at a time."""
    rows, width = head.shape
    step = max(1, min(_TILE_BYTES, budget // 2) // (rows * out.element_size()))
    for tile in out.split(step, 1):
        tile.copy_(matmul(head, tile[:width].contiguous()))


def measure_and_scale(rows: Tensor, x: Tensor, probe: Tensor, scale: Tensor | None) -> Tensor:
    """Σ J·x, Σ|J·x|, Σ J·probe and Σ|J·probe|, as (4, samples, rows); then J is scaled in place.

    `rows` is (samples, rows, d), and the vectors are (samples, d).
    """
    sums = rows.new_empty(4, *rows.shape[:2])
    room = (1 << 18) if rows.device.type == "cpu" else (1 << 24)
    count = max(1, room // rows.shape[2])
    group = max(1, count // rows.shape[1])
    for sample in range(0, len(rows), group):
        some = slice(sample, sample + group)
        for first in range(0, rows.shape[1], count):
            part = some, slice(first, first + count)
            for slot, vector in ((0, x), (2, probe)):
                # `sum` adds pairwise, so its error does not grow with d as a dot product's does.
                terms = rows[part] * vector[some, None]
                torch.sum(terms, -1, out=sums[slot][part])
                torch.sum(terms.abs_(), -1, out=sums[slot + 1][part])
            if scale is not None:
                rows[part].mul_(scale[some, None])
    return sums
