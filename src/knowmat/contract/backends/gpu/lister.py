"""The planner's `Lister` in tensor operations, which build the lists on the device."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from knowmat.contract.live_plan.lister import Dealt
from knowmat.contract.live_plan.steps import Array, Units


class TensorLister:
    def array(self, tensor: Tensor) -> Array:
        return tensor

    def sources(self, lines: Tensor) -> Units:
        return _listed(lines != 0, lines)

    def targets(
        self, mask: Tensor, addends: Tensor | None, taps: Array, fed_by: Units, span: int
    ) -> tuple[Units, Tensor, int]:
        # A tap of -1 reads the position that is added here, which has no units.
        counts = F.pad(fed_by.starts.diff().view(-1, span), (0, 1))
        depths = counts[:, taps.long()].sum(2).view(-1, 1)
        live = mask & (depths > 0 if addends is None else (depths > 0) | (addends != 0))
        numbers = live.flatten().cumsum(0, dtype=torch.int32).view(live.shape) * live
        return _listed(live, addends), numbers, 0  # Only the CPU's threads need the work.

    def scatter(self, index: Tensor, lines: Tensor, shape: tuple[int, int, int]) -> None:
        return None

    def deal(
        self,
        keys: Tensor,
        lines: Sequence[Tensor],
        factors: Sequence[Tensor | None],
        mask: Tensor | None,
        count: int,
    ) -> Dealt:
        keys, joined = keys.long().repeat(len(lines)), torch.cat(list(lines))
        kept = (joined != 0 if mask is None else (joined != 0) & mask[keys]).nonzero()[:, 0]
        keys, order = keys[kept].sort(stable=True)
        kept, weights = kept[order], None
        if any(factor is not None for factor in factors):
            ones = torch.ones_like(lines[0], dtype=torch.float32)
            weights = torch.cat([ones if f is None else f.float() for f in factors])[kept]
        counts = keys.new_zeros(count).index_add_(0, keys, torch.ones_like(keys))
        live = counts != 0
        return Dealt(live, int(live.sum()), counts.cumsum(0), joined[kept], weights)


def _listed(live: Tensor, lines: Tensor | None) -> Units:
    places = live.flatten().nonzero()[:, 0]
    starts = F.pad(live.sum(1).cumsum(0), (1, 0)).int()
    own = starts[:0] if lines is None else lines.flatten()[places]
    return Units(starts, (places % live.shape[1]).int(), own)
