"""Drops a convolution's channels that are off at every position."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from knowmat.contract.plan import Masks
from knowmat.quiver import Arrow, Conv, Edge, Quiver, Scale

# Gathering and scattering the rest costs about this share.
_LEAST_SAVING = 0.15


@dataclass(frozen=True, eq=False)
class _Narrowed(Arrow):
    """The pull of `conv`, between these channels of the two ends."""

    conv: Conv
    sources: Tensor
    targets: Tensor

    def pull(self, g: Tensor) -> Tensor:
        pulled = self.conv.pull(g.index_select(2, self.targets))
        return g.new_zeros(len(g), *self.source).index_copy_(2, self.sources, pulled)

    @property
    def cost(self) -> int:
        return self.conv.cost


def without_dead_channels(quiver: Quiver, masks: Masks, device: torch.device) -> Quiver:
    """For pulls alone. It waits for the device once."""
    found = {}
    for edge in quiver.edges:
        conv, end = edge.arrow, edge.target
        if not isinstance(conv, Conv) or conv.groups > 1 or conv.transposed:
            continue
        if conv.weight.device != device:
            continue
        # A unit that only feeds factors matters only where it is on after them.
        while len(own := quiver.outgoing[end]) == 1 and isinstance(own[0].arrow, Scale):
            if len(quiver.incoming[own[0].target]) > 1:
                break
            end = own[0].target
        ends = zip((masks[edge.source], masks[end]), (conv.source, conv.target), strict=True)
        found[edge] = [_channels_on(mask, shape[1], conv.weight) for mask, shape in ends]
    if not found:
        return quiver
    counts = torch.stack([on.sum() for pair in found.values() for on in pair]).view(-1, 2).tolist()
    narrow = {
        edge: _narrowed(edge, [_first_true(on, n) for on, n in zip(pair, own, strict=True)])
        for (edge, pair), own in zip(found.items(), counts, strict=True)
        if 0 < own[0] * own[1] < (1 - _LEAST_SAVING) * len(pair[0]) * len(pair[1])
    }
    return replace(quiver, edges=tuple(narrow.get(edge, edge) for edge in quiver.edges))


def _channels_on(mask: Tensor | None, count: int, like: Tensor) -> Tensor:
    if mask is None:
        return like.new_ones(count, dtype=torch.bool)
    return mask.transpose(0, 1).flatten(1).any(1)


def _first_true(on: Tensor, count: int) -> Tensor:
    """`nonzero`, with no wait for its length."""
    return on.int().argsort(descending=True, stable=True)[:count]


def _narrowed(edge: Edge, channels: list[Tensor]) -> Edge:
    conv, (sources, targets) = edge.arrow, channels
    assert isinstance(conv, Conv)
    small = replace(
        conv,
        source=(conv.source[0], len(sources), *conv.source[2:]),
        target=(conv.target[0], len(targets), *conv.target[2:]),
        weight=conv.weight.index_select(0, targets).index_select(1, sources),
    )
    return replace(edge, arrow=_Narrowed(conv.source, conv.target, small, sources, targets))
