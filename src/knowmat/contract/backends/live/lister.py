"""The planner's `Lister` for the CPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from knowmat.contract.backends.live import lists
from knowmat.contract.live_plan.lister import Dealt
from knowmat.contract.live_plan.steps import NO_FLOATS, NO_LINES, Array, Units


class CompiledLister:
    def array(self, tensor: Tensor) -> Array:
        return tensor.numpy()

    def sources(self, lines: Tensor) -> Units:
        found = _room_for(lines.numpy())
        lists.sources(lines.numpy(), *found)
        return found

    def targets(
        self, mask: Tensor, addends: Tensor | None, taps: Array, fed_by: Units, span: int
    ) -> tuple[Units, Tensor, int]:
        cells = mask.numpy()
        found, numbers = _room_for(cells, addends is not None), np.empty_like(cells, np.int32)
        added = NO_LINES[:, None] if addends is None else addends.numpy()
        work = lists.targets(cells, added, taps, fed_by, span, numbers, found)
        count = int(found.starts[-1])
        found = Units(found.starts, found.channels[:count], found.lines[:count])
        return found, torch.from_numpy(numbers), work

    def scatter(self, index: Tensor, lines: Tensor, shape: tuple[int, int, int]) -> Tensor | None:
        out = np.zeros(shape, np.int32)
        return torch.from_numpy(out) if lists.scatter(index.numpy(), lines.numpy(), out) else None

    def deal(
        self,
        keys: Tensor,
        lines: Sequence[Tensor],
        factors: Sequence[Tensor | None],
        mask: Tensor | None,
        count: int,
    ) -> Dealt:
        counts = np.zeros(count, np.int32)
        for own in lines:
            lists.tally(keys.numpy(), own.numpy(), counts)
        if mask is not None:
            counts *= mask.numpy()
        live, ends = counts != 0, np.cumsum(counts, dtype=np.int64)
        slots, dealt = np.where(live, ends - counts, -1), np.empty(ends[-1], np.int32)
        weighted = any(factor is not None for factor in factors)
        weights = np.empty(len(dealt), np.float32) if weighted else NO_FLOATS
        for own, factor in zip(lines, factors, strict=True):
            flat = NO_FLOATS if factor is None else factor.numpy()
            lists.deal(keys.numpy(), own.numpy(), flat, slots, dealt, weights)
        return Dealt(
            live=torch.from_numpy(live),
            units=int(np.count_nonzero(live)),
            ends=torch.from_numpy(ends),
            lines=torch.from_numpy(dealt),
            factors=torch.from_numpy(weights) if weighted else None,
        )


def _room_for(cells: np.ndarray, with_lines: bool = True) -> Units:
    """Empty lists for the non-zero entries of `cells`, with one slot to spare."""
    channels = np.empty(np.count_nonzero(cells) + 1, np.int32)
    lines = np.empty_like(channels) if with_lines else NO_LINES
    return Units(np.empty(len(cells) + 1, np.int32), channels, lines)
