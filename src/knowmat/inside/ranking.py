"""The parts of a model that an explanation ranks: its heads, or else one late layer's channels."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from knowmat.contract.traced import Traced
from knowmat.core.errors import UnsupportedOperation
from knowmat.inside.depth import MapReader
from knowmat.inside.layers import HeadReader, SiteReader
from knowmat.quiver import Conv, MatMul

Kind = Literal["head", "channel", "unit"]


@dataclass(frozen=True, eq=False)
class Ranking:
    """The contribution of each head, channel or unit.

    Attributes:
        places: the layer of each, and its number there.
        values: (rows, places), summed over positions.
        axis: that of the layer's output which channels lie along. Units are counted flat.
    """

    kind: Kind
    places: tuple[tuple[str, int], ...]
    values: Tensor
    axis: int | None = None


@dataclass(frozen=True, eq=False)
class Ranker:
    """Ranks along `axis` of what `reader` finds in a sweep, or else each of its numbers."""

    kind: Kind
    reader: HeadReader | SiteReader
    axis: int | None

    def ranking(self) -> Ranking | None:
        sums = {name: self._summed(values) for name, values in self.reader.found.items()}
        places = tuple((name, n) for name, values in sums.items() for n in range(values.shape[1]))
        axis = self.axis - (self.axis > 0) if self.axis and self.kind == "channel" else None
        return Ranking(self.kind, places, torch.cat(list(sums.values()), 1), axis) if sums else None

    def _summed(self, values: Tensor) -> Tensor:
        if self.axis is None:
            return values.reshape(len(values), -1)
        return values.movedim(self.axis, 1).flatten(2).sum(2)


def ranker_for(traced: Traced, rows: int, maps: MapReader) -> Ranker:
    """`maps` are those of the first input."""
    with suppress(UnsupportedOperation):  # The heads' layout cannot be read.
        if (heads := HeadReader(traced, rows)).found:
            return Ranker("head", heads, 1)
    layers = traced.trace.layers
    # The last cut that has positions and is a layer's output.
    cuts = [(name, grid) for name, grid in maps.cuts[1:] if name in layers.names]
    if cuts and len(shape := layers.one(cuts[-1][0]).shape) > 2:
        name, grid = cuts[-1]
        channels_last = shape[2:] != grid and math.prod(shape[1:-1]) == math.prod(grid)
        channels = SiteReader(traced, rows, layers.matching([name]))
        return Ranker("channel", channels, -1 if channels_last else 2)
    # The last layer before the last weights.
    edges = traced.trace.quiver.edges
    last = max((e.target for e in edges if isinstance(e.arrow, MatMul | Conv)), default=0)
    hidden = [name for name, vertex in layers.vertices.items() if 0 < vertex < last]
    return Ranker("unit", SiteReader(traced, rows, layers.matching(hidden[-1:])), None)
