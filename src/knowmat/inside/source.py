"""`Inside`: what a matrix can tell of the inside of its model, whether traced or saved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from knowmat.contract.traced import Traced
from knowmat.core.given import Part
from knowmat.inside.depth import map_readers
from knowmat.inside.heatmap import DepthMaps
from knowmat.inside.layers import BiasReader, SlopeReader
from knowmat.inside.ranking import Ranking, ranker_for
from knowmat.inside.sweep import all_rows, sweep


@dataclass(frozen=True, eq=False)
class Overview:
    """All that is shown of the inside, for some rows.

    Attributes:
        maps: for each input that has a heat map.
        ranking, slopes: the heads or channels, and the rows of J. Only a sweep gives these.
    """

    maps: Sequence[DepthMaps]
    biases: dict[str, Tensor]
    ranking: Ranking | None = None
    slopes: Tensor | None = None


class Inside(Protocol):
    """Each method takes or gives rows in the order of the matrix's own."""

    @property
    def traced(self) -> Traced | None:
        """The recorded pass. Files do not keep it."""

    def maps(self, index: Tensor) -> Sequence[DepthMaps]:
        """For each input that has a heat map."""

    def biases(self) -> dict[str, Tensor]:
        """The bias column, by the layer that adds it."""

    def overview(self, index: Tensor, is_fresh: bool = False) -> Overview:
        """From one sweep at most. `is_fresh` is as in `Traced.computing`."""


@dataclass(frozen=True, eq=False)
class TracedInside:
    """An `Inside` that is computed on demand. `parts` are the model's inputs."""

    traced: Traced
    parts: Sequence[Part]

    def maps(self, index: Tensor) -> list[DepthMaps]:
        with self.traced.computing():
            readers = map_readers(self.traced, len(index), self.parts)
            activations = sweep(self.traced, index, *readers)
            return [reader.maps(index, activations) for reader in readers]

    def biases(self) -> dict[str, Tensor]:
        with self.traced.computing():
            reader = BiasReader(self.traced, len(self.traced.classes))
            sweep(self.traced, all_rows(self.traced), reader)
        return reader.found

    def overview(self, index: Tensor, is_fresh: bool = False) -> Overview:
        traced, count = self.traced, len(index)
        with traced.computing(is_fresh):
            maps = map_readers(traced, count, self.parts)
            biases, slopes = BiasReader(traced, count), SlopeReader(traced, count)
            ranker = ranker_for(traced, count, maps[0])
            activations = sweep(traced, index, *maps, biases, slopes, ranker.reader)
            found = [reader.maps(index, activations) for reader in maps]
            return Overview(found, biases.found, ranker.ranking(), slopes.found)


class SavedInside:
    """An `Inside` of a matrix with no model: what was kept for each of its rows."""

    traced = None

    def __init__(self, maps: Sequence[DepthMaps], biases: dict[str, Tensor]) -> None:
        self.kept_maps, self.kept_biases = maps, biases

    def maps(self, index: Tensor) -> list[DepthMaps]:
        return [maps.rows(index) for maps in self.kept_maps]

    def biases(self) -> dict[str, Tensor]:
        return {name: shares.clone() for name, shares in self.kept_biases.items()}

    def overview(self, index: Tensor, is_fresh: bool = False) -> Overview:
        biases = {name: shares[index] for name, shares in self.kept_biases.items()}
        return Overview(self.maps(index), biases)
