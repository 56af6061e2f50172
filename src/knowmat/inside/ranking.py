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
from knowmat.inside.sweep import Reader
from knowmat.quiver import Conv, MatMul

Kind = Literal["head", "channel", "unit"]


@dataclass(frozen=True, eq=False)
class Ranking:
    """The contribution of each head, channel or unit.

    Attributes:
        places: the layer of each, and its number there.
        values: (rows, places), summed over positions.
    """

    kind: Kind
    places: tuple[tuple[str, int], ...]
    values: Tensor


class RankingReader(Reader):
    """Ranks along `axis` of what `reader` finds, or else each of its numbers."""

    def __init__(self, kind: Kind, reader: HeadReader | SiteReader, axis: int | None) -> None:
        self._kind, self._reader, self._axis = kind, reader, axis
        self.vertices = reader.vertices

    def units(self, vertex: int, rows: slice, contributions: Tensor) -> None:
        self._reader.units(vertex, rows, contributions)

    def ranking(self) -> Ranking | None:
        sums = {name: self._summed(values) for name, values in self._reader.found.items()}
        places = tuple((name, n) for name, values in sums.items() for n in range(values.shape[1]))
        return Ranking(self._kind, places, torch.cat(list(sums.values()), 1)) if sums else None

    def _summed(self, values: Tensor) -> Tensor:
        if self._axis is None:
            return values.reshape(len(values), -1)
        return values.movedim(self._axis, 1).flatten(2).sum(2)


def ranking_reader(traced: Traced, rows: int, maps: MapReader) -> RankingReader:
    """`maps` are those of the first input."""
    with suppress(UnsupportedOperation):  # The heads' layout cannot be read.
        if (heads := HeadReader(traced, rows)).found:
            return RankingReader("head", heads, 1)
    layers = traced.trace.layers
    # The last cut that has positions and is a layer's output.
    cuts = [(name, grid) for name, grid in maps.cuts[1:] if name in layers.names]
    if cuts and len(shape := layers.one(cuts[-1][0]).shape) > 2:
        name, grid = cuts[-1]
        channels_last = shape[2:] != grid and math.prod(shape[1:-1]) == math.prod(grid)
        return RankingReader(
            "channel", SiteReader(traced, rows, layers.matching([name])), -1 if channels_last else 2
        )
    # The last layer before the last weights.
    edges = traced.trace.quiver.edges
    last = max((e.target for e in edges if isinstance(e.arrow, MatMul | Conv)), default=0)
    hidden = [name for name, vertex in layers.vertices.items() if 0 < vertex < last]
    return RankingReader("unit", SiteReader(traced, rows, layers.matching(hidden[-1:])), None)
